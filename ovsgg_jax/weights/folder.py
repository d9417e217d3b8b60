"""Reads and writes model directories, whose format docs/reference/model-directory.md describes."""

import dataclasses
import functools
import json
import shutil
import typing
from pathlib import Path
from typing import Any

import pydantic
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from ovsgg_jax.errors import InputError
from ovsgg_jax.registry import METHODS_BY_MODEL_KIND
from ovsgg_jax.storage.files import check_output_path, write_directory_atomically
from ovsgg_jax.storage.hashing import compute_sha256
from ovsgg_jax.weights.conversion import StateDict, convert_state_dict, map_tensor, merge_key_maps
from ovsgg_jax.weights.notices import collect_model_cards
from ovsgg_jax.weights.read_errors import report_read_errors
from ovsgg_jax.weights.stored_model import StoredModel, get_stored_keys

FORMAT_VERSION = 1
METADATA_FILE = "ovsgg.json"
PARAMS_FILE = "params.safetensors"


class _Header(pydantic.BaseModel):
    """The keys of ovsgg.json that every format version has."""

    format_version: pydantic.PositiveInt
    kind: str


class _Metadata(_Header, extra="forbid", allow_inf_nan=False):
    """The keys of ovsgg.json that precede the model-specific keys."""

    objects: tuple[str, ...]
    predicates: tuple[str, ...]
    fingerprint: str  # the result of `_compute_fingerprint`


def is_model_directory(directory: Path) -> bool:
    """Returns whether `directory` contains a saved model."""
    return (directory / METADATA_FILE).is_file()


def check_model_output_directory(directory: str | Path, *, replace: bool = False) -> Path:
    """Checks that `directory` is new or empty, or that it contains a model and `replace` is set.

    Returns:
        `directory` with `~` expanded.

    Raises:
        InputError: If saving a model there would overwrite something else.
    """
    return check_output_path(
        directory,
        is_directory=True,
        is_replaceable=is_model_directory if replace else None,
        description="a model directory",
        option="output directory",
    )


def save_model(model: StoredModel, folder: str | Path, *, replace: bool = False) -> None:
    """Writes a model directory atomically, with the model card of any weights that ship with the package.

    Args:
        model: The model to save.
        folder: The output directory, which must be new or empty.
        replace: Whether `folder` may already contain a model. Only that model's files are overwritten.

    Raises:
        InputError: If `folder` contains other files, or `model.params` does not match `model.config`.
    """
    directory = check_model_output_directory(folder, replace=replace)
    model.validate_fields()
    tensors = _validate_tensors(flatten_dict(model.params, sep="/"), model, f"the model to save in {folder}")
    metadata = _build_metadata_schema(type(model))(
        format_version=FORMAT_VERSION,
        kind=model.kind,
        fingerprint=_compute_fingerprint(tensors, model.config),
        **{key: getattr(model, name) for name, key in get_stored_keys(type(model)).items()},
    )
    with write_directory_atomically(directory, marker_file=METADATA_FILE) as staging_directory:
        metadata_path, params_path = staging_directory / METADATA_FILE, staging_directory / PARAMS_FILE
        metadata_path.write_text(metadata.model_dump_json(indent=2), encoding="utf-8")
        model.write_extra_files(staging_directory)
        for name, content in collect_model_cards(list(tensors.values())).items():
            (staging_directory / name).write_bytes(content)
        try:
            safetensors.numpy.save_file(dict(tensors), params_path)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {folder}: {error}") from error
        shutil.copymode(metadata_path, params_path)  # safetensors makes its file readable only by the owner.


def load_model(folder: str | Path) -> StoredModel:
    """Reads the model directory `folder`.

    Returns:
        The model. Its parameters are NumPy arrays, which the caller transfers to its devices.

    Raises:
        InputError: If a file is missing or corrupt, or was written by a newer release.
    """
    directory = Path(folder).expanduser()
    if not is_model_directory(directory):
        raise InputError(f"{directory} is not a model directory: it has no {METADATA_FILE}")
    model_class, metadata = _read_metadata(directory / METADATA_FILE)
    fields = {name: getattr(metadata, key) for name, key in get_stored_keys(model_class).items()}
    model = model_class(params={}, **fields, **model_class.read_extra_files(directory))
    try:
        model.validate_fields()
    except ValueError as error:
        raise InputError(f"{directory / METADATA_FILE} is invalid: {error}") from None

    with report_read_errors(directory / PARAMS_FILE) as path:
        tensors: StateDict = safetensors.numpy.load_file(path)
    # Validating the shapes takes a second, since it traces the network. `save_model` validated them, so this
    # is repeated only if the config or the tensors' names, shapes or dtypes have changed.
    if _compute_fingerprint(tensors, model.config) != metadata.fingerprint:
        tensors = _validate_tensors(tensors, model, str(directory / PARAMS_FILE))
    return dataclasses.replace(model, params=unflatten_dict(tensors, sep="/"))


@functools.cache
def _build_metadata_schema(model_class: type[StoredModel]) -> type[_Metadata]:
    """Returns the schema of ovsgg.json for `model_class`. Every key is required."""
    annotations = typing.get_type_hints(model_class, include_extras=True)
    fields: dict[str, Any] = {key: annotations[name] for name, key in get_stored_keys(model_class).items()}
    return pydantic.create_model(model_class.__name__, __base__=_Metadata, **fields)


def _read_metadata(path: Path) -> tuple[type[StoredModel], _Metadata]:
    with report_read_errors(path):
        text = path.read_text(encoding="utf-8-sig")
        header = _Header.model_validate_json(text)
    if header.format_version > FORMAT_VERSION:
        raise InputError(
            f"{path.parent} has format version {header.format_version}, and this release reads up to version "
            f"{FORMAT_VERSION}; upgrade ovsgg-jax"
        )
    if header.kind not in METHODS_BY_MODEL_KIND:
        raise InputError(f"{path.parent} contains a model of the kind {header.kind!r}; upgrade ovsgg-jax")
    model_class = METHODS_BY_MODEL_KIND[header.kind].import_model_class()
    schema = _build_metadata_schema(model_class)
    with report_read_errors(path):
        return model_class, schema.model_validate_json(text)


def _validate_tensors(tensors: StateDict, model: StoredModel, source_name: str) -> StateDict:
    """Returns `tensors` as float32, or raises InputError unless their names and shapes are `model`'s."""
    shapes = model.get_param_shapes()
    key_map = merge_key_maps(*(map_tensor(name, name) for name in flatten_dict(shapes, sep="/")))
    params = convert_state_dict(tensors, key_map, shapes, ignored_pattern="", source_name=source_name)
    return flatten_dict(params, sep="/")


def _compute_fingerprint(tensors: StateDict, config: object) -> str:
    """Hashes `config` and the names, shapes and dtypes of `tensors`, but not their values."""
    tensor_specs = sorted((name, value.shape, value.dtype.name) for name, value in tensors.items())
    config_json = pydantic.TypeAdapter(type(config)).dump_json(config)
    return compute_sha256(config_json + json.dumps(tensor_specs).encode())
