"""Fits the verifier (`methods.visual.verifier`), which rescores detections from image features."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import Array, Float, Int
from scipy.special import log_softmax

from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.detectors.base import run_on_image
from ovsgg_jax.detectors.calibration import calibrate_detections
from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.detectors.owlvit_output import OwlViTDetectorOutput
from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.graphs import Names, SceneGraph, normalize_name
from ovsgg_jax.methods.visual.calibration import (
    fit_detection_calibration,
    fit_logistic_regression,
    label_detections,
)
from ovsgg_jax.methods.visual.data import iterate_image_tokens
from ovsgg_jax.methods.visual.regions import pool_patches
from ovsgg_jax.methods.visual.verifier import (
    IDENTITY_WEIGHTS,
    compute_verifier_features,
    match_verified_classes,
)
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.vocabulary import collect_vocabulary
from ovsgg_jax.weights.dinov2 import Dinov2Encoder

type Tokens = Float[np.ndarray, "1+patches image_dim"]

_MIN_BOXES_PER_CLASS = 10
_CLASSIFIER_L2_PENALTY = 100.0
_CLASSIFIER_ITERATIONS = 60
_REGRESSION_L2_PENALTY = 2.0


def fit_detection_params(
    calibration_graphs: Sequence[SceneGraph],
    classifier_graphs: Sequence[SceneGraph],
    verified_classes: Names,
    detector: OwlViTDetector,
    encoder: Dinov2Encoder,
    skipped_inputs: SkippedInputLog,
    rng: np.random.Generator,
) -> Params:
    """Returns the parameters "detection_calibration" and, unless `verified_classes` is empty, "verifier".

    Args:
        calibration_graphs: The graphs on whose images `detector` runs.
        classifier_graphs: Other graphs, whose annotated boxes train the verifier's classifier.
        verified_classes: The result of `select_verified_classes` for `classifier_graphs`.
        detector: The detector to calibrate.
        encoder: The visual scorer's image encoder.
        skipped_inputs: Records each unreadable image.
        rng: As in `fit_detection_calibration`.
    """

    def iterate_examples(graphs: Sequence[SceneGraph]) -> Iterator[tuple[SceneGraph, Tokens]]:
        for graph, tokens in zip(graphs, iterate_image_tokens(graphs, encoder, skipped_inputs), strict=True):
            if tokens is not None:
                yield graph, tokens.astype(np.float32)

    calibration = fit_detection_calibration(calibration_graphs, detector, skipped_inputs, rng)
    if not verified_classes:
        return {"detection_calibration": calibration}
    classifier = _fit_classifier(iterate_examples(classifier_graphs), verified_classes)
    examples = list(iterate_examples(calibration_graphs))
    weights = _fit_verifier_weights(classifier, verified_classes, examples, detector, calibration)
    return {"detection_calibration": calibration, "verifier": classifier | {"weights": weights}}


def select_verified_classes(graphs: Iterable[SceneGraph]) -> Names:
    """Returns the normalized object classes that have enough boxes in `graphs` to be classified."""
    counts = Counter(normalize_name(node.name) for graph in graphs for node in graph.objects)
    return tuple(sorted(name for name, count in counts.items() if count >= _MIN_BOXES_PER_CLASS))


def _fit_classifier(examples: Iterable[tuple[SceneGraph, Tokens]], verified_classes: Names) -> Params:
    """Returns the "kernel" and the "bias" that classify a box's mean token as one of `verified_classes`.

    `examples` are annotated graphs, each with the image encoder's output.
    """
    class_indices = {name: index for index, name in enumerate(verified_classes)}
    features, labels = [], []
    for graph, tokens in examples:
        for node in graph.objects:
            if (class_index := class_indices.get(normalize_name(node.name))) is not None:
                box = np.divide(node.box, (graph.width, graph.height) * 2, dtype=np.float32)
                features.append(pool_patches(tokens[1:], box))
                labels.append(class_index)
    if not labels:
        raise InputError("no image for the verifier can be read; set --config.calibration_images=0")
    return fit_softmax_regression(np.array(features), np.array(labels), len(verified_classes))


def fit_softmax_regression(
    features: Float[np.ndarray, "rows dim"], labels: Int[np.ndarray, "rows"], class_count: int
) -> Params:
    """Returns the "kernel" and the "bias" of an L2-regularized softmax regression of `labels` on `features`.

    At the mean of `features`, it predicts the frequency of each of the `class_count` classes.
    """
    mean, scale = features.mean(axis=0), features.std()
    inputs, targets = (features - mean) / scale, np.eye(class_count, dtype=np.float32)[labels]
    log_priors = np.log(targets.sum(axis=0) + 1)

    def compute_loss_and_gradient(flat_kernel: np.ndarray) -> tuple[float, np.ndarray]:
        kernel = flat_kernel.reshape(-1, class_count).astype(np.float32)
        log_probabilities = log_softmax(inputs @ kernel + log_priors, axis=1)
        penalty = _CLASSIFIER_L2_PENALTY * flat_kernel @ flat_kernel / 2
        gradient = (inputs.T @ (np.exp(log_probabilities) - targets)).ravel()
        loss = penalty - (log_probabilities * targets).sum(dtype=np.float64)
        return loss, gradient + _CLASSIFIER_L2_PENALTY * flat_kernel

    result = scipy.optimize.minimize(
        compute_loss_and_gradient,
        np.zeros(len(mean) * class_count),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": _CLASSIFIER_ITERATIONS},
    )
    kernel = result.x.reshape(-1, class_count).astype(np.float32) / scale
    return {"kernel": kernel, "bias": log_priors - mean @ kernel}


def _fit_verifier_weights(
    classifier: Params,
    verified_classes: Names,
    examples: Sequence[tuple[SceneGraph, Tokens]],
    detector: OwlViTDetector,
    calibration: Float[np.ndarray, "calibration_dim"],
) -> Float[np.ndarray, "features"]:
    """Returns the weights that predict whether a detection matches an annotated box of its class.

    Args:
        classifier: The result of `_fit_classifier`.
        verified_classes: The classes of `classifier`.
        examples: Graphs that `classifier` was not fitted on, each with the image encoder's output.
        detector: The detector.
        calibration: The weights that calibrate its scores.
    """
    names = collect_vocabulary([graph for graph, _ in examples])[0]
    prompt, class_matches = detector.encode_classes(names), match_verified_classes(names, verified_classes)

    @jax.jit
    def compute_features(output: OwlViTDetectorOutput, tokens: Array) -> tuple[Detections, Array]:
        detections = calibrate_detections(*output.select_candidates(prompt), jnp.asarray(calibration))
        matches = jnp.asarray(class_matches)
        return detections, compute_verifier_features(classifier, detections, tokens, matches)

    features, labels = [], []
    for graph, tokens in examples:
        output = run_on_image(detector, load_graph_image(graph), prompt)
        detections, candidate_features = jax.device_get(compute_features(output, tokens))
        is_verified = class_matches[detections.class_indices[detections.valid_mask]].any(axis=1)
        features.append(candidate_features[detections.valid_mask][is_verified])
        labels.append(label_detections(detections, names, graph)[is_verified])
    return fit_logistic_regression(
        np.concatenate(features), np.concatenate(labels), _REGRESSION_L2_PENALTY, IDENTITY_WEIGHTS
    )
