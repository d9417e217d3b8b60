"""Relation-aware pre-training on the pseudo labels of `ovsgg captions`.

The result serves as another run's initial model and teacher. Set one or more caption datasets with
--config.data.train=A,B. `swint` and `swinb` train Grounding DINO, for `ovr` and `ovdr`. `owlvit` trains only
a relation classifier, for `ovsgtr_owlvit`. `tiny` needs no data and no download.
"""

from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr.config import PRESETS, build_pretraining_config
from ovsgg_jax.methods.ovsgtr.distillation import configure_caption_training
from ovsgg_jax.methods.ovsgtr_owlvit.config import build_edge_head_config


def get_config(preset: str = "swint") -> ConfigDict:
    """Returns the config of `preset`: swint, swinb, owlvit or tiny."""
    if preset in PRESETS:
        return build_pretraining_config(preset)
    if preset != "owlvit":
        raise InputError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}, owlvit")
    config = build_edge_head_config()
    config.name = "pretrain-owlvit"
    configure_caption_training(config)
    return config
