"""The layout scorer, which learns relations from class names and boxes. It needs no image files.

`shipped` reproduces the packaged weights, from the output of `python -m ovsgg_jax.data_prep.layout`.
`holdout` holds out a fifth of VRD's training annotations, and evaluates on them.
`tiny` uses synthetic shapes and needs no download.
"""

from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError
from ovsgg_jax.language.trigram_encoder import TRIGRAM_ENCODER
from ovsgg_jax.methods.layout.config import build_layout_config
from ovsgg_jax.training.split_files import SYNTHETIC_DATASET


def get_config(preset: str = "shipped") -> ConfigDict:
    """Returns the config of `preset`: shipped, holdout or tiny."""
    config = build_layout_config()
    config.name = f"layout-{preset}"
    if preset == "holdout":
        config.data.update(train="data/layout/vrd_fit.jsonl", test="data/layout/vrd_validation.jsonl")
    elif preset == "tiny":
        # `data.extra` (partially annotated graphs) and `data.wording` (text-only triplets) are optional.
        config.data.update(
            train=SYNTHETIC_DATASET,
            validation=SYNTHETIC_DATASET,
            test=SYNTHETIC_DATASET,
            extra="",
            wording="",
        )
        # `name_width` and `code_width` are the dimensions of the name and predicate embeddings.
        config.model.update(text_encoder=TRIGRAM_ENCODER, name_width=16, hidden=64, code_width=16)
        config.steps, config.batch_size = 600, 128
    elif preset != "shipped":
        raise InputError(f"unknown preset {preset!r}; choose from shipped, holdout, tiny")
    return config
