"""The visual scorer, which predicts relations from image features, class names and boxes.

`shipped` is the recipe of the packaged weights, on the output of
`python -m ovsgg_jax.data_prep.layout --images DIR`.
`tiny` uses synthetic shapes and small random encoders, and needs no download.
"""

from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError
from ovsgg_jax.language.trigram_encoder import TRIGRAM_ENCODER
from ovsgg_jax.methods.visual.config import build_visual_config
from ovsgg_jax.training.split_files import SYNTHETIC_DATASET
from ovsgg_jax.weights.dual_encoder_random import RANDOM_OWLVIT


def get_config(preset: str = "shipped") -> ConfigDict:
    """Returns the config of `preset`: shipped or tiny."""
    if preset not in ("shipped", "tiny"):
        raise InputError(f"unknown preset {preset!r}; choose from shipped, tiny")
    config = build_visual_config()
    config.name = f"visual-{preset}"
    if preset == "tiny":
        # Every predicate of data.train gets a classifier, which alone determines its score.
        # `data.actions` is an optional file that annotates only predicates such as "holding".
        config.data.update(
            train=SYNTHETIC_DATASET, validation=SYNTHETIC_DATASET, test=SYNTHETIC_DATASET, actions=""
        )
        config.model.update(action_weight=1.0, action_scale=1.0, general_vocabulary=False)
        config.model.update(image_encoder=RANDOM_OWLVIT, detector=RANDOM_OWLVIT)
        config.model.update(sentence_encoder=TRIGRAM_ENCODER, region_dim=16, hidden_dim=64)
        # `start` is the initial checkpoint. Without calibration images, detection scores are not calibrated.
        config.update(start="", calibration_images=0, steps=400, batch_size=64, log_every=100)
    return config
