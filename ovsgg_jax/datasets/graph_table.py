"""`GraphTable`, which holds the training annotations of millions of images in NumPy columns.

A spelling is a class name as written. "Dog" and "dog" are two spellings with the same normalized form.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import overload

import numpy as np
from jaxtyping import Bool, Int

from ovsgg_jax.datasets.graph_chunk import GraphChunk, NameKind, build_chunk
from ovsgg_jax.graphs import Names, SceneGraph, normalize_name

# Every operation processes one chunk at a time, so this bounds the size of temporary arrays.
GRAPHS_PER_CHUNK = 4096


class GraphTable(Sequence[SceneGraph]):
    """An immutable sequence that builds each graph when it is accessed. Grain can use it as a data source.

    It stores what training reads: the image's path, size, `id` and `frame`, and the classes, boxes and
    relations. Its graphs have no scores, masks, object ids, captions or timestamps.

    Attributes:
        chunks: The columns.
        names: The distinct spellings of object classes and predicates, including those of removed items.
    """

    def __init__(self, chunks: Iterable[GraphChunk] = (), names: Iterable[str] = ()) -> None:
        self.chunks = tuple(chunks)
        self.names: Names = tuple(names)
        self._chunk_starts = [0, *itertools.accumulate(len(chunk.rows) for chunk in self.chunks)]
        self._name_counts: dict[NameKind, dict[str, int]] = {}

    def __len__(self) -> int:
        return self._chunk_starts[-1]

    @overload
    def __getitem__(self, index: int) -> SceneGraph: ...
    @overload
    def __getitem__(self, index: slice) -> list[SceneGraph]: ...
    def __getitem__(self, index: int | slice) -> SceneGraph | list[SceneGraph]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[index]  # Resolves a negative index, and raises IndexError.
        chunk_index = bisect.bisect_right(self._chunk_starts, index) - 1
        chunk = self.chunks[chunk_index]
        return chunk.build_graph(chunk.rows[index - self._chunk_starts[chunk_index]], self.names)

    def __iter__(self) -> Iterator[SceneGraph]:
        return (chunk.build_graph(row, self.names) for chunk in self.chunks for row in chunk.rows.tolist())

    def map_chunks(self, transform: Callable[[GraphChunk], GraphChunk]) -> "GraphTable":
        """Returns a table with the same names, whose chunks are the results of `transform`."""
        return GraphTable(map(transform, self.chunks), self.names)

    def select_graphs(self, mask: Bool[np.ndarray, " graphs"]) -> "GraphTable":
        """Returns the graphs for which `mask` is True."""
        chunks = []
        for chunk, (start, end) in zip(self.chunks, itertools.pairwise(self._chunk_starts), strict=True):
            graph_mask = chunk.graph_mask.copy()
            graph_mask[chunk.rows] = mask[start:end]
            chunks.append(chunk.apply_masks(graph_mask=graph_mask))
        return GraphTable(chunks, self.names)

    def filter_classes(self, objects: Names, predicates: Names, *, keep: bool) -> "GraphTable":
        """Keeps only, or if `keep` is False removes, the classes `objects` and `predicates`.

        Names are compared in normalized form. The relations of a removed object are removed with it.
        """

        def build_name_mask(names: Names) -> Bool[np.ndarray, " names"]:
            if not (keys := set(map(normalize_name, names))):
                return np.full(len(self.names), not keep)
            return np.array([(normalize_name(name) in keys) == keep for name in self.names], bool)

        object_mask, predicate_mask = build_name_mask(objects), build_name_mask(predicates)
        return self.map_chunks(
            lambda chunk: chunk.apply_masks(
                object_mask=object_mask[chunk.object_names], relation_mask=predicate_mask[chunk.predicates]
            )
        )

    def iterate_image_files(self) -> Iterator[str | None]:
        """Yields each image file or ArrayRecord shard at least once, and None if a graph has no image."""
        for chunk in self.chunks:
            yield from map(chunk.get_image_file, np.unique(chunk.file_indices[chunk.rows]).tolist())

    def count_items(self, kind: NameKind) -> Int[np.ndarray, " graphs"]:
        """Returns each graph's number of objects or of relations, depending on `kind`."""
        return self._sum_by_graph(lambda chunk: (chunk.get_names(kind)[0], None))

    def count_names(self, kind: NameKind) -> Mapping[str, int]:
        """Returns how often each spelling of `kind` occurs, in the order of first occurrence."""
        if kind in self._name_counts:
            return self._name_counts[kind]
        counts = np.zeros(len(self.names), np.int64)
        ordered_indices: list[int] = []
        for chunk in self.chunks:
            _, indices = chunk.get_names(kind)
            ordered_indices += dict.fromkeys(indices[counts[indices] == 0].tolist())
            np.add.at(counts, indices, 1)
        names = map(self.names.__getitem__, ordered_indices)
        self._name_counts[kind] = dict(zip(names, counts[ordered_indices].tolist(), strict=True))
        return self._name_counts[kind]

    def count_distinct_classes(self, kind: NameKind) -> Int[np.ndarray, " graphs"]:
        """Returns each graph's number of distinct normalized names of `kind`."""

        def find_distinct_classes(chunk: GraphChunk) -> tuple[np.ndarray, None]:
            rows, indices = chunk.get_names(kind)
            return _deduplicate_pairs(rows, self._class_indices[indices])[0], None

        return self._sum_by_graph(find_distinct_classes)

    def sum_name_weights(
        self, kind: NameKind, weights: Int[np.ndarray, " names"]
    ) -> Int[np.ndarray, " graphs"]:
        """Returns for each graph the sum of `weights` over its distinct spellings of `kind`."""

        def get_distinct_weights(chunk: GraphChunk) -> tuple[np.ndarray, np.ndarray]:
            rows, indices = _deduplicate_pairs(*chunk.get_names(kind))
            return rows, weights[indices]

        return self._sum_by_graph(get_distinct_weights)

    def count_related_pairs(self) -> Int[np.ndarray, " graphs"]:
        """Returns each graph's number of ordered pairs of objects that have a relation."""

        def find_distinct_pairs(chunk: GraphChunk) -> tuple[np.ndarray, None]:
            subjects, _ = _deduplicate_pairs(*chunk.pairs[chunk.relation_mask].T)
            return chunk.object_rows[subjects], None

        return self._sum_by_graph(find_distinct_pairs)

    @functools.cached_property
    def _class_indices(self) -> Int[np.ndarray, " names"]:
        """For each of `names`, the index of the first spelling with the same normalized form."""
        first_indices: dict[str, int] = {}
        keys = enumerate(map(normalize_name, self.names))
        return np.array([first_indices.setdefault(key, index) for index, key in keys], np.int32)

    def _sum_by_graph(
        self, get_terms: Callable[[GraphChunk], tuple[np.ndarray, np.ndarray | None]]
    ) -> Int[np.ndarray, " graphs"]:
        """Computes a segment sum over graphs.

        `get_terms` returns the graph row and the value of each term in a chunk. Values of None mean all ones.
        """
        sums = np.zeros(len(self), np.int64)
        for chunk, (start, end) in zip(self.chunks, itertools.pairwise(self._chunk_starts), strict=True):
            rows, values = get_terms(chunk)
            sums[start:end] = np.bincount(rows, values, minlength=len(chunk.sizes))[chunk.rows]
        return sums


def build_graph_table(graphs: Iterable[SceneGraph], directory: str = "") -> GraphTable:
    """Converts graphs to a table, with only one chunk of them in memory at a time.

    Args:
        graphs: The graphs. A table is returned unchanged.
        directory: Image paths within this directory or URL are stored relative to it.
    """
    if isinstance(graphs, GraphTable):
        return graphs
    name_indices: dict[str, int] = {}
    batches = itertools.batched(graphs, GRAPHS_PER_CHUNK)
    return GraphTable([build_chunk(batch, name_indices, directory) for batch in batches], name_indices)


def concatenate_tables(tables: Sequence[GraphTable]) -> GraphTable:
    """Returns the graphs of all `tables`, in order. It copies only the name columns of the later tables."""
    if len(tables) <= 1:
        return tables[0] if tables else GraphTable()
    chunks = list(tables[0].chunks)
    name_indices = {name: index for index, name in enumerate(tables[0].names)}
    for table in tables[1:]:
        indices = np.array(
            [name_indices.setdefault(name, len(name_indices)) for name in table.names], np.int32
        )
        chunks += (
            dataclasses.replace(
                chunk, object_names=indices[chunk.object_names], predicates=indices[chunk.predicates]
            )
            for chunk in table.chunks
        )
    return GraphTable(chunks, name_indices)


def _deduplicate_pairs(
    first: Int[np.ndarray, " pairs"], second: Int[np.ndarray, " pairs"]
) -> tuple[Int[np.ndarray, " distinct_pairs"], Int[np.ndarray, " distinct_pairs"]]:
    """Returns the distinct pairs of elements of `first` and `second`, which must be below 2**31."""
    keys = np.sort(first.astype(np.int64) << 32 | second)  # Several times faster than np.unique.
    keys = keys[np.diff(keys, prepend=-1) != 0]
    return keys >> 32, keys & 0xFFFFFFFF
