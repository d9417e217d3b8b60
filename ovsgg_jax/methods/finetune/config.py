"""The default config of a fine-tuning run, and the descriptions of its keys.

The visual scorer, the default model, predicts relations from image features, class names and boxes.
"""

from ml_collections import ConfigDict

from ovsgg_jax.registry import DEFAULT_MODEL
from ovsgg_jax.training.config import add_optimizer_config, add_schedule_config, build_common_config

KEY_DESCRIPTIONS = {
    "start": "The visual scorer to fine-tune. Empty means a small random one",
    "model.detector": "The saved model's default detector, which SGDet uses. Empty keeps that of `start`",
    "model.dropout": "The dropout rate of the image features",
    "loss.pairs_per_image": "The number of pairs sampled from each image of a batch, half of them related",
    "noise.boxes": "The jitter of box coordinates, as a fraction of the box size",
    "noise.names": "The standard deviation of the noise added to name embeddings, whose mean square is 1",
    "noise.images": "The probability of dropping all image features of a pair",
    "noise.dropout": "The dropout rate of the hidden units",
}


def build_finetune_config() -> ConfigDict:
    """Returns the locked default config of the visual_finetune method."""
    config = build_common_config("visual_finetune")
    config.start = DEFAULT_MODEL  # the initial checkpoint

    config.model.detector = ""
    config.model.dropout = 0.4

    config.loss = ConfigDict()
    config.loss.pairs_per_image = 16

    config.noise = ConfigDict()
    config.noise.boxes = 0.03
    config.noise.names = 0.2
    config.noise.images = 0.1
    config.noise.dropout = 0.2

    add_optimizer_config(config, learning_rate=2e-3, weight_decay=0.1, clip_norm=1.0)
    add_schedule_config(
        config, steps=400, batch_size=16, log_every=100, checkpoint_every=500, validate_every=100
    )

    config.evaluation.tasks = "predcls,sgdet"
    config.evaluation.box_ap = True
    return config.lock()
