"""Evaluation of 100 predicted boxes and 100 triplets per image against 12 boxes and 8 relations."""

from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from ovsgg_jax.evaluation import Evaluator
from ovsgg_jax.evaluation import triplets_in as collect_triplets
from ovsgg_jax.graphs import (
    SPLITS,
    VG150_OBJECTS,
    VG150_PREDICATES,
    Box,
    Node,
    Relation,
    SceneGraph,
    write_graphs,
)

_CLASS_INDICES = {
    name: index for names in (VG150_OBJECTS, VG150_PREDICATES) for index, name in enumerate(names)
}
_DISTINCT_IMAGE_COUNT = 200  # Larger runs repeat these images under new file names.


class _GraphPair(NamedTuple):
    ground_truth: SceneGraph
    prediction: SceneGraph


def write_graph_files(directory: Path, image_count: int) -> None:
    """Writes the graph files `truth` and `predictions`, with `image_count` graphs each, in `directory`."""
    ground_truths, predictions = zip(*_generate_graph_pairs(image_count), strict=True)
    for file_name, graphs in (("truth", ground_truths), ("predictions", predictions)):
        write_graphs(
            directory / file_name,
            (replace(graph, image=f"{directory}/{index}.jpg") for index, graph in enumerate(graphs)),
        )


def build_evaluator_workload(image_count: int) -> Callable[[], object]:
    """Returns a workload that computes all relation metrics on `image_count` images."""
    pairs = _generate_graph_pairs(image_count)
    training_triplets = collect_triplets(pair.ground_truth for pair in pairs[: _DISTINCT_IMAGE_COUNT // 2])

    def run_workload() -> object:
        evaluator = Evaluator(VG150_PREDICATES, SPLITS["ovdr"], training_triplets)
        for ground_truth, prediction in pairs:
            evaluator.add(ground_truth, prediction)
        return evaluator.result()

    return run_workload


def build_sgbench_workload(image_count: int, includes_conversion: bool) -> Callable[[], None]:
    """Returns a workload in which the sgbench library computes R@K and mR@K on `image_count` images.

    The conversion from scene graphs to sgbench's arrays is timed only if `includes_conversion`.
    """
    from sgbench.match import match_boxes, remap_triplets
    from sgbench.metrics import recall

    pairs = _generate_graph_pairs(image_count)

    def convert_pairs() -> list[tuple[np.ndarray, ...]]:
        return [(*_convert_graph(pair.ground_truth), *_convert_graph(pair.prediction)) for pair in pairs]

    precomputed_rows = convert_pairs()

    def run_workload() -> None:
        rows = convert_pairs() if includes_conversion else precomputed_rows
        for true_boxes, true_labels, true_triplets, boxes, labels, triplets in rows:
            matched_triplets = remap_triplets(match_boxes(true_boxes, boxes, true_labels, labels), triplets)
            for k in (20, 50, 100):
                for is_mean_recall in (False, True):
                    recall(k, is_mean_recall, true_triplets, matched_triplets, len(VG150_PREDICATES))

    return run_workload


def _convert_graph(graph: SceneGraph) -> tuple[np.ndarray, ...]:
    boxes = np.array([node.box for node in graph.objects])
    labels = np.array([_CLASS_INDICES[node.name] for node in graph.objects])
    triplets = [(edge.subject, edge.object, _CLASS_INDICES[edge.predicate]) for edge in graph.relations]
    return boxes, labels, np.array(triplets)


def _generate_graph_pairs(image_count: int) -> list[_GraphPair]:
    rng = np.random.default_rng(0)
    return list(islice(cycle([_generate_graph_pair(rng) for _ in range(_DISTINCT_IMAGE_COUNT)]), image_count))


def _generate_graph_pair(rng: np.random.Generator) -> _GraphPair:
    """The predicted boxes are jittered ground-truth boxes, and the correct triplets have random ranks."""
    top_left = rng.uniform(20, 400, (12, 2))
    boxes = np.hstack([top_left, top_left + rng.uniform(60, 200, (12, 2))])
    names = rng.choice(VG150_OBJECTS, 12).tolist()
    predicates = rng.choice(VG150_PREDICATES, 100).tolist()
    true_objects = tuple(
        Node(name, cast(Box, tuple(box))) for name, box in zip(names, boxes.tolist(), strict=True)
    )
    true_relations = tuple(Relation(index, predicates[index], index + 1) for index in range(8))

    jittered_boxes = (np.resize(boxes, (100, 4)) + rng.uniform(-10, 10, (100, 4))).round(1).tolist()
    objects = tuple(
        Node(names[index % 12], cast(Box, tuple(box)), round(rng.random(), 4))
        for index, box in enumerate(jittered_boxes)
    )
    relations = tuple(
        Relation(index, predicates[index], (index + 1) % 100, round(1 - rank / 100, 4))
        for rank, index in enumerate(rng.permutation(100).tolist())
    )
    return _GraphPair(
        SceneGraph(None, 640, 640, true_objects, true_relations),
        SceneGraph(None, 640, 640, objects, relations),
    )
