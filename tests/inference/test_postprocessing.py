"""Selection of pairs and triplets, against simple reference implementations."""

import jax
import networkx
import numpy as np
import pytest

from ovsgg_jax.detectors.detections import Detections, ScoreThresholds
from ovsgg_jax.inference.postprocessing import OutputOptions, select_top_triplets
from ovsgg_jax.inference.ranking import (
    RankedPairs,
    prune_low_score_detections,
    prune_to_spanning_forest,
    select_top_pairs,
)

DETECTION_COUNT = 7


@jax.jit
def rank_all_pairs(detections, scores, prune_to_forest):
    pairs = select_top_pairs(detections, scores, DETECTION_COUNT**2)
    return prune_to_spanning_forest(pairs, detections, prune_to_forest)


def build_random_pairs(seed, prune_to_forest):
    rng, indices = np.random.default_rng(seed), np.arange(DETECTION_COUNT)
    scores, valid_mask = rng.random(DETECTION_COUNT), rng.random(DETECTION_COUNT) < 0.8
    detections = Detections(indices, indices, scores, np.zeros((DETECTION_COUNT, 4)), valid_mask)
    predicate_scores = rng.random((DETECTION_COUNT, DETECTION_COUNT, 4))
    return jax.device_get(rank_all_pairs(detections, predicate_scores, prune_to_forest))


def list_weighted_edges(pairs):
    columns = pairs.subject_indices, pairs.object_indices, pairs.scores.max(axis=1)
    return list(zip(*(column[pairs.valid_mask] for column in columns), strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_prune_to_spanning_forest_gives_maximum_spanning_tree(seed):
    graph = networkx.MultiGraph()
    graph.add_weighted_edges_from(list_weighted_edges(build_random_pairs(seed, prune_to_forest=False)))
    expected = [weight for *_, weight in networkx.maximum_spanning_tree(graph).edges(data="weight")]
    actual = [weight for *_, weight in list_weighted_edges(build_random_pairs(seed, prune_to_forest=True))]
    assert actual == sorted(expected, reverse=True)


@pytest.mark.parametrize(("allow_same_query", "expected_count"), [(False, 4), (True, 6)])
def test_select_top_pairs_pairs_two_classes_of_one_box_only_if_allowed(allow_same_query, expected_count):
    detections = Detections(np.array([7, 7, 2]), np.arange(3), np.ones(3), np.zeros((3, 4)), np.ones(3, bool))
    pairs = select_top_pairs(
        jax.device_put(detections), np.ones((3, 3, 1)), 9, allow_same_query=allow_same_query
    )
    assert pairs.valid_mask.sum() == expected_count


@pytest.mark.parametrize("use_jit", [False, True])
def test_select_top_triplets_matches_python_sort(use_jit):
    def select_triplets(pairs):
        return select_top_triplets(pairs, 3, OutputOptions(9, predicates_per_pair=2), ScoreThresholds(0.2, 0))

    select_triplets = jax.jit(select_triplets) if use_jit else select_triplets
    for seed in range(20):
        pairs, candidates = build_random_pairs(seed, prune_to_forest=seed % 2 == 0), []
        for index in np.flatnonzero(pairs.valid_mask):
            subject, object_ = pairs.subject_indices[index], pairs.object_indices[index]
            rows = [(pairs.scores[index, predicate], subject, predicate, object_) for predicate in range(3)]
            candidates += sorted(rows)[-2:]
        expected = [row for row in sorted(candidates, reverse=True)[:9] if row[0] >= 0.2]

        subjects, predicates, objects, scores, valid_mask = jax.device_get(select_triplets(pairs))
        actual = list(zip(scores, subjects, predicates, objects, strict=True))
        assert actual[: valid_mask.sum()] == expected


def test_prune_low_score_detections_keeps_top_pair_and_two_high_score_pairs_per_subject():
    indices, scores = np.arange(7), np.array([0.9, 0.9, 0.2, 0.2, 0.2, 0.2, 0.2])
    detections = Detections(indices, indices, scores, np.zeros((7, 4)), np.ones(7, bool))
    # Each row is a subject, an object, the predicate's score, and whether the pair is kept.
    rows = [
        (1, 2, 0.3, True),  # the top pair
        (0, 3, 0.6, True),
        (0, 4, 0.5, True),
        (0, 5, 0.5, False),  # the subject's third pair with a high predicate score
        (1, 5, 0.5, True),
        (1, 6, 0.3, False),
        (0, 1, 0.01, True),  # two high-score detections
    ]
    subjects, objects, predicate_scores, expected = map(np.array, zip(*rows, strict=True))
    triplet_scores = predicate_scores * scores[subjects] * scores[objects]
    pairs = RankedPairs(subjects, objects, triplet_scores[:, None], np.ones(len(rows), bool))
    prune = jax.jit(prune_low_score_detections)
    np.testing.assert_array_equal(prune(pairs, detections, 0.3).valid_mask, expected)
    assert prune(pairs, detections, 0.0).valid_mask.all()
