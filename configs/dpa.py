"""DPA-SGG: three learned prompt prefixes for a frozen dual encoder.

`clip` is the paper's setting if --config.model.name_branch=False disables the added branch that compares each
box with the predicate's name. `siglip` changes only the encoder.
`owlvit` trains on a CPU, on hundreds of your own images: set --config.data.train=FILE. `tiny` uses
synthetic shapes and needs no download.
"""

from ml_collections import ConfigDict

from ovsgg_jax.datasets.shapes import NOVEL_PREDICATES
from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.dpa.config import build_dpa_config
from ovsgg_jax.training.split_files import SYNTHETIC_DATASET
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT, SIGLIP
from ovsgg_jax.weights.dual_encoder_random import RANDOM_CLIP


def get_config(preset: str = "clip") -> ConfigDict:
    """Returns the config of `preset`: clip, siglip, owlvit or tiny."""
    config = build_dpa_config()
    config.name = f"dpa-{preset}"
    if preset == "siglip":
        # `model.towers` names the frozen image and text encoders.
        config.model.towers = SIGLIP
    elif preset == "owlvit":
        # OWL-ViT's text encoder takes only 16 tokens, so the prefixes are short.
        config.model.update(towers=OWLVIT, prefix_length=4, temperature=0.03)
        config.data.update(train="", split="closed")
        # At the paper's learning rate, stage 2 (on text) undoes the gains of stage 1 (on images).
        config.text.update(steps=20, learning_rate=0.001)
        config.steps, config.validate_every, config.log_every = 60, 10, 10
    elif preset == "tiny":
        config.model.update(towers=RANDOM_CLIP, temperature=0.05)
        config.data.update(
            train=SYNTHETIC_DATASET, validation=SYNTHETIC_DATASET, test=SYNTHETIC_DATASET, split="closed"
        )
        config.data.novel_predicates = ",".join(NOVEL_PREDICATES)
        config.optimizer.learning_rate = 0.1
        config.steps, config.text.steps, config.validate_every = 600, 100, 200
    elif preset != "clip":
        raise InputError(f"unknown preset {preset!r}; choose from clip, siglip, owlvit, tiny")
    return config
