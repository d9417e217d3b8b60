"""Turns OWL-ViT's per-patch proposals into detections."""

import dataclasses
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.detectors.base import ClassScores
from ovsgg_jax.detectors.calibration import calibrate_detections, compute_calibration_features
from ovsgg_jax.detectors.detections import (
    Detections,
    Rescore,
    ScoreThresholds,
    convert_targets_to_detections,
    select_top_detections,
)
from ovsgg_jax.models.inputs import PADDING, Targets
from ovsgg_jax.models.matching import find_nearest_queries
from ovsgg_jax.models.owlvit import OwlViTOutput
from ovsgg_jax.ops.boxes import compute_intersection_and_union, convert_cxcywh_to_xyxy, convert_xyxy_to_cxcywh
from ovsgg_jax.ops.nms import suppress_overlaps

# Two boxes are duplicates above this IoU, whatever their classes.
_DUPLICATE_IOU = 0.7
# The IoU for two boxes with calibrated scores above `_HIGH_SCORE`, such as a sofa and a person lying on it.
_HIGH_SCORE_DUPLICATE_IOU = 0.9
_HIGH_SCORE = 0.5
# Two boxes of one class are nested, and also duplicates, if their intersection exceeds this fraction of the
# smaller box's area.
_NESTED_FRACTION = 0.8
# A full-image box covers more than this fraction of the image's area.
_FULL_IMAGE_FRACTION = 0.9
# The minimum IoU at which a proposal matches an input box, and can supply its class.
_MATCH_IOU = 0.5


class ClassExpansion(NamedTuple):
    """Padded text queries for the classes' synonyms and hyponyms. A class's logit is its queries' maximum."""

    embeddings: Float[Array, "texts embed_dim"]
    class_indices: Int[Array, "texts"]  # out of bounds for padding


class OwlViTPrompt(NamedTuple):
    """The text embeddings of a padded list of object classes, and the weights that calibrate their scores."""

    embeddings: Float[Array, "classes embed_dim"]
    valid_mask: Bool[Array, "classes"]
    expansion: ClassExpansion | None = None
    calibration: Any = None  # the weights of `detectors.calibration`, of shape [calibration_dim]


@flax.struct.dataclass
class OwlViTDetectorOutput:
    """OWL-ViT's `DetectorOutput`. Its queries are the patches of each tile in row-major order."""

    proposals: OwlViTOutput

    @property
    def features(self) -> Float[Array, "patches feature_dim"]:
        return self.proposals.features

    def compute_class_scores(self, prompt: OwlViTPrompt) -> ClassScores:
        return self._decode_proposals(self._compute_masked_logits(prompt))

    def select_detections(
        self,
        prompt: OwlViTPrompt,
        targets: Targets | None,
        thresholds: ScoreThresholds,
        rescore: Rescore | None = None,
    ) -> Detections:
        if targets is not None:
            boxes_xyxy, scores = self.compute_class_scores(prompt)
            return _classify_input_boxes(scores, boxes_xyxy.clip(0, 1), targets)
        detections, features = self.select_candidates(prompt)
        if prompt.calibration is not None:
            detections = calibrate_detections(detections, features, prompt.calibration)
        detections = rescore(detections) if rescore else detections
        return _penalize_duplicates(detections, thresholds, is_calibrated=prompt.calibration is not None)

    def select_candidates(
        self, prompt: OwlViTPrompt
    ) -> tuple[Detections, Float[Array, "detections calibration_dim"]]:
        """Returns the top detections for `prompt`, before calibration, and their calibration features."""
        logits = self._compute_masked_logits(prompt)
        boxes_xyxy, scores = self._decode_proposals(logits)
        # Penalizes every class except each patch's top-scoring one.
        scores *= jnp.sqrt(scores / (scores.max(axis=1, keepdims=True) + 1e-30))
        detections = select_top_detections(scores, boxes_xyxy.clip(0, 1), prompt.valid_mask)
        return detections, compute_calibration_features(detections, logits, self.proposals.embeddings)

    def get_detection_features(
        self, prompt: OwlViTPrompt, detections: Detections
    ) -> Float[Array, "detections feature_dim"]:
        return self.features[self.match_patches(prompt, detections)]

    def match_patches(self, prompt: OwlViTPrompt, detections: Detections) -> Int[Array, "detections"]:
        """Returns the patch with the lowest matching cost for each of `detections`, with no threshold.

        The `class_indices` of `detections` index the classes of `prompt`.
        """
        if prompt.expansion is None:
            logits = self.proposals.compute_logits(prompt.embeddings[detections.class_indices])
        else:
            logits = self._compute_class_logits(prompt)[:, detections.class_indices]
        boxes_cxcywh = convert_xyxy_to_cxcywh(detections.boxes_xyxy)
        return find_nearest_queries(logits, self.proposals.boxes, boxes_cxcywh)

    def _decode_proposals(self, logits: Float[Array, "patches classes"]) -> ClassScores:
        return ClassScores(convert_cxcywh_to_xyxy(self.proposals.boxes), jax.nn.sigmoid(logits))

    def _compute_masked_logits(self, prompt: OwlViTPrompt) -> Float[Array, "patches classes"]:
        return jnp.where(prompt.valid_mask, self._compute_class_logits(prompt), -jnp.inf)

    def _compute_class_logits(self, prompt: OwlViTPrompt) -> Float[Array, "patches classes"]:
        logits, expansion = self.proposals.compute_logits(prompt.embeddings), prompt.expansion
        if expansion is None:
            return logits
        query_logits = self.proposals.compute_logits(expansion.embeddings)
        return logits.at[:, expansion.class_indices].max(query_logits, mode="drop")


def _penalize_duplicates(
    detections: Detections, thresholds: ScoreThresholds, *, is_calibrated: bool
) -> Detections:
    """Halves the scores of nested duplicates, and masks out all duplicates if `thresholds.distinct`.

    The scores do not depend on `thresholds`, so changing a threshold never reorders the detections.
    """
    boxes, class_indices, scores = detections.boxes_xyxy, detections.class_indices, detections.scores
    intersection, union = compute_intersection_and_union(boxes[:, None], boxes)
    areas = jnp.diagonal(intersection)
    is_same_class = class_indices[:, None] == class_indices
    is_nested = is_same_class & (intersection > _NESTED_FRACTION * jnp.minimum(areas[:, None], areas))
    have_high_scores = is_calibrated & (jnp.minimum(scores[:, None], scores) > _HIGH_SCORE)
    max_ious = jnp.where(have_high_scores, _HIGH_SCORE_DUPLICATE_IOU, _DUPLICATE_IOU)
    is_duplicate = is_nested | (intersection > max_ious * union)

    # `thresholds.detection` is low, so that a low-score box can still be in a high-score relation. Full-image
    # boxes need a higher score, because OWL-ViT predicts one for any class that describes the scene.
    min_full_image_score = 2 * jnp.maximum(thresholds.detection, thresholds.confident_detection)
    min_scores = jnp.where(areas > _FULL_IMAGE_FRACTION, min_full_image_score, thresholds.detection)
    has_area = detections.valid_mask & (areas > 0)
    is_confident = has_area & (scores >= min_scores)
    is_distinct = is_confident & suppress_overlaps(is_duplicate & is_confident[:, None])
    return dataclasses.replace(
        detections,
        scores=jnp.where(suppress_overlaps(is_nested & has_area[:, None]), scores, scores / 2),
        valid_mask=jnp.where(thresholds.distinct, is_distinct, detections.valid_mask),
    )


def _classify_input_boxes(
    scores: Float[Array, "patches classes"], boxes_xyxy: Float[Array, "patches 4"], targets: Targets
) -> Detections:
    """Gives each unlabeled box the class of the top-scoring proposal that matches it.

    If no proposal reaches `_MATCH_IOU`, the one with the highest IoU is used.
    """
    detections = convert_targets_to_detections(targets)
    intersection, union = compute_intersection_and_union(detections.boxes_xyxy[:, None], boxes_xyxy)
    iou = intersection / (union + 1e-9)
    is_match = iou >= jnp.minimum(iou.max(axis=1, keepdims=True), _MATCH_IOU)
    matched_scores = scores[jnp.where(is_match, scores.max(axis=1), -1).argmax(axis=1)]
    is_unlabeled = targets.class_indices == PADDING
    return dataclasses.replace(
        detections,
        class_indices=jnp.where(is_unlabeled, matched_scores.argmax(axis=1), detections.class_indices),
        scores=jnp.where(is_unlabeled, matched_scores.max(axis=1), detections.scores),
    )
