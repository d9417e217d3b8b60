"""The factors that the default model applies to actions, such as "holding", between detected boxes."""

import numpy as np

from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.methods.visual.predictor import compute_competition_factors
from tests.unoptimized_jit import unoptimized_jit


def test_compute_competition_factors_lowers_weaker_subjects_and_objects():
    # Detections 0 and 1 are people, 2 and 3 are objects, and 4 is another class for the box of 0.
    detection_scores = np.float32([0.8, 0.4, 0.5, 0.25, 1.0])
    query_indices, scores = np.array([0, 1, 2, 3, 0]), np.zeros((5, 5, 1), np.float32)
    scores[0, 2] = scores[0, 3] = scores[1, 2] = scores[0, 4] = 0.6
    detections = Detections(query_indices, np.arange(5), detection_scores, np.zeros((5, 4)), np.ones(5, bool))
    expected = np.zeros_like(scores)
    expected[0, 2], expected[0, 3], expected[1, 2] = 1, 0.25 / 0.5, (0.4 / 0.8) ** 2
    actual = unoptimized_jit(compute_competition_factors)(scores, detections)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
