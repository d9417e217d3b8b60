"""Converts a graph's objects and relations to NumPy arrays of fixed shape."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from ovsgg_jax.datasets.graph_table import build_graph_table
from ovsgg_jax.graphs import Names, SceneGraph, normalize_name
from ovsgg_jax.models.inputs import PADDING, Targets


def build_targets(graph: SceneGraph, objects: Names, box_capacity: int) -> Targets:
    """Returns the padded boxes and class indices of a graph's objects.

    Args:
        graph: The annotations. Boxes are converted from pixels to normalized (cx, cy, w, h).
        objects: The object classes. An object of any other class gets the index PADDING.
        box_capacity: The number of rows, which must be at least the number of objects.
    """
    box_count, name_index = len(graph.objects), build_name_index(objects)
    corners = np.array([node.box for node in graph.objects]).reshape(box_count, 2, 2) / (
        graph.width,
        graph.height,
    )
    boxes_cxcywh = np.zeros((box_capacity, 4), np.float32)
    boxes_cxcywh[:box_count, :2] = (corners[:, 0] + corners[:, 1]) / 2
    boxes_cxcywh[:box_count, 2:] = corners[:, 1] - corners[:, 0]
    class_indices = np.full(box_capacity, PADDING, np.int32)
    class_indices[:box_count] = [name_index.get(normalize_name(node.name), PADDING) for node in graph.objects]
    return Targets(boxes_cxcywh, class_indices, np.int32(box_count))  # type: ignore[arg-type]


def build_edge_matrix(
    graph: SceneGraph, predicates: Names, box_capacity: int
) -> Int[np.ndarray, "boxes boxes"]:
    """Returns the predicate index of each [subject, object] pair, or PADDING if it has no relation.

    Args:
        graph: The annotations. Of several relations on one pair, the last is used.
        predicates: The predicate classes, which must include all those of `graph`.
        box_capacity: The number of rows and columns.
    """
    edges, name_index = np.full((box_capacity, box_capacity), PADDING, np.int32), build_name_index(predicates)
    for relation in graph.relations:
        edges[relation.subject, relation.object] = name_index[normalize_name(relation.predicate)]
    return edges


def shuffle_relations(graph: SceneGraph, rng: np.random.Generator) -> SceneGraph:
    """Permutes the relations of `graph` with `rng`, so `build_edge_matrix` picks a random one per pair."""
    permutation = rng.permutation(len(graph.relations))
    return dataclasses.replace(graph, relations=tuple(graph.relations[index] for index in permutation))


def count_max_edges(graphs: Sequence[SceneGraph]) -> int:
    """Returns the largest number of related ordered pairs in any of `graphs`."""
    return int(build_graph_table(graphs).count_related_pairs().max())


def stack_trees(trees: Sequence[Any]) -> Any:
    """Stacks the corresponding leaves of the pytrees `trees` along a new first axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def build_name_index(names: Names) -> dict[str, int]:
    """Returns the index of each of `names` by its normalized form. The result is cached: do not modify it."""
    return _build_cached_name_index(_IdentityKey(names))


@dataclasses.dataclass(frozen=True)
class _IdentityKey:
    """A cache key that compares by identity. Hashing the tuple would read every name on each lookup."""

    names: Names  # This reference prevents the tuple's id from being reused while it is in the cache.

    def __hash__(self) -> int:
        return id(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and self.names is other.names


@functools.lru_cache(maxsize=16)
def _build_cached_name_index(key: _IdentityKey) -> dict[str, int]:
    return {normalize_name(name): index for index, name in enumerate(key.names)}
