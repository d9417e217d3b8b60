"""Checks of the config keys that several methods have."""

from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError

_MAX_MIX_TOTAL = 0.9


def check_mix_total(config: ConfigDict) -> None:
    """Raises InputError if the values of `config.mix` sum to more than `_MAX_MIX_TOTAL`.

    Each value is the fraction of a batch for one source of examples other than `data.train`, such as
    negative pairs.
    """
    if (mix_total := sum(config.mix.values())) > _MAX_MIX_TOTAL:
        raise InputError(
            f"mix must sum to at most {_MAX_MIX_TOTAL}, to leave a tenth of each batch for the relations "
            f"of data.train; it sums to {mix_total:g}"
        )


def check_dropout_rates(config: ConfigDict, *keys: str) -> None:
    """Raises InputError unless the value of each of the dotted `keys` in `config` is less than 1."""
    for key in keys:
        if config[key] >= 1:
            raise InputError(f"{key} is {config[key]}, and must be less than 1")
