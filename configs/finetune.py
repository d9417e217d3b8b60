"""Fine-tunes the default model (`methods.visual`) on your own predicates, in minutes on a CPU.

Set the training data with --config.data.train=FILE. `owlvit` starts from the packaged weights, with OWL-ViT
as the detector. `tiny` starts from small random weights, uses synthetic shapes and needs no download.
"""

from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.finetune.config import build_finetune_config
from ovsgg_jax.training.split_files import SYNTHETIC_DATASET


def get_config(preset: str = "owlvit") -> ConfigDict:
    """Returns the config of `preset`: owlvit or tiny."""
    config = build_finetune_config()
    config.name = f"finetune-{preset}"
    if preset == "tiny":
        config.start = ""  # no initial checkpoint
        config.data.update(train=SYNTHETIC_DATASET, validation=SYNTHETIC_DATASET, test=SYNTHETIC_DATASET)
        config.evaluation.tasks = "predcls"  # A detector with random weights cannot do SGDet.
    elif preset != "owlvit":
        raise InputError(f"unknown preset {preset!r}; choose from owlvit, tiny")
    return config
