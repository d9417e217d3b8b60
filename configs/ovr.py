"""OvSGTR with open-vocabulary relations (OvR).

15 of VG150's 50 predicates are held out, and retained by distillation from a teacher pre-trained on captions.
"""

from ml_collections import ConfigDict

from ovsgg_jax.methods.ovsgtr.config import build_base_config, enable_denoising, enable_distillation


def get_config(preset: str = "swinb") -> ConfigDict:
    """Returns the config of `preset`: swint or swinb (the Swin backbone), or tiny (a smoke test)."""
    config = build_base_config("ovr", preset)
    enable_distillation(config)
    enable_denoising(config)
    return config
