"""Caches the converted parameters of pretrained encoders, so that later runs memory-map them."""

import contextlib
import re
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ovsgg_jax.errors import InputError
from ovsgg_jax.models.layers import Params
from ovsgg_jax.ops.padding import round_up
from ovsgg_jax.storage.cache import get_cache_directory
from ovsgg_jax.storage.files import open_file_atomically
from ovsgg_jax.storage.hashing import get_size_and_mtime, hash_repr
from ovsgg_jax.weights.conversion import StateDict
from ovsgg_jax.weights.download import download_hub_file
from ovsgg_jax.weights.read_errors import report_read_errors
from ovsgg_jax.weights.safetensors_file import memory_map_tensors
from ovsgg_jax.weights.transformers_config import HF_CONFIG_FILE, HF_WEIGHTS_FILE

# Increment it whenever a parameter tree, the token ids or the text embeddings change.
_CACHE_VERSION = 1
CACHED_PARAMS_FILE = "params.npy"
# On a CPU, JAX uses an array without copying if its address is a multiple of this. The data of a .npy file is
# aligned to it, unlike that of a safetensors file or of the .npz files of an ArrayCache.
_ALIGNMENT = 64
_COPY_BLOCK_COLUMNS = 8
# Held while loading an encoder, so that preprocessing threads do not each convert it.
_CONVERSION_LOCK = threading.RLock()


class Conversion[Metadata](NamedTuple):
    """A converted model.

    Attributes:
        metadata: Everything except the parameters, such as the config.
        params: The parameters, which may be views of the source file.
        files: The contents of the files that store `metadata` in the cache, by file name.
    """

    metadata: Metadata
    params: Params
    files: dict[str, bytes]


def check_repository_name(name: str, example: str) -> None:
    """Raises InputError, which suggests `example`, unless `name` can be a Hugging Face repository."""
    if Path(name).expanduser().exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        raise InputError(
            f"{name!r} is neither a directory nor a Hugging Face repository name, such as {example}"
        )


def get_conversion_directory(source: str, file_versions: list[tuple[int, int] | None]) -> Path:
    """Returns the cache directory of `source`. `file_versions` is empty for a repository on the hub."""
    # "towers" is the documented cache directory of converted image and text encoders.
    return get_cache_directory() / "towers" / hash_repr(source) / hash_repr((_CACHE_VERSION, file_versions))


def load_or_convert[Metadata](
    directory: Path, read_metadata: Callable[[], Metadata], convert: Callable[[], Conversion[Metadata]]
) -> tuple[Metadata, Params, bool]:
    """Loads the conversion in `directory`, and first creates it if it is missing or corrupt.

    Args:
        directory: The result of `get_conversion_directory`.
        read_metadata: Parses the cached `Conversion.files` in `directory`.
        convert: Converts the source's files.

    Returns:
        The metadata, the parameters, and whether they are cached. A full or read-only cache is not an error.
    """

    def load_cached() -> tuple[Metadata, Params, bool] | None:
        with contextlib.suppress(Exception):  # NumPy and tokenizers raise many types for a corrupt file.
            params = _memory_map_params(directory / CACHED_PARAMS_FILE)
            return read_metadata(), params, True
        return None

    with _CONVERSION_LOCK:
        if cached := load_cached():
            return cached
        conversion = convert()
        with contextlib.suppress(OSError):
            _save_conversion(conversion, directory)
        # Without a cache, the parameters are copied, so that they stay valid if the source is overwritten.
        return load_cached() or (
            conversion.metadata,
            jax.tree.map(_copy_contiguously, conversion.params),
            False,
        )


def load_converted_model[Config](
    source: str,
    example: str,
    read_config: Callable[[Path], Config],
    convert: Callable[[StateDict, Config], Params],
) -> tuple[Config, Params, Path]:
    """Loads a model that consists of config.json and model.safetensors, and converts it on first use.

    Args:
        source: A repository name on the hub, or a directory written by transformers' `save_pretrained`.
        example: A valid repository name, for error messages.
        read_config: Parses config.json.
        convert: Converts the state dict.

    Returns:
        The config, the parameters and their cache directory.

    Raises:
        InputError: If `source` cannot be downloaded, or has missing or invalid files.
    """
    path, file_names = Path(source).expanduser(), (HF_CONFIG_FILE, HF_WEIGHTS_FILE)
    if is_local := bool(source) and path.is_dir():
        versions = [get_size_and_mtime(path / name) for name in file_names]
        directory = get_conversion_directory(str(path.resolve()), versions)
    else:
        check_repository_name(source, example)
        directory = get_conversion_directory(source, [])

    def get_file(name: str) -> Path:
        manual_steps = (
            f"{' and '.join(file_names)} with `hf download {source}`, then copy that machine's Hugging Face "
            "cache to this one"
        )
        return path / name if is_local else download_hub_file(source, name, manual_steps)

    def convert_files() -> Conversion[Config]:
        config_path = get_file(HF_CONFIG_FILE)
        config = read_config(config_path)  # Rejects an unsupported model before the large download.
        with report_read_errors(weights_path := get_file(HF_WEIGHTS_FILE)):
            state_dict = memory_map_tensors(weights_path)
        return Conversion(config, convert(state_dict, config), {HF_CONFIG_FILE: config_path.read_bytes()})

    config, params, _ = load_or_convert(
        directory, lambda: read_config(directory / HF_CONFIG_FILE), convert_files
    )
    return config, params, directory


def _save_conversion(conversion: Conversion[Any], directory: Path) -> None:
    # The conversions of other versions of the source will never be read again.
    for stale_directory in set(directory.parent.glob("*")) - {directory}:
        shutil.rmtree(stale_directory, ignore_errors=True)
    for name, content in conversion.files.items():
        with open_file_atomically(directory / name) as file:
            file.write(content)
    _save_aligned_params(conversion.params, directory / CACHED_PARAMS_FILE)


def _save_aligned_params(params: Params, path: Path) -> None:
    """Writes `params` to the .npy file `path`, as one structured record with an aligned field for each."""
    arrays = flatten_dict(params, sep="/")
    field_sizes = [round_up(array.nbytes, _ALIGNMENT) for array in arrays.values()]
    record_dtype = np.dtype(
        {
            "names": list(arrays),
            "formats": [(array.dtype, array.shape) for array in arrays.values()],
            "offsets": np.cumsum([0, *field_sizes[:-1]]).tolist(),
            "itemsize": sum(field_sizes),
        }
    )
    header = {"descr": record_dtype.descr, "fortran_order": False, "shape": (1,)}
    with open_file_atomically(path) as file:
        np.lib.format.write_array_header_2_0(file, header)
        for array, field_size in zip(arrays.values(), field_sizes, strict=True):
            file.write((array if array.flags.c_contiguous else _copy_contiguously(array)).data)
            file.write(bytes(field_size - array.nbytes))


def _memory_map_params(path: Path) -> Params:
    """Returns read-only views of the file at `path`, so that unused parameters are never read."""
    record = np.asarray(np.load(path, mmap_mode="r", max_header_size=2**20))
    return unflatten_dict({name: record[name][0] for name in record.dtype.names or ()}, sep="/")


def _copy_contiguously(array: np.ndarray) -> np.ndarray:
    """Returns a C-order copy. A transposed matrix is copied in column blocks, which is 2 to 3x faster."""
    if array.ndim != 2 or array.flags.c_contiguous:
        return array.copy()
    result = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _COPY_BLOCK_COLUMNS):
        columns = slice(start, start + _COPY_BLOCK_COLUMNS)
        result[:, columns] = array[:, columns]
    return result
