"""OvSGTR at CPU scale: its relation classifier on frozen OWL-ViT, distilled from a `pretrain:owlvit` model.

Set the training data with --config.data.train=FILE. `tiny` uses synthetic shapes and needs no download.
"""

from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr_owlvit.config import build_edge_head_config
from ovsgg_jax.training.split_files import SYNTHETIC_DATASET
from ovsgg_jax.weights.dual_encoder_random import RANDOM_OWLVIT


def get_config(preset: str = "owlvit") -> ConfigDict:
    """Returns the config of `preset`: owlvit or tiny."""
    config = build_edge_head_config()
    config.name = f"ovsgtr_owlvit-{preset}"
    if preset == "tiny":
        config.data.update(train=SYNTHETIC_DATASET, validation=SYNTHETIC_DATASET, test=SYNTHETIC_DATASET)
        # These are the dimensions of the name embeddings, the edge features and the MLP.
        config.model.update(detector=RANDOM_OWLVIT, name_width=8, width=32, hidden=64)
        config.evaluation.tasks = "predcls"  # A detector with random weights cannot do SGDet.
    elif preset != "owlvit":
        raise InputError(f"unknown preset {preset!r}; choose from owlvit, tiny")
    return config
