"""The verifier, which rescores the default detector's boxes with a linear classifier on DINOv2's tokens.

The classifier covers the verified classes: those with enough boxes in its training data. Other classes
keep their scores.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ovsgg_jax.detectors.class_expansion import expand_class_names, get_synonyms
from ovsgg_jax.detectors.detections import Detections, replace_scores
from ovsgg_jax.methods.visual.regions import pool_patches
from ovsgg_jax.models.layers import Params

IDENTITY_WEIGHTS = np.array([1, 0, 0, 0, 0])
"""The regression weights that leave every score unchanged."""
_MIN_AREA = 1e-4  # as a fraction of the image
_MIN_PROBABILITY = 1e-6


def get_verifier_shapes(image_dim: int, class_count: int) -> Params:
    """Returns the shapes of a verifier for tokens of `image_dim` and `class_count` verified classes.

    "kernel" and "bias" are the classifier's. "weights" are those of a logistic regression on the result of
    `compute_verifier_features`.
    """
    shapes = {"kernel": (image_dim, class_count), "bias": (class_count,), "weights": IDENTITY_WEIGHTS.shape}
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def match_verified_classes(
    names: Sequence[str], verified_classes: Sequence[str]
) -> Bool[np.ndarray, "names verified_classes"]:
    """Returns which of `verified_classes` are synonyms or hyponyms of each of `names`, or the name itself.

    A name that is not verified, itself or by a synonym, matches nothing. Otherwise "animal" would accept only
    the verified animals.
    """
    matches = np.zeros((len(names), len(verified_classes)), bool)
    verified_class_set = set(verified_classes)
    for row, name in zip(matches, names, strict=True):
        if not verified_class_set.isdisjoint(synonyms := get_synonyms(name)):
            row[:] = np.isin(verified_classes, synonyms + expand_class_names([name])[0])
    return matches


def compute_verifier_features(
    classifier: Params,
    detections: Detections,
    tokens: Float[Array, "1+patches image_dim"],
    class_matches: Bool[Array, "classes verified_classes"],
) -> Float[Array, "detections features"]:
    """Returns the regression's inputs for each detection.

    They are the logit of its score, 1, the classifier's log-probability of its class, the log of its area,
    and the product of the last two.

    Args:
        classifier: The "kernel" and the "bias" of the linear classifier.
        detections: One image's detections.
        tokens: The image encoder's output.
        class_matches: The result of `match_verified_classes` for the classes that `detections` indexes.
    """
    boxes = detections.boxes_xyxy
    logits = pool_patches(tokens[1:] @ classifier["kernel"], boxes) + classifier["bias"]
    probabilities = (jax.nn.softmax(logits) * class_matches[detections.class_indices]).sum(axis=1)
    log_probabilities = jnp.log(probabilities + _MIN_PROBABILITY)
    # The classifier is less reliable for a box that is smaller than a patch.
    log_areas = jnp.log((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) + _MIN_AREA)
    score_logits = jax.scipy.special.logit(detections.scores.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
    terms = log_probabilities, log_areas, log_probabilities * log_areas
    return jnp.column_stack([score_logits, jnp.ones_like(score_logits), *terms])


def verify_detections(
    verifier: Params,
    detections: Detections,
    tokens: Float[Array, "1+patches image_dim"],
    class_matches: Bool[Array, "classes verified_classes"],
) -> Detections:
    """Returns `detections`, rescored by `verifier`, in descending order of score.

    The other arguments are those of `compute_verifier_features`.
    """
    features = compute_verifier_features(verifier, detections, tokens, class_matches)
    is_verified = class_matches[detections.class_indices].any(axis=1)
    scores = jnp.where(is_verified, jax.nn.sigmoid(features @ verifier["weights"]), detections.scores)
    return replace_scores(detections, scores)
