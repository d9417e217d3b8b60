"""OvSGTR with open-vocabulary detection (OvD).

45 of VG150's 150 object classes are held out. The relation classifier is closed-set.
"""

from ml_collections import ConfigDict

from ovsgg_jax.methods.ovsgtr.config import build_base_config


def get_config(preset: str = "swint") -> ConfigDict:
    """Returns the config of `preset`: swint or swinb (the Swin backbone), or tiny (a smoke test)."""
    config = build_base_config("ovd", preset)
    config.model.head = "classifier"
    return config
