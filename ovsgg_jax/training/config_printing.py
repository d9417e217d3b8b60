"""Formats a config with the description of each key, for `--print-config`."""

import pkgutil

from ml_collections import ConfigDict

from ovsgg_jax.registry import get_method
from ovsgg_jax.training.config import COMMON_KEY_DESCRIPTIONS, flatten_config

_DESCRIPTION_COLUMN = 46


def get_key_descriptions(method_name: str) -> dict[str, str]:
    """Returns the description of each config key of the method `method_name`, by dotted key."""
    package_name = get_method(method_name).recipe.rpartition(".")[0]
    return COMMON_KEY_DESCRIPTIONS | pkgutil.resolve_name(f"{package_name}.config:KEY_DESCRIPTIONS")


def format_config(config: ConfigDict) -> str:
    """Returns a line `KEY = VALUE  # DESCRIPTION` for each key of `config`, grouped by section.

    A key that a user's config file adds has no description.
    """
    descriptions = get_key_descriptions(config.get("method", ""))
    sections: dict[str, list[str]] = {}
    for key, value in flatten_config(config).items():
        line = f"{key} = {value!r}"
        if key in descriptions:
            line = f"{line:<{_DESCRIPTION_COLUMN}}  # {descriptions[key]}"
        sections.setdefault(key.rpartition(".")[0], []).append(line)
    return "\n\n".join(map("\n".join, sections.values()))
