"""The logistic regression that removes likely false triplets from the default model's graphs."""

import json
import math

import numpy as np
import pytest

from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.graphs.default_vocabulary import VISUAL_OBJECTS, VISUAL_PREDICATES
from ovsgg_jax.inference.ranking import RankedPairs
from ovsgg_jax.methods.visual.triplet_filter import WEIGHTS_FILE, TripletFilter, build_triplet_filter
from tests.unoptimized_jit import unoptimized_jit

PAIR_COUNT = 300
find_likely_pairs = unoptimized_jit(TripletFilter.find_likely_pairs)


def build_random_pairs(seed):
    """Returns pairs in which pair i is detections 2i and 2i + 1, the detections, and the predicate scores."""
    rng, detection_count = np.random.default_rng(seed), 2 * PAIR_COUNT
    class_indices = rng.integers(len(VISUAL_OBJECTS), size=detection_count)
    class_indices[::4] = VISUAL_OBJECTS.index("person")
    scores, indices = rng.uniform(0.05, 0.95, detection_count), np.arange(detection_count)
    detections = Detections(indices, class_indices, scores, np.zeros((detection_count, 4)), indices >= 0)
    predicate_scores = rng.uniform(size=(PAIR_COUNT, len(VISUAL_PREDICATES))) * rng.uniform(
        size=(PAIR_COUNT, 1)
    )
    triplet_scores = predicate_scores * (scores[::2] * scores[1::2])[:, None]
    pairs = RankedPairs(indices[::2], indices[1::2], triplet_scores, np.ones(PAIR_COUNT, bool))
    return pairs, detections, predicate_scores


@pytest.mark.parametrize("seed", range(3))
def test_triplet_filter_matches_scalar_formula(seed):
    (pairs, detections, predicate_scores), weights = (
        build_random_pairs(seed),
        json.loads(WEIGHTS_FILE.read_text()),
    )
    expected = []
    for index, row in enumerate(predicate_scores):
        names = [VISUAL_OBJECTS[class_index] for class_index in detections.class_indices[2 * index :][:2]]
        logits = sorted(math.log(score / (1 - score)) for score in detections.scores[2 * index :][:2])
        predicate, log_score = VISUAL_PREDICATES[row.argmax()], math.log(row.max())
        is_action = names[0] == "person" and predicate in weights["actions"]
        logit = np.dot([1, *logits, log_score, is_action, is_action * log_score], weights["feature_weights"])
        logit += sum(map(weights["class_biases"].get, names)) + weights["predicate_biases"][predicate]
        expected.append(1 / (1 + math.exp(-logit)) >= (0.2 if is_action else 0.7))
    triplet_filter = build_triplet_filter((*VISUAL_OBJECTS, ""), VISUAL_PREDICATES)
    assert find_likely_pairs(triplet_filter, pairs, detections).tolist() == expected
    assert 0 < sum(expected) < PAIR_COUNT


@pytest.mark.parametrize(
    ("objects", "predicates"),
    [((*VISUAL_OBJECTS, "robot"), VISUAL_PREDICATES), (VISUAL_OBJECTS, ("feeding", *VISUAL_PREDICATES[1:]))],
)
def test_triplet_filter_keeps_all_pairs_of_custom_vocabulary(objects, predicates):
    pairs, detections, _ = build_random_pairs(0)
    assert find_likely_pairs(build_triplet_filter(objects, predicates), pairs, detections).all()
