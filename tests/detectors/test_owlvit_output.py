"""The suppression of OWL-ViT's duplicate detections."""

import functools

import numpy as np
import pytest

from ovsgg_jax.detectors.detections import Detections, ScoreThresholds
from ovsgg_jax.detectors.owlvit_output import _penalize_duplicates
from tests.unoptimized_jit import unoptimized_jit


@pytest.mark.parametrize(
    ("is_calibrated", "second_score", "iou", "expected"),
    [(True, 0.6, 0.8, True), (True, 0.4, 0.8, False), (True, 0.6, 0.95, False), (False, 0.6, 0.8, False)],
)
def test_penalize_duplicates_keeps_overlapping_classes_with_high_calibrated_scores(
    is_calibrated, second_score, iou, expected
):
    boxes, indices = np.float32([[0, 0, 0.5, 1], [0, 0, 0.5, iou]]), np.arange(2)
    detections = Detections(indices, indices, np.float32([0.7, second_score]), boxes, np.ones(2, bool))
    penalize = unoptimized_jit(functools.partial(_penalize_duplicates, is_calibrated=is_calibrated))
    assert penalize(detections, ScoreThresholds(0, 0, distinct=True)).valid_mask.tolist() == [True, expected]
