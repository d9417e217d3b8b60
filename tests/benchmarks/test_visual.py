"""The metrics of benchmarks/visual.py, on worked examples."""

import pytest

from benchmarks.visual import compute_triplet_map, summarize_predictions
from ovsgg_jax.graphs import Node, Relation, SceneGraph

PERSON, HORSE = Node("person", (0, 0, 10, 10)), Node("horse", (20, 0, 30, 10))


def build_graph(objects, *relations):
    return SceneGraph(None, 40, 10, objects, relations)


def build_ranking(subject, predicate, object_, labels):
    """Returns a (ground truth, prediction) for each of `labels`, which are in order of decreasing score."""
    objects = subject, object_
    return [
        (
            build_graph(objects, *[Relation(0, predicate, 1)] * label),
            build_graph(objects, Relation(0, predicate, 1, score=1 / rank)),
        )
        for rank, label in enumerate(labels, start=1)
    ]


def test_compute_triplet_map_averages_frequent_triplets_of_people():
    examples = [
        *build_ranking(PERSON, "ride", HORSE, [1, 0, 1, 1, 0, 0, 1, 1, 0]),
        *build_ranking(PERSON, "ride", Node("bicycle", HORSE.box), [1, 1, 1, 1, 1, 1, 0]),
        *build_ranking(PERSON, "hold", HORSE, [0, 1, 1, 1, 1]),  # too few positives
        *build_ranking(HORSE, "ride", HORSE, [0, 1, 1, 1, 1, 1]),  # not a person
    ]
    horse_precision = (1 / 1 + 2 / 3 + 3 / 4 + 4 / 7 + 5 / 8) / 5
    assert compute_triplet_map(*zip(*examples[::-1], strict=True)) == pytest.approx((horse_precision + 1) / 2)


def test_summarize_predictions_matches_boxes_at_half_iou():
    ground_truth = build_graph((PERSON, HORSE), Relation(0, "ride", 1))
    predictions = [
        build_graph((Node("person", (0, 0, 5, 10)), HORSE), Relation(0, "near", 1), Relation(1, "near", 0)),
        build_graph((Node("person", (0, 0, 4, 10)), HORSE), Relation(0, "ride", 1)),
        build_graph((PERSON, HORSE), Relation(1, "under", 0)),
        build_graph((PERSON,)),
    ]
    assert summarize_predictions([ground_truth] * 4, predictions) == {
        "an annotated subject is detected": 3 / 4,
        "an annotated pair is related": 1 / 4,
        "no relation": 1 / 4,
        "relations per image": 1,
    }
