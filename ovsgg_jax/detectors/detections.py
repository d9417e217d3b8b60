"""Fixed-size lists of detections, for any detector."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.models.inputs import Targets
from ovsgg_jax.ops.boxes import convert_cxcywh_to_xyxy
from ovsgg_jax.ops.nms import compute_nms_mask

MAX_DETECTIONS = 100
_PRE_NMS_TOP_K = 300


class ScoreThresholds(NamedTuple):
    """The score thresholds and filters that are applied to a graph. Changing them needs no recompilation.

    Attributes:
        relation: The minimum score of a relation.
        object: The minimum score of an object that is in no selected relation.
        distinct: Whether to keep only one detection of each physical object.
        prune_to_forest: Whether to keep only a maximum spanning forest: a relation is removed if
            higher-scoring relations already connect its two objects.
        detection: With `distinct`, the minimum score of any detection. For a box that covers almost the
            entire image, the minimum is `2 * max(detection, confident_detection)`.
        top_relation: The minimum score of the top-ranked relation, if it is lower than `relation`.
        confident_detection: A pair that contains a detection below this score is kept only if it has a
            high-scoring predicate (see `inference.ranking.prune_low_score_detections`).
        filter_triplets: Whether to apply the default model's `methods.visual.triplet_filter`.
    """

    relation: float
    object: float
    distinct: bool = False
    prune_to_forest: bool = False
    detection: float = 0.0
    top_relation: float = 1.0
    confident_detection: float = 0.0
    filter_triplets: bool = False


@flax.struct.dataclass
class Detections:
    """One image's detected or input objects, padded to a fixed capacity."""

    query_indices: Int[Array, "detections"]  # into the detector's output; several classes may share a query
    class_indices: Int[Array, "detections"]  # into the list of object classes
    scores: Float[Array, "detections"]
    boxes_xyxy: Float[Array, "detections 4"]  # normalized by the image size
    valid_mask: Bool[Array, "detections"]


Rescore = Callable[[Detections], Detections]
"""Returns detections with new scores, in descending order of them."""


def select_top_detections(
    scores: Float[Array, "queries classes"],
    boxes_xyxy: Float[Array, "queries 4"],
    class_mask: Bool[Array, "classes"],
) -> Detections:
    """Returns the top (query, class) entries after per-class NMS, in descending order of score.

    Args:
        scores: The score of each query for each class.
        boxes_xyxy: Each query's box.
        class_mask: False for padding classes.
    """
    masked_scores = jnp.where(class_mask, scores, -1).ravel()
    top_scores, flat_indices = jax.lax.top_k(masked_scores, min(_PRE_NMS_TOP_K, scores.size))
    query_indices, class_indices = jnp.divmod(flat_indices, len(class_mask))
    top_boxes = boxes_xyxy[query_indices]
    keep_mask = class_mask[class_indices] & compute_nms_mask(top_boxes, class_indices)
    order = jnp.argsort(~keep_mask, stable=True)[:MAX_DETECTIONS]
    candidates = Detections(query_indices, class_indices, top_scores, top_boxes, keep_mask)
    return jax.tree.map(lambda array: array[order], candidates)


def replace_scores(detections: Detections, scores: Float[Array, "detections"]) -> Detections:
    """Returns `detections` with `scores`, in descending order of them. Padding gets a score of 0."""
    scores = jnp.where(detections.valid_mask, scores, 0)
    order = jnp.argsort(-scores, stable=True)
    return jax.tree.map(lambda array: array[order], dataclasses.replace(detections, scores=scores))


def convert_targets_to_detections(targets: Targets) -> Detections:
    """Returns the boxes and classes of `targets` as detections with a score of 1."""
    capacity = len(targets.class_indices)
    return Detections(
        query_indices=jnp.arange(capacity),
        class_indices=targets.class_indices,
        scores=jnp.ones(capacity),
        boxes_xyxy=convert_cxcywh_to_xyxy(targets.boxes),
        valid_mask=targets.valid_mask,
    )
