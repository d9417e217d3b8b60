"""Finds data leaks: validation and test images among the training images. See docs/guides/data.md.

Two images match by path, by id or by content. Content is compared by fingerprint: a hash of the file, and
perceptual features that also match resized copies.
"""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from etils import epath
from tqdm import tqdm

from ovsgg_jax.datasets.fingerprints import (
    FINGERPRINT_VERSION,
    Fingerprint,
    FingerprintReader,
    FingerprintSet,
)
from ovsgg_jax.datasets.graph_table import build_graph_table
from ovsgg_jax.graphs import SceneGraph, normalize_name
from ovsgg_jax.graphs.image_identity import PathCanonicalizer, get_id_key
from ovsgg_jax.storage.cache import get_cache_directory
from ovsgg_jax.storage.files import open_file_atomically
from ovsgg_jax.storage.hashing import get_size_and_mtime, hash_repr
from ovsgg_jax.storage.remote import is_remote_path

SAME_PATH, SAME_ID, SAME_CONTENT = "path", "id", "content"
_CACHE_SUBDIRECTORY = "copies"  # the stored name for cached results of duplicate image detection
_CHUNK_SIZE = 1024
_MIN_ROW_NUMBER_DENSITY = 0.8  # id count / largest id. Row numbers have gaps where records were removed.


def describe_leak(reason: str) -> str:
    """Returns the summary label for training images that leak for `reason`, such as `SAME_PATH`."""
    return f"training images with the {reason} of a validation or test image"


def are_row_numbers(ids: Iterable[int | str | None]) -> bool:
    """Returns whether `ids` are only sequential record numbers, starting at 0 or 1.

    Two files that use row numbers as ids have equal ids for different images.
    """
    keys = [get_id_key(image_id) or "" for image_id in ids]
    if not keys or not all(key.isdecimal() and len(key) < 19 for key in keys):
        return False
    numbers = list(map(int, keys))
    is_increasing = all(previous < current for previous, current in itertools.pairwise(numbers))
    return is_increasing and numbers[0] <= 1 and len(numbers) >= _MIN_ROW_NUMBER_DENSITY * numbers[-1]


class IdentifierSet:
    """The paths, ids and annotation hashes of a set of graphs. It opens no image."""

    def __init__(self) -> None:
        self._path_canonicalizer = PathCanonicalizer()
        self._keys: set[Hashable] = set()

    def add_graphs(self, graphs: Sequence[SceneGraph]) -> None:
        """Adds `graphs`, which must be all the graphs of one file, in order."""
        id_kind = "row number" if are_row_numbers(graph.id for graph in graphs) else "id"
        for graph in graphs:
            image_id, annotation_key = get_id_key(graph.id), _get_annotation_key(graph)
            if graph.image is not None:
                self._keys.add(("path", self._path_canonicalizer.get_key(graph.image), graph.frame))
            if image_id is not None:
                self._keys.update(
                    [(id_kind, image_id, graph.frame), ("id and annotations", image_id, annotation_key)]
                )
            self._keys.add(
                (
                    "no path or id" if graph.image is None and image_id is None else "has path or id",
                    annotation_key,
                )
            )

    def match_graph(self, graph: SceneGraph, ids_are_row_numbers: bool) -> str | None:
        """Returns `SAME_PATH`, `SAME_ID` or `SAME_CONTENT` if the set contains the graph, or else None.

        Args:
            graph: The graph to look up.
            ids_are_row_numbers: Whether the ids in its file are row numbers.
        """
        keys, image_id, annotation_key = self._keys, get_id_key(graph.id), _get_annotation_key(graph)
        if (
            graph.image is not None
            and ("path", self._path_canonicalizer.get_key(graph.image), graph.frame) in keys
        ):
            return SAME_PATH
        if ("id", image_id, graph.frame) in keys or (
            graph.objects and ("id and annotations", image_id, annotation_key) in keys
        ):
            return SAME_ID
        if not ids_are_row_numbers and ("row number", image_id, graph.frame) in keys:
            return SAME_ID
        # A graph with neither a path nor an id can only be identified by its boxes.
        has_no_identifier = graph.image is None and image_id is None
        if graph.objects and (
            ("no path or id", annotation_key) in keys
            or (has_no_identifier and ("has path or id", annotation_key) in keys)
        ):
            return SAME_CONTENT
        return None


def find_leaks(
    training_files: Sequence[Sequence[SceneGraph]], held_out_files: Sequence[Sequence[SceneGraph]]
) -> list[str | None]:
    """Finds the training images that are also held out.

    Args:
        training_files: The graphs of each training file.
        held_out_files: The graphs of each validation or test file.

    Returns:
        For each training graph in order, `SAME_PATH`, `SAME_ID`, `SAME_CONTENT` or None.
    """
    # Decoding every image is slow, so the result is cached.
    key = hash_repr(
        (FINGERPRINT_VERSION, [*map(_hash_inputs, training_files)], [*map(_hash_inputs, held_out_files)])
    )
    cache_file = get_cache_directory() / _CACHE_SUBDIRECTORY / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(cache_file.read_bytes())

    identifiers = IdentifierSet()
    for graphs in held_out_files:
        identifiers.add_graphs(graphs)
    reasons: list[str | None] = []
    for graphs in training_files:
        ids_are_row_numbers = are_row_numbers(graph.id for graph in graphs)
        reasons += [identifiers.match_graph(graph, ids_are_row_numbers) for graph in graphs]
    duplicate_indices, is_complete = _find_duplicates(training_files, held_out_files)
    for index in duplicate_indices:
        reasons[index] = reasons[index] or SAME_CONTENT
    if is_complete:  # An image that was unreadable may be readable next time.
        with contextlib.suppress(OSError), open_file_atomically(cache_file) as file:
            file.write(json.dumps(reasons).encode())
    return reasons


def _get_annotation_key(graph: SceneGraph) -> str:
    boxes = sorted((normalize_name(node.name), *map(float, node.box)) for node in graph.objects)
    return hash_repr((graph.width, graph.height, graph.frame, boxes))


def _find_duplicates(
    training_files: Sequence[Sequence[SceneGraph]], held_out_files: Sequence[Sequence[SceneGraph]]
) -> tuple[list[int], bool]:
    """Returns the indices of training graphs with a held-out image, and whether no fingerprint is missing."""
    file_groups = training_files, held_out_files
    if not all(any(graph.image for graph in itertools.chain(*files)) for files in file_groups):
        return [], False
    fingerprints, indices, is_complete = FingerprintSet(), [], True
    for fingerprint in _read_fingerprints(held_out_files):
        is_complete &= fingerprint is not None
        if fingerprint is not None:
            fingerprints.add(fingerprint)
    for index, fingerprint in enumerate(_read_fingerprints(training_files)):
        is_complete &= fingerprint is not None
        if fingerprint is not None and fingerprint in fingerprints:
            indices.append(index)
    return indices, is_complete


def _hash_inputs(graphs: Sequence[SceneGraph]) -> str:
    """Returns a cache key for `graphs`: a hash of their annotations, and of each image's size and mtime."""
    table = build_graph_table(graphs)
    hasher = hashlib.sha256(ascii(table.names).encode())
    for chunk in table.chunks:
        for array in chunk.get_arrays().values():
            hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    with ThreadPoolExecutor() as pool:  # Each file in a cloud bucket needs a network request.
        for paths in itertools.batched(filter(None, table.iterate_image_files()), _CHUNK_SIZE):
            map_function = pool.map if any(map(is_remote_path, paths)) else map
            hasher.update(ascii((paths, [*map_function(_get_size_and_mtime, paths)])).encode())
    return hasher.hexdigest()


def _get_size_and_mtime(path: str) -> tuple[int, int] | None:
    if not is_remote_path(path):
        return get_size_and_mtime(path)
    with contextlib.suppress(OSError):
        file_stat = epath.Path(path).stat()
        return file_stat.length, file_stat.mtime
    return None


def _read_fingerprints(files: Sequence[Sequence[SceneGraph]]) -> Iterator[Fingerprint | None]:
    reader, graph_count = FingerprintReader(), sum(map(len, files))
    with ThreadPoolExecutor() as pool:
        chunks = itertools.batched(itertools.chain(*files), _CHUNK_SIZE)
        fingerprints = (
            fingerprint for chunk in chunks for fingerprint in pool.map(reader.read_fingerprint, chunk)
        )
        yield from tqdm(
            fingerprints, "comparing images", graph_count, leave=False, unit="image", disable=None
        )
