"""Filters ground truth for training: removes novel classes and unusable boxes and relations.

A `GraphTable` stores graphs as NumPy columns, in blocks of type `GraphChunk`. A filter removes an object or a
relation by clearing its entry in the chunk's mask.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ovsgg_jax.datasets.graph_chunk import GraphChunk
from ovsgg_jax.datasets.graph_table import GraphTable, build_graph_table
from ovsgg_jax.graphs import BASE_CLASSES_BY_NOVEL_OBJECT, Box, ClassSplit, Node, SceneGraph, normalize_name
from ovsgg_jax.graphs.box_iou import merge_duplicate_boxes

_NOVEL_REASON = "held out as novel"


def filter_training_graphs(
    graphs: Iterable[SceneGraph], split: ClassSplit, use_published_filters: bool, seed: int
) -> tuple[GraphTable, Counter[str]]:
    """Removes novel classes, boxes without area and then images without relations.

    Args:
        graphs: The ground truth of the training images.
        split: The novel classes.
        use_published_filters: Whether to follow OvSGTR's published protocol, which relabels most novel
            boxes as base classes, drops relations whose boxes do not overlap, and merges duplicate boxes.
            Otherwise self-loops are dropped.
        seed: Seeds the relabeling.

    Returns:
        The filtered graphs, and the counts of dropped boxes, relations and images by reason.
    """
    dropped: Counter[str] = Counter()

    def count_dropped(before: GraphTable, after: GraphTable, reason: str) -> GraphTable:
        for old, new in zip(before.chunks, after.chunks, strict=True):
            dropped[f"boxes {reason}"] += int(np.count_nonzero(old.object_mask != new.object_mask))
            dropped[f"relations {reason}"] += int(np.count_nonzero(old.relation_mask != new.relation_mask))
        return after

    if use_published_filters:
        table = build_graph_table(_apply_published_filters(graphs, split, seed, dropped))
    else:
        table = build_graph_table(graphs)
        base_table = table.filter_classes(split.novel_objects, split.novel_predicates, keep=False)
        table = count_dropped(table, base_table, _NOVEL_REASON)
        table = count_dropped(table, table.map_chunks(_remove_self_loops), "from a box to itself")
    table = count_dropped(table, table.map_chunks(_clip_to_image), "with no area in the image")
    has_relations = table.count_items("predicates") > 0
    dropped["images with no relation"] = int(np.sum(~has_relations))
    return table.select_graphs(has_relations), +dropped


def crop_graph(graph: SceneGraph, window: tuple[int, int, int, int]) -> SceneGraph:
    """Crops `graph` to `window`, (x1, y1, x2, y2) in pixels.

    Boxes are clipped, and those without area are dropped with their relations.
    """
    left, top, right, bottom = window

    def clip_box(box: Box) -> Box:
        x1, y1, x2, y2 = box
        return max(x1, left) - left, max(y1, top) - top, min(x2, right) - left, min(y2, bottom) - top

    nodes = tuple(Node(node.name, clip_box(node.box)) for node in graph.objects)
    graph = dataclasses.replace(graph, width=right - left, height=bottom - top, objects=nodes)
    # `keep` selects objects by index.
    return graph.keep(
        index for index, node in enumerate(nodes) if node.box[0] < node.box[2] and node.box[1] < node.box[3]
    )


def _apply_published_filters(
    graphs: Iterable[SceneGraph], split: ClassSplit, seed: int, dropped: Counter[str]
) -> Iterator[SceneGraph]:
    """Yields `graphs` as OvSGTR's loader filters them, and adds what it drops to `dropped`."""
    rng, novel_objects = np.random.default_rng(seed), set(map(normalize_name, split.novel_objects))
    # `without` removes classes.
    filters: dict[str, Callable[[SceneGraph], SceneGraph]] = {
        _NOVEL_REASON: lambda graph: graph.without(split.novel_objects, split.novel_predicates),
        "whose boxes do not overlap": _remove_nonoverlapping_relations,
        "merged as duplicates": merge_duplicate_boxes,
    }
    for graph in graphs:
        graph = _relabel_novel_objects(graph, novel_objects, rng)
        for reason, apply_filter in filters.items():
            before, graph = graph, apply_filter(graph)
            dropped[f"boxes {reason}"] += len(before.objects) - len(graph.objects)
            dropped[f"relations {reason}"] += len(before.relations) - len(graph.relations)
        yield graph


def _relabel_novel_objects(
    graph: SceneGraph, novel_objects: set[str], rng: np.random.Generator
) -> SceneGraph:
    """Gives most novel boxes a random base class, as OvSGTR does. This leaks the boxes into training."""

    def relabel_node(node: Node) -> Node:
        name = normalize_name(node.name)
        base_names = BASE_CLASSES_BY_NOVEL_OBJECT.get(name, ()) if name in novel_objects else ()
        return Node(base_names[rng.integers(len(base_names))], node.box) if base_names else node

    return dataclasses.replace(graph, objects=tuple(map(relabel_node, graph.objects)))


def _remove_self_loops(chunk: GraphChunk) -> GraphChunk:
    return chunk.apply_masks(relation_mask=chunk.pairs[:, 0] != chunk.pairs[:, 1])


def _clip_to_image(chunk: GraphChunk) -> GraphChunk:
    """Clips the boxes, and removes those without area."""
    chunk = dataclasses.replace(chunk, clips_boxes=True)
    x1, y1, x2, y2 = chunk.get_boxes().T
    return chunk.apply_masks(object_mask=(x1 < x2) & (y1 < y2))


def _remove_nonoverlapping_relations(graph: SceneGraph) -> SceneGraph:
    # OvSGTR treats coordinates as inclusive, in an image scaled to a long side of 1024.
    pixel_size = max(graph.width, graph.height) / 1024

    def has_overlap(box_a: Box, box_b: Box) -> bool:
        return all(
            min(box_a[axis + 2], box_b[axis + 2]) - max(box_a[axis], box_b[axis]) + pixel_size > 0
            for axis in (0, 1)
        )

    boxes = [node.box for node in graph.objects]
    relations = tuple(
        edge for edge in graph.relations if has_overlap(boxes[edge.subject], boxes[edge.object])
    )
    return dataclasses.replace(graph, relations=relations)
