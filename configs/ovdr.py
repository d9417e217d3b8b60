"""OvSGTR with open-vocabulary detection and relations (OvD+R).

45 object classes and 15 predicates of VG150 are held out. A teacher pre-trained on captions is distilled.
"""

from ml_collections import ConfigDict

from ovsgg_jax.methods.ovsgtr.config import build_base_config, enable_distillation


def get_config(preset: str = "swinb") -> ConfigDict:
    """Returns the config of `preset`: swint or swinb (the Swin backbone), or tiny (a smoke test)."""
    config = build_base_config("ovdr", preset)
    enable_distillation(config)
    return config
