"""Removes detected triplets that are likely to be false, according to a logistic regression.

The regression reads a triplet's three scores, and has a bias for each default object class and predicate.
`benchmarks.triplet_filter` fits the weights in triplet_filter.json to model-labelled triplets.
"""

import functools
import json
from importlib.resources import files
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.graphs import Names
from ovsgg_jax.inference.ranking import RankedPairs

WEIGHTS_FILE = files(__package__) / "triplet_filter.json"
_MIN_PROBABILITY = 0.7
# For a person's action, such as "holding". It is lower, because an action is often an image's main relation.
_MIN_ACTION_PROBABILITY = 0.2
_MIN_DETECTION_SCORE = 0.01
_MIN_PREDICATE_SCORE = 1e-6


class TripletFilter(NamedTuple):
    """The regression's weights, in the order of one vocabulary."""

    feature_weights: Float[Array | np.ndarray, "features"]  # for the result of `compute_triplet_features`
    class_biases: Float[Array | np.ndarray, "classes"]
    predicate_biases: Float[Array | np.ndarray, "predicates"]
    is_person: Bool[Array | np.ndarray, "classes"]
    is_action: Bool[Array | np.ndarray, "predicates"]
    is_default_vocabulary: Bool[Array | np.ndarray, ""]

    def find_likely_pairs(self, pairs: RankedPairs, detections: Detections) -> Bool[Array, "pairs"]:
        """Marks each of `pairs` whose best triplet is likely to be true."""
        class_indices = detections.class_indices[jnp.stack([pairs.subject_indices, pairs.object_indices])]
        detection_scores, predicate_scores = pairs.factorize_top_scores(detections)
        predicate_indices = pairs.scores.argmax(axis=1)
        is_action = self.is_person[class_indices[0]] & self.is_action[predicate_indices]
        logits = (
            compute_triplet_features(detection_scores, predicate_scores, is_action) @ self.feature_weights
            + self.class_biases[class_indices].sum(axis=0)
            + self.predicate_biases[predicate_indices]
        )
        return is_likely_true(logits, is_action) | ~self.is_default_vocabulary


def compute_triplet_features(
    detection_scores: Float[Array, "2 triplets"],
    predicate_scores: Float[Array, "triplets"],
    is_action: Bool[Array, "triplets"],
) -> Float[Array, "triplets features"]:
    """Returns the regression's inputs for each triplet.

    They are 1, the logits of the lower and the higher of `detection_scores`, the log of `predicate_scores`,
    `is_action`, and the product of the last two.
    """
    logits = jax.scipy.special.logit(detection_scores.clip(_MIN_DETECTION_SCORE, 1 - _MIN_DETECTION_SCORE))
    log_scores = jnp.log(jnp.maximum(predicate_scores, _MIN_PREDICATE_SCORE))
    terms = logits.min(axis=0), logits.max(axis=0), log_scores, is_action, is_action * log_scores
    return jnp.column_stack([jnp.ones_like(log_scores), *terms])


def is_likely_true(
    logits: Float[Array, "triplets"], is_action: Bool[Array, "triplets"]
) -> Bool[Array, "triplets"]:
    """Returns whether the regression's `logits` reach the threshold that `is_action` selects."""
    return jax.nn.sigmoid(logits) >= jnp.where(is_action, _MIN_ACTION_PROBABILITY, _MIN_PROBABILITY)


def build_triplet_filter(objects: Names, predicates: Names) -> TripletFilter:
    """Returns the filter for the object classes `objects` and for `predicates`. "" is padding.

    The weights were fitted for the default vocabulary, in which most classes are absent from an image. For
    any other, the result keeps every triplet. It has the same shapes, so it needs no recompilation.
    """
    weights = load_filter_weights()
    class_biases, predicate_biases = weights["class_biases"], weights["predicate_biases"]
    is_default = {*objects} - {""} == {*class_biases} and {*predicates} - {""} == {*predicate_biases}
    return TripletFilter(
        np.array(weights["feature_weights"], np.float32),
        np.array([class_biases.get(name, 0) for name in objects], np.float32),
        np.array([predicate_biases.get(name, 0) for name in predicates], np.float32),
        np.isin(objects, "person"),
        np.isin(predicates, weights["actions"]),
        np.array(is_default),
    )


@functools.cache
def load_filter_weights() -> dict[str, Any]:
    """Returns the contents of `WEIGHTS_FILE`."""
    return json.loads(WEIGHTS_FILE.read_bytes())
