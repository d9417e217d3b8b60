"""Intersection over union (IoU) of graph nodes, and merging of duplicate boxes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from ovsgg_jax.graphs import Box, Node, SceneGraph, normalize_name

DUPLICATE_IOU_THRESHOLD = 0.9


def compute_iou_matrix(
    nodes_a: Sequence[Node], nodes_b: Sequence[Node], *, inclusive: bool
) -> Float[np.ndarray, "nodes_a nodes_b"]:
    """Returns the pairwise IoU of two lists of nodes.

    Args:
        nodes_a: The nodes of the rows.
        nodes_b: The nodes of the columns.
        inclusive: Whether a box includes its last pixel, as in the benchmarks. Its width is then x2 - x1 + 1.
    """
    ax1, ay1, ax2, ay2 = _stack_coordinates(nodes_a, inclusive)[:, :, None]
    bx1, by1, bx2, by2 = _stack_coordinates(nodes_b, inclusive)[:, None, :]
    width = np.maximum(np.minimum(ax2, bx2) - np.maximum(ax1, bx1), 0)
    height = np.maximum(np.minimum(ay2, by2) - np.maximum(ay1, by1), 0)
    intersection = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=union > 0)


def compute_same_class_iou_matrix(
    nodes_a: Sequence[Node], nodes_b: Sequence[Node], *, inclusive: bool
) -> Float[np.ndarray, "nodes_a nodes_b"]:
    """Returns `compute_iou_matrix` of the same arguments, with 0 for nodes of different classes."""
    is_same_class = _compare_names([node.name for node in nodes_a], [node.name for node in nodes_b])
    return compute_iou_matrix(nodes_a, nodes_b, inclusive=inclusive) * is_same_class


def compute_iou(box_a: Box, box_b: Box, *, inclusive: bool) -> float:
    """Returns the IoU of `box_a` and `box_b`, as `compute_iou_matrix` does but without arrays."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = map(float, box_a), map(float, box_b)
    ax2, ay2, bx2, by2 = ax2 + inclusive, ay2 + inclusive, bx2 + inclusive, by2 + inclusive
    intersection = max(min(ax2, bx2) - max(ax1, bx1), 0) * max(min(ay2, by2) - max(ay1, by1), 0)
    if not intersection:
        return 0.0
    return intersection / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection)


def merge_duplicate_boxes(graph: SceneGraph) -> SceneGraph:
    """Merges the boxes in `graph` that have the same class and IoU above 0.9, as OvSGTR's loader does.

    The target of a box is the first box that it duplicates, which may be itself. Relations are redirected to
    the targets, and all other boxes are dropped. Any resulting repeated relations and self-loops remain.
    """
    iou = compute_same_class_iou_matrix(graph.objects, graph.objects, inclusive=False)
    is_duplicate = iou > DUPLICATE_IOU_THRESHOLD
    np.fill_diagonal(is_duplicate, True)  # A box with zero area has IoU 0 with itself.
    target_indices = [row.index(True) for row in is_duplicate.tolist()]
    relations = tuple(
        replace(edge, subject=target_indices[edge.subject], object=target_indices[edge.object])
        for edge in graph.relations
    )
    # `keep` selects objects by index.
    return replace(graph, relations=relations).keep(sorted(set(target_indices)))


def _compare_names(names_a: Sequence[str], names_b: Sequence[str]) -> Bool[np.ndarray, "names_a names_b"]:
    labels = {normalize_name(name): label for label, name in enumerate(names_a)}
    rows, columns = ([labels.get(normalize_name(name), -1) for name in names] for names in (names_a, names_b))
    return np.equal.outer(rows, columns)


def _stack_coordinates(nodes: Sequence[Node], inclusive: bool) -> Float[np.ndarray, "4 nodes"]:
    coordinates = np.array([node.box for node in nodes], dtype=np.float64).reshape(-1, 4).T
    coordinates[2:] += inclusive
    return coordinates
