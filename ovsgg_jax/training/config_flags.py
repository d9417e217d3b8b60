"""Builds a config from `--config=FILE:PRESET --config.KEY=VALUE`."""

import difflib
import importlib.machinery
import importlib.resources
import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from ovsgg_jax.errors import InputError
from ovsgg_jax.training.config import flatten_config

_FLAG = re.compile(r"(?:(?P<prefix>--?(?:no)?config\.)|--(?=[a-z]))(?P<key>[^=\[]*)")
_MAX_SUGGESTION_COUNT = 3
# Similarities are from 0 to 1. A key is suggested only if it is within the margin of the most similar key.
_MIN_SIMILARITY, _PARTIAL_NAME_SIMILARITY, _SIMILARITY_MARGIN = 0.6, 0.8, 0.2
_CONFIG_MODULE_NAME = "ovsgg_config_file"


def load_config(name: str, overrides: Sequence[str]) -> ConfigDict:
    """Loads a config file, and applies command-line overrides to it.

    Args:
        name: The path of a config file or the name of an installed config, with an optional `:PRESET`.
        overrides: Arguments of the form `--config.KEY=VALUE`.

    Returns:
        The locked config.

    Raises:
        InputError: If the file, the preset or a key does not exist, or a value has the wrong type.
    """
    file_name, *preset = name.split(":", 1)
    config = _execute_config_file(_find_config_file(file_name), preset)
    flag_values = flags.FlagValues()
    try:
        arguments = ["main", *flag_values.read_flags_from_files(overrides)]
        _check_override_keys(config, arguments)
        config_flag = config_flags.DEFINE_config_dict(
            "config", config, flag_values=flag_values, sys_argv=arguments
        )
        positional_arguments = flag_values(arguments)[1:]
    except InputError:
        raise
    except (flags.Error, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"invalid config override: {error}") from None
    if positional_arguments:
        raise InputError(
            f"unknown argument {positional_arguments[0]!r}; write each override as --config.KEY=VALUE"
        )
    return config_flag.value


def list_overridden_keys(overrides: Sequence[str]) -> list[str]:
    """Returns the dotted config keys that `overrides`, which `load_config` has accepted, set."""
    matches = map(_FLAG.match, flags.FlagValues().read_flags_from_files(overrides))
    return [match["key"] for match in matches if match]


def _find_config_file(file_name: str) -> Path:
    path = Path(file_name)
    if path.is_file():
        return path
    config_directory = Path(str(importlib.resources.files("ovsgg_jax.configs")))
    installed_configs = {file.stem: file for file in sorted(config_directory.glob("[!_]*.py"))}
    # Outside a checkout, configs/NAME.py means the installed copy of that file.
    name = path.stem if path.parent == Path("configs") and file_name.endswith(".py") else file_name
    if name not in installed_configs:
        raise InputError(
            f"--config={file_name} is neither a file nor one of the configs {', '.join(installed_configs)}"
        )
    return installed_configs[name]


def _execute_config_file(path: Path, preset: Sequence[str]) -> ConfigDict:
    """Returns `get_config(*preset)` of the Python file at `path`."""
    loader = importlib.machinery.SourceFileLoader(_CONFIG_MODULE_NAME, str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_CONFIG_MODULE_NAME, loader))
    module.__file__ = str(path)
    sys.modules[_CONFIG_MODULE_NAME] = module  # `dataclasses` looks up the module of each class.
    try:
        loader.exec_module(module)
        config = module.get_config(*preset)
    except InputError:
        raise
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"cannot load the config file {path}: {type(error).__name__}: {error}") from None
    if not isinstance(config, ConfigDict):
        raise InputError(f"get_config in {path} returned {type(config).__name__}, and not a ConfigDict")
    return config


def _check_override_keys(config: ConfigDict, arguments: Sequence[str]) -> None:
    """Raises InputError if a flag in `arguments` names no key of `config`, and suggests the nearest keys."""
    known_keys = list(flatten_config(config))
    for match in filter(None, map(_FLAG.match, arguments)):
        key = match["key"]
        if not match["prefix"]:
            message = f"unknown option {match[0]}"
        elif any(f"{known_key}.".startswith(f"{key}.") for known_key in known_keys):  # A value or a section.
            continue
        else:
            message = f"unknown config key {key!r}" + ("; keys have _ and not -" if "-" in key else "")
        flags_text = " or ".join(f"--config.{nearest}" for nearest in _find_nearest_keys(key, known_keys))
        suggestion = f" Did you mean {flags_text}?" if flags_text else ""
        raise InputError(f"{message}.{suggestion} --print-config lists the keys")


def _find_nearest_keys(key: str, known_keys: Sequence[str]) -> list[str]:
    """Returns the `known_keys` that most resemble `key`, best first. `key` may have no or a wrong section."""
    key = key.lower().replace("-", "_")
    name = key.rpartition(".")[2]

    def compute_similarity(known_key: str) -> float:
        known_name = known_key.rpartition(".")[2]
        words = known_name.split("_")
        name_similarity = difflib.SequenceMatcher(None, name, known_name).ratio()
        if f"_{name}" in f"_{known_name}" or name == "".join(word[0] for word in words):  # "rate" or "lr"
            name_similarity = max(name_similarity, _PARTIAL_NAME_SIMILARITY)
        # The similarity of the full dotted key breaks ties between equal names in different sections.
        return 0.8 * name_similarity + 0.2 * difflib.SequenceMatcher(None, key, known_key).ratio()

    similarities = Counter({known_key: compute_similarity(known_key) for known_key in known_keys})
    ranked_keys = similarities.most_common(_MAX_SUGGESTION_COUNT)
    threshold = max(_MIN_SIMILARITY, ranked_keys[0][1] - _SIMILARITY_MARGIN) if ranked_keys else 0
    return [known_key for known_key, similarity in ranked_keys if similarity >= threshold]
