"""Reads a config.json of the transformers library, which omits the fields that have their default values.

Importing transformers takes seconds, so it is imported only if a required field is omitted, and the completed
config is cached.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import pydantic

from ovsgg_jax.errors import InputError
from ovsgg_jax.storage.cache import get_cache_directory
from ovsgg_jax.storage.files import open_file_atomically, open_text_file
from ovsgg_jax.storage.hashing import hash_repr
from ovsgg_jax.weights.read_errors import report_read_errors

HF_CONFIG_FILE = "config.json"
HF_WEIGHTS_FILE = "model.safetensors"


class _ConfigHeader(pydantic.BaseModel, extra="allow"):
    model_type: str


@contextlib.contextmanager
def _import_transformers() -> Iterator[ModuleType]:
    """Yields the transformers module, with its warnings suppressed for the duration of the block.

    They concern PyTorch models, which conversion does not use: one reports that PyTorch is not installed.
    """
    logger = logging.getLogger("transformers")

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger.addFilter(is_error)  # The import resets the logger's level, but not its filters.
    try:
        import transformers
    finally:
        logger.removeFilter(is_error)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield transformers
    finally:
        logger.setLevel(level)


def read_transformers_config[Schema: pydantic.BaseModel](path: Path, schema: type[Schema]) -> Schema:
    """Reads a config.json, completed with the defaults of its transformers config class.

    Args:
        path: The config.json file.
        schema: Validates the completed config. Its `model_type` field is a `Literal` of the accepted types.

    Raises:
        InputError: If the file is missing or corrupt, or does not satisfy `schema`.
    """
    with report_read_errors(path), open_text_file(path) as file:
        fields = _ConfigHeader.model_validate_json(file.read()).model_dump()
    model_types = get_args(schema.model_fields["model_type"].annotation)
    if fields["model_type"] not in model_types:
        raise InputError(
            f"{path} has model_type {fields['model_type']!r}; expected {' or '.join(map(repr, model_types))}"
        )

    if config := _validate_complete_config(fields, schema):
        return config

    cache_path = get_cache_directory() / "configs" / f"{hash_repr(fields)}.json"
    with contextlib.suppress(OSError, ValueError):  # A missing or corrupt entry is a cache miss.
        return schema.model_validate_json(cache_path.read_bytes())
    with _import_transformers() as transformers, report_read_errors(path):
        config = schema.model_validate_json(_complete_config(transformers, fields))
    with contextlib.suppress(OSError), open_file_atomically(cache_path) as cache_file:
        cache_file.write(config.model_dump_json().encode())
    return config


def _validate_complete_config[Schema: pydantic.BaseModel](
    fields: dict[str, Any], schema: type[Schema]
) -> Schema | None:
    """Returns `fields` as a `schema`, or None if transformers would add or override any of its fields."""
    # CLIP's deprecated text_config_dict and vision_config_dict override text_config and vision_config.
    has_overrides = any(name.endswith("_config_dict") and value is not None for name, value in fields.items())
    if has_overrides or not schema.model_fields.keys() <= fields.keys():
        return None
    try:
        return schema.model_validate(fields)
    except pydantic.ValidationError:
        return None


def _complete_config(transformers: ModuleType, fields: dict[str, Any]) -> str:
    """Returns `fields` and their defaults as JSON, without network access or remote code.

    `for_model` constructs only the library's built-in classes. It would download a "backbone" name's config.
    """
    fields = {name: value for name, value in fields.items() if name != "backbone"}
    return json.dumps(transformers.AutoConfig.for_model(**fields).to_dict())
