"""Calibrates OWL-ViT's detection scores with a logistic regression that is independent of class names.

OWL-ViT's scores are not comparable between classes: a correct "sky" scores lower than a wrong "wheel". The
regression reads the patch's embedding, so its correction also applies to classes that it was not fitted on.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ovsgg_jax.detectors.detections import Detections, replace_scores

_SCALAR_FEATURE_COUNT = 5
# A larger margin over the second-best class is clipped. With one class, the margin is infinite.
_MAX_MARGIN = 2.0
# Scales the unit-length embeddings, so that the same L2 penalty suits them and the scalar features.
_EMBEDDING_SCALE = 2.0


def get_calibration_dim(embed_dim: int) -> int:
    """Returns the number of calibration weights for an OWL-ViT with class embeddings of `embed_dim`."""
    return _SCALAR_FEATURE_COUNT + embed_dim


def compute_calibration_features(
    detections: Detections,
    logits: Float[Array, "patches classes"],
    embeddings: Float[Array, "patches embed_dim"],
) -> Float[Array, "detections calibration_dim"]:
    """Returns the regression's inputs for each detection.

    They are its logit, min(margin, 0), max(margin, 0), the log of the number of classes, a constant 1 for
    the intercept, and the patch's embedding. The margin is that logit minus the patch's highest logit for
    any other class.

    Args:
        detections: The detections. Their `query_indices` index the patches.
        logits: Each patch's logits, which must be -inf for padding classes.
        embeddings: Each patch's class embedding.
    """
    patch_logits = logits[detections.query_indices]
    is_detected_class = detections.class_indices[:, None] == jnp.arange(logits.shape[1])
    detected_class_logits = jnp.where(is_detected_class, patch_logits, 0).sum(axis=1)
    margins = detected_class_logits - jnp.where(is_detected_class, -jnp.inf, patch_logits).max(axis=1)
    log_class_counts = jnp.log(jnp.isfinite(patch_logits).sum(axis=1))
    scalars = (
        detected_class_logits,
        jnp.minimum(margins, 0),
        margins.clip(0, _MAX_MARGIN),
        log_class_counts,
        jnp.ones_like(margins),
    )
    features = jnp.column_stack([*scalars, _EMBEDDING_SCALE * embeddings[detections.query_indices]])
    return jnp.where(detections.valid_mask[:, None], features, 0)


def calibrate_detections(
    detections: Detections,
    features: Float[Array, "detections calibration_dim"],
    weights: Float[Array, "calibration_dim"],
) -> Detections:
    """Returns `detections`, scored by the regression `weights` on their `features`, in descending order."""
    return replace_scores(detections, jax.nn.sigmoid(features @ weights))
