"""Caches the `GraphTable` of a JSON Lines graph file in an index: an .npz file that loads without parsing.

`ovsgg prepare` writes the index of the training split into the dataset. Any other file is indexed in the
cache when it is first read. An index is used only while the SHA-256 of its graph file is unchanged.
"""

import hashlib
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any, cast

import numpy as np
from etils import epath
from tqdm import tqdm

from ovsgg_jax.datasets.graph_chunk import GraphChunk
from ovsgg_jax.datasets.graph_table import GraphTable, build_graph_table
from ovsgg_jax.datasets.reader import close_shards, get_graph_file, is_split_file, read_graph_file
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import ValidationLog
from ovsgg_jax.storage.cache import ArrayCache, get_cache_directory
from ovsgg_jax.storage.hashing import hash_repr
from ovsgg_jax.storage.remote import is_remote_path

_INDEX_VERSION = 1  # Increment it when the columns, or the rules for reading a graph file, change.
_CACHE_SUBDIRECTORY = "indexes"
_HEADER_KEY = "header"


def read_graph_table(path: epath.PathLike, split: str, log: ValidationLog) -> GraphTable:
    """Returns the graphs that `read_split` yields, from an index if there is an up-to-date one.

    Args:
        path: A graph file or a prepared dataset, local or in a bucket.
        split: The split to read if `path` is a directory.
        log: Receives the invalid records and dropped boxes, which the index stores too.
    """
    file = get_graph_file(path, split)
    close_shards()
    directory, source_digest = _resolve_directory(file), _compute_source_digest(file)
    # The key depends on the path and not the content, so editing a file replaces its index. It includes
    # `file` as written, because the stored error messages do.
    cache = ArrayCache(get_cache_directory() / _CACHE_SUBDIRECTORY), hash_repr((directory, str(file)))
    for store, key in [_locate_dataset_index(file), cache] if is_split_file(file) else [cache]:
        if (table := _deserialize_table(store.load(key), source_digest, directory, log)) is not None:
            return table
    return _build_index(file, source_digest, log, *cache)


def write_dataset_index(file: Path) -> None:
    """Writes the index of `file`, the graph file of a split in a prepared dataset, beside it."""
    path = epath.Path(file)
    _build_index(path, _compute_source_digest(path), ValidationLog(), *_locate_dataset_index(path))


def _locate_dataset_index(file: epath.Path) -> tuple[ArrayCache, str]:
    # `ArrayCache.load` only opens a file, which also works in a bucket.
    directory = cast(Path, file.parent) if is_remote_path(file) else Path(file.parent)
    return ArrayCache(directory), f"{file.stem}.index"


def _resolve_directory(file: epath.Path) -> str:
    return os.fspath(file.parent if is_remote_path(file) else Path(file).parent.resolve())


def _compute_source_digest(file: epath.Path) -> str:
    with file.open("rb") as stream:
        return f"{_INDEX_VERSION}:{hashlib.file_digest(cast(Any, stream), 'sha256').hexdigest()}"


def _build_index(
    file: epath.Path, source_digest: str, log: ValidationLog, store: ArrayCache, key: str
) -> GraphTable:
    """Parses `file`, and stores its table under `key` of `store`."""
    file_log = ValidationLog(log.add_error)
    graphs = read_graph_file(file, file_log)
    progress = tqdm(graphs, f"indexing {file.name}", leave=False, unit="image", delay=1, disable=None)
    table = build_graph_table(progress, _resolve_directory(file))
    log.dropped.update(file_log.dropped)

    header = {
        "source": source_digest,
        "names": table.names,
        "errors": file_log.errors,
        "dropped": file_log.dropped,
    }
    arrays = {_HEADER_KEY: np.frombuffer(json.dumps(header).encode(), np.uint8)}
    for chunk_index, chunk in enumerate(table.chunks):
        arrays |= {f"{chunk_index}/{field}": array for field, array in chunk.get_arrays().items()}
    store.save(key, arrays)
    return table


def _deserialize_table(
    arrays: dict[str, np.ndarray] | None, source_digest: str, directory: str, log: ValidationLog
) -> GraphTable | None:
    """Returns the table in `arrays`, or None if they were not built from a file with `source_digest`."""
    if arrays is None or _HEADER_KEY not in arrays:
        return None
    header = json.loads(arrays.pop(_HEADER_KEY).tobytes())
    if header["source"] != source_digest:
        return None
    for message in header["errors"]:
        log.add_error(InputError(message))
    log.dropped.update(header["dropped"])
    fields_by_chunk: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for key, array in arrays.items():  # In the order in which they were written.
        chunk_index, _, field = key.partition("/")
        fields_by_chunk[chunk_index][field] = array
    chunks = (GraphChunk(**fields, directory=directory) for fields in fields_by_chunk.values())
    return GraphTable(chunks, header["names"])
