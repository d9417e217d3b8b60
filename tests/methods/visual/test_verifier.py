"""The verifier, which rescores detections with a linear classifier on image features."""

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.graphs import Node, SceneGraph
from ovsgg_jax.methods.visual.verifier import match_verified_classes, verify_detections
from ovsgg_jax.methods.visual.verifier_fitting import fit_softmax_regression, select_verified_classes
from tests.unoptimized_jit import unoptimized_jit


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Sofa", ["couch"]),
        ("phone", ["cell phone", "phone"]),
        ("cell phone", ["cell phone"]),
        ("glove", []),  # Only a hyponym is trained.
        ("lion", []),
        ("", []),
    ],
)
def test_match_verified_classes_accepts_synonyms_and_hyponyms(name, expected):
    verified_classes = np.array(["baseball glove", "cell phone", "couch", "phone"])
    (row,) = match_verified_classes([name], verified_classes.tolist())
    assert verified_classes[row].tolist() == expected


def test_verify_detections_rescores_only_verified_classes():
    rng = np.random.default_rng(0)
    tokens = rng.normal(size=(1 + 4, 6))  # a class token, and a grid of 2x2 patches
    verifier = {
        "kernel": rng.normal(size=(6, 3)),
        "bias": rng.normal(size=3),
        "weights": rng.normal(size=5) / 2,
    }
    class_matches = np.array([[True, False, True], [False, True, False], [False, False, False]])
    boxes = np.float32([[0, 0, 0.5, 0.5], [0.5, 0, 1, 1], [0, 0, 1, 1], [0, 0, 1, 1]])
    scores = np.float32([0.9, 0.5, 0.3, 0.2])
    detections = Detections(np.arange(4), np.array([0, 1, 2, 0]), scores, boxes, np.arange(4) < 3)

    expected = [0, 0, 0.3, 0]
    for index, (token_indices, area) in enumerate([([1], 0.25), ([2, 4], 0.5)]):
        probabilities = softmax(tokens[token_indices].mean(axis=0) @ verifier["kernel"] + verifier["bias"])
        log_probability, log_area = np.log(probabilities[class_matches[index]].sum()), np.log(area + 1e-4)
        features = logit(scores[index]), 1, log_probability, log_area, log_probability * log_area
        expected[index] = expit(features @ verifier["weights"])
    actual = unoptimized_jit(verify_detections)(verifier, detections, tokens, class_matches)
    assert actual.query_indices.tolist() == np.argsort(expected)[::-1].tolist()
    np.testing.assert_allclose(actual.scores, sorted(expected, reverse=True), atol=1e-3)


def test_fit_softmax_regression_approximates_gaussian_posterior():
    rng, means = np.random.default_rng(0), 10 + np.float32([[1, 0], [0, 1], [-1, -1]]) / 2
    labels = rng.integers(3, size=30_000)
    features = (means[labels] + rng.normal(size=(len(labels), 2))).astype(np.float32)
    classifier = fit_softmax_regression(features, labels, 3)
    expected = softmax(-((features[:, None] - means) ** 2).sum(axis=2) / 2, axis=1)
    actual = softmax(features @ classifier["kernel"] + classifier["bias"], axis=1)
    assert np.abs(actual - expected).mean() < 0.02


def test_select_verified_classes_requires_ten_boxes():
    names = ["Dog"] * 4 + ["dog"] * 6 + ["cat"] * 9
    graph = SceneGraph(None, 1, 1, tuple(Node(name, (0, 0, 1, 1)) for name in names), ())
    assert select_verified_classes([graph]) == ("dog",)
