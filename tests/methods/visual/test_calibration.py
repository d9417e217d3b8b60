"""The calibration of detection scores, and the classifier of actors: classes that can perform an action."""

import numpy as np
import pytest
from scipy.special import expit

from ovsgg_jax.detectors.calibration import get_calibration_dim
from ovsgg_jax.detectors.detections import ScoreThresholds
from ovsgg_jax.detectors.owlvit_output import OwlViTDetectorOutput, OwlViTPrompt
from ovsgg_jax.methods.visual.calibration import fit_actor_weights, fit_logistic_regression
from ovsgg_jax.models.owlvit import OwlViTOutput
from tests.unoptimized_jit import unoptimized_jit

PATCH_COUNT, EMBED_DIM, CLASS_CAPACITY = 6, 4, 5


def test_fit_logistic_regression_recovers_true_weights():
    rng, expected = np.random.default_rng(0), np.array([1.5, -0.5, 0.0])
    features = rng.normal(size=(20_000, 3)).astype(np.float32)
    labels = rng.random(len(features)) < expit(features @ expected)
    np.testing.assert_allclose(fit_logistic_regression(features, labels, 1.0), expected, atol=0.06)


def test_fit_logistic_regression_returns_prior_mean_without_data():
    weights = fit_logistic_regression(np.zeros((0, 2), np.float32), np.zeros(0, bool), 2.0, np.array([1, 0]))
    np.testing.assert_allclose(weights, [1, 0], atol=1e-5)


def test_fit_actor_weights_separates_actors():
    names, embeddings = ["man", "girl", "cat", "cup"], np.float32([[3, 1], [3, -1], [-3, 1], [-3, -1]])
    weights = fit_actor_weights(names, embeddings, {"man", "girl"})
    assert (embeddings @ weights[:-1] + weights[-1] > 0).tolist() == [True, True, False, False]


@pytest.mark.parametrize("class_count", [1, 3])
def test_select_detections_applies_calibration_to_every_candidate(class_count):
    rng = np.random.default_rng(class_count)
    embeddings, texts = (rng.normal(size=(count, EMBED_DIM)) for count in (PATCH_COUNT, CLASS_CAPACITY))
    disjoint_boxes = np.float32(
        [[(index + 0.5) / PATCH_COUNT, 0.5, 0.1, 0.1] for index in range(PATCH_COUNT)]
    )
    ones, weights = np.ones((PATCH_COUNT, 1)), 0.3 * rng.normal(size=get_calibration_dim(EMBED_DIM))
    output = OwlViTDetectorOutput(OwlViTOutput(disjoint_boxes, embeddings, embeddings, -ones, ones))
    prompt = OwlViTPrompt(texts, np.arange(CLASS_CAPACITY) < class_count, calibration=weights)
    detections = unoptimized_jit(OwlViTDetectorOutput.select_detections)(
        output, prompt, None, ScoreThresholds(0.0, 0.0)
    )

    logits, expected = embeddings @ texts[:class_count].T - 1, {}
    for (patch, class_index), logit in np.ndenumerate(logits):
        margin = logit - np.delete(logits[patch], class_index).max(initial=-np.inf)
        scalars = logit, min(margin, 0), np.clip(margin, 0, 2), np.log(class_count), 1
        expected[patch, class_index] = expit(np.append(scalars, 2 * embeddings[patch]) @ weights)
    columns = detections.query_indices, detections.class_indices, detections.scores
    patches, class_indices, scores = (
        np.asarray(column)[detections.valid_mask].tolist() for column in columns
    )
    assert dict(zip(zip(patches, class_indices, strict=True), scores, strict=True)) == pytest.approx(
        expected, abs=1e-5
    )
    assert scores == sorted(scores, reverse=True)
