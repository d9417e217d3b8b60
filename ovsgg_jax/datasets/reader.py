"""Reads the datasets that `ovsgg prepare` writes. docs/reference/prepared-datasets.md describes the format.

Such a "prepared dataset" stores its images as TensorFlow Datasets (TFDS) records. It also has a graph file
(JSON Lines) per split, so annotations can be read without the images. In those files, `image` is a record
path, SHARD/RECORD_INDEX/FILE_NAME, such as `ovsgg-train.array_record-00000/17/cat.jpg`.
"""

import functools
import io
import json
import os
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from etils import epath

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, ValidationLog, read_graphs
from ovsgg_jax.graphs.format_detection import reject_other_format
from ovsgg_jax.graphs.image_identity import RECORD_PATH_PATTERN
from ovsgg_jax.graphs.jsonl import TEXT_OPTIONS, parse_records, split_records
from ovsgg_jax.storage.remote import get_checked_path, is_remote_path

DATASET_NAME = "ovsgg"
FORMAT_VERSION = "1.1.0"
METADATA_FILE = "metadata.json"
DEFAULT_VG150_DIRECTORY = "data/vg150"
SPLIT_NAMES = ("train", "validation", "test")
# Keys of METADATA_FILE. Their spellings are part of the file format.
SPLITS_KEY = "parts"
UNUSABLE_IMAGE_COUNT_KEY = "unusable_photos"


def is_prepared_dataset(directory: epath.PathLike) -> bool:
    """Returns whether `directory` has a shard. `read_dataset_metadata` checks that it is complete."""
    directory = epath.Path(directory)
    return directory.is_dir() and any(
        (directory / get_shard_name(split, 0)).exists() for split in SPLIT_NAMES
    )


def is_split_file(file: epath.Path) -> bool:
    """Returns whether `file` is the graph file of a split in a prepared dataset."""
    return file.name in (f"{split}.jsonl" for split in SPLIT_NAMES) and is_prepared_dataset(file.parent)


def read_dataset_metadata(directory: epath.PathLike) -> dict[str, Any]:
    """Returns the metadata of the prepared dataset in `directory`. Raises as `read_verified_metadata`."""
    hint = "Specify a graph file, or a directory that `ovsgg prepare` wrote"
    return read_verified_metadata(epath.Path(directory) / METADATA_FILE, FORMAT_VERSION, hint)


def read_verified_metadata(file: epath.Path, supported_version: str, hint: str) -> dict[str, Any]:
    """Reads a dataset's metadata file, which is written last, and verifies the sizes of the files it lists.

    Args:
        file: The metadata file.
        supported_version: The format version that this release reads. The major version must match.
        hint: Appended to the error if `file` is missing or invalid.

    Raises:
        InputError: If the dataset is incomplete, modified, or of another major version.
    """
    directory = file.parent
    try:
        metadata = json.loads(file.read_text())
        version, file_sizes = metadata["version"], metadata["bytes"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{directory} is not a complete dataset. {hint}") from None
    if version.split(".")[0] != supported_version.split(".")[0]:
        raise InputError(
            f"{directory} has format {version}, and this release reads {supported_version}; prepare it again"
        )
    for file_name, size in file_sizes.items():
        path = directory / file_name
        actual_size = path.stat().length if path.exists() else None
        if actual_size != size:
            cause = "is missing" if actual_size is None else f"has {actual_size:,} bytes, expected {size:,}"
            raise InputError(f"{path} {cause}; copy or prepare the dataset again")
    return metadata


def get_graph_file(path: epath.PathLike, split: str) -> epath.Path:
    """Returns the graph file of `split` if `path` is a prepared dataset, or else `path` itself.

    Raises:
        InputError: If the dataset is incomplete, or has no split named `split`.
    """
    path = get_checked_path(path)
    if not path.is_dir():
        if is_split_file(path):
            read_dataset_metadata(path.parent)
        return path
    if not is_remote_path(path) and not is_prepared_dataset(path):
        reject_other_format(path)
    if split not in (splits := read_dataset_metadata(path)[SPLITS_KEY]):
        raise InputError(
            f"{path} has no {split} split; specify the file of another, such as {next(iter(splits))}.jsonl"
        )
    return path / f"{split}.jsonl"


def read_split(path: epath.PathLike, split: str, log: ValidationLog | None = None) -> Iterator[SceneGraph]:
    """Yields the graphs of a graph file or of one split of a prepared dataset.

    Args:
        path: The file or the dataset directory, local or in a bucket.
        split: The split to read if `path` is a directory.
        log: As in `read_graphs`.
    """
    yield from read_graph_file(get_graph_file(path, split), log)


def read_graph_file(file: epath.Path, log: ValidationLog | None = None) -> Iterator[SceneGraph]:
    """Yields the graphs of `file`, which may be in a bucket. `log` is as in `read_graphs`."""
    close_shards()
    if not is_remote_path(file):
        yield from read_graphs(os.fspath(file), log)
        return
    scheme, _, directory = os.fspath(file.parent).partition("://")
    with io.TextIOWrapper(file.open("rb"), **TEXT_OPTIONS) as lines:
        for graph in parse_records(split_records(lines, Path(), name=str(file)), log):
            if graph.image and not Path(graph.image).is_absolute():
                graph = replace(graph, image=f"{scheme}://{posixpath.normpath(f'{directory}/{graph.image}')}")
            yield graph


def describe_split(path: epath.PathLike, split: str) -> dict[str, str]:
    """Returns the `data` entry of a metrics report on `split` of `path`, or {} for a plain graph file."""
    file = get_graph_file(path, split)
    if not is_split_file(file):
        return {}
    return {"data": read_dataset_metadata(file.parent)[SPLITS_KEY][file.stem]["description"]}


def get_shard_name(split: str, shard_index: int) -> str:
    """Returns the file name of shard `shard_index` of `split`."""
    return f"{DATASET_NAME}-{split}.array_record-{shard_index:05d}"


def is_shard_record_path(image: str | Path) -> bool:
    """Returns whether the path `image` refers to a record in a shard."""
    return RECORD_PATH_PATTERN.fullmatch(str(image)) is not None


def image_exists(image: str) -> bool:
    """Returns whether the file `image` exists. For a record path, it checks only that the shard exists."""
    match = RECORD_PATH_PATTERN.fullmatch(image)
    return epath.Path(match[1]).exists() if match else Path(image).is_file()


def read_image_bytes(image: str | Path) -> bytes:
    """Returns the encoded image at `image`: a local path, a bucket URL or a record path."""
    if (match := RECORD_PATH_PATTERN.fullmatch(str(image))) is None:
        return epath.Path(image).read_bytes()
    # Parsing the proto directly is faster than TFDS, which would decode every feature.
    from tensorflow_datasets.proto import tf_example_pb2

    shard_path, record_index = match.groups()
    record = tf_example_pb2.Example.FromString(_open_shard(shard_path)[int(record_index)])
    return record.features.feature["image"].bytes_list.value[0]


def close_shards() -> None:
    """Closes the shards that `read_image_bytes` has opened, whose dataset may since have been rewritten."""
    _open_shard.cache_clear()


@functools.lru_cache(maxsize=512)
def _open_shard(path: str) -> Any:
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    return ArrayRecordDataSource([path])
