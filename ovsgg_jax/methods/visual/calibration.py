"""Fits two logistic regressions: the calibration of detection scores, and the classifier of actor classes.

The visual scorer, the default model, predicts relations from image features, class names and boxes. Actions
are the predicates that have a binary classifier, such as "holding". An actor is the subject of an action.
Calibration maps a detection's score to the probability that it matches an annotated box.
"""

from collections.abc import Collection, Sequence

import jax
import numpy as np
import scipy.optimize
from jaxtyping import Bool, Float
from scipy.special import expit

from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.detectors.base import run_on_image
from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.detectors.owlvit_output import OwlViTDetectorOutput
from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.graphs import Node, SceneGraph
from ovsgg_jax.graphs.box_iou import compute_same_class_iou_matrix
from ovsgg_jax.training.progress import report_feature_progress
from ovsgg_jax.training.vocabulary import collect_vocabulary

_MATCH_IOU = 0.5
# Each image is also queried with random subsets of the classes, so that short class lists are calibrated too.
_CLASS_FRACTIONS = 1.0, 0.3, 0.05
# Users list classes that they expect, so a subset includes each class of the image with at least this
# probability.
_PRESENT_CLASS_FRACTION = 0.5
_DETECTION_L2_PENALTY = 2.0
_ACTOR_L2_PENALTY = 0.5


def fit_detection_calibration(
    graphs: Sequence[SceneGraph],
    detector: OwlViTDetector,
    skipped_inputs: SkippedInputLog,
    rng: np.random.Generator,
) -> Float[np.ndarray, "calibration_dim"]:
    """Returns the weights that predict whether a detection matches an annotated box of its class.

    Args:
        graphs: Graphs that have images.
        detector: The detector to calibrate.
        skipped_inputs: Records each unreadable image.
        rng: Samples the subsets of the classes.

    Raises:
        InputError: If no image can be read.
    """
    names = collect_vocabulary(graphs)[0]
    prompt = detector.encode_classes(names)
    select_candidates = jax.jit(OwlViTDetectorOutput.select_candidates)
    features, labels = [], []
    for graph in report_feature_progress(iter(graphs), len(graphs)):
        try:
            output = run_on_image(detector, load_graph_image(graph), prompt)
        except InputError as error:
            skipped_inputs.record(error)
            continue
        is_present = np.isin(names, [node.name for node in graph.objects])
        for fraction in _CLASS_FRACTIONS:
            class_mask = np.zeros(len(prompt.valid_mask), bool)
            class_mask[: len(names)] = rng.random(len(names)) < np.maximum(
                fraction, _PRESENT_CLASS_FRACTION * is_present
            )
            detections, candidate_features = jax.device_get(
                select_candidates(output, prompt._replace(valid_mask=jax.device_put(class_mask)))
            )
            features.append(candidate_features[detections.valid_mask])
            labels.append(label_detections(detections, names, graph))
    if not features:
        raise InputError("no image for the detection calibration can be read")
    return fit_logistic_regression(np.concatenate(features), np.concatenate(labels), _DETECTION_L2_PENALTY)


def label_detections(
    detections: Detections, names: Sequence[str], graph: SceneGraph
) -> Bool[np.ndarray, "valid_detections"]:
    """Returns whether each unpadded detection overlaps a box of its class in `graph` by `_MATCH_IOU`.

    The class indices of `detections` refer to `names`.
    """
    boxes = np.multiply(detections.boxes_xyxy[detections.valid_mask], (graph.width, graph.height) * 2)
    class_names = [names[index] for index in detections.class_indices[detections.valid_mask].tolist()]
    nodes = [Node(name, tuple(box)) for name, box in zip(class_names, boxes.tolist(), strict=True)]
    return (compute_same_class_iou_matrix(nodes, graph.objects, inclusive=False) >= _MATCH_IOU).any(axis=1)


def fit_actor_weights(
    names: Sequence[str], name_embeddings: Float[np.ndarray, "names name_dim"], actor_names: Collection[str]
) -> Float[np.ndarray, "name_dim+1"]:
    """Returns the weights, and then the bias, that separate `actor_names` from the other `names`.

    The classifier's input is `name_embeddings`, so it generalizes to other class names.
    """
    features = np.pad(name_embeddings, ((0, 0), (0, 1)), constant_values=1)
    labels = np.array([name in actor_names for name in names])
    return fit_logistic_regression(features, labels, _ACTOR_L2_PENALTY)


def fit_logistic_regression(
    features: Float[np.ndarray, "rows dim"],
    labels: Bool[np.ndarray, "rows"],
    l2_penalty: float,
    prior_mean: Float[np.ndarray, "dim"] | float = 0.0,
) -> Float[np.ndarray, "dim"]:
    """Minimizes the summed cross-entropy of `labels` given `features`, plus an L2 penalty.

    The penalty is `l2_penalty` * |weights - `prior_mean`|² / 2.
    """

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (features @ weights.astype(features.dtype)).astype(np.float64)
        deviation = weights - prior_mean
        loss = (np.logaddexp(0, logits) - labels * logits).sum() + l2_penalty * deviation @ deviation / 2
        return loss, (expit(logits) - labels).astype(features.dtype) @ features + l2_penalty * deviation

    initial_weights = np.zeros(features.shape[1])
    result = scipy.optimize.minimize(compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B")
    return result.x.astype(np.float32)
