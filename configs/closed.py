"""OvSGTR, closed set: every class is annotated, and the relation classifier has a frequency bias."""

from ml_collections import ConfigDict

from ovsgg_jax.methods.ovsgtr.config import build_base_config, enable_denoising


def get_config(preset: str = "swint") -> ConfigDict:
    """Returns the config of `preset`: swint or swinb (the Swin backbone), or tiny (a smoke test)."""
    config = build_base_config("closed", preset)
    config.model.head = "frequency"
    config.loss.pairs_per_image = 0
    config.loss.negatives_per_edge = 3
    enable_denoising(config)
    config.epochs = 6
    config.optimizer.decay_after = 5 / 6  # The learning rates are divided by 10 for the last epoch.
    return config
