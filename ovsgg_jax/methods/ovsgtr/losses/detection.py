"""The detection losses of one set of queries."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.models.inputs import PADDING, Prompt, Targets
from ovsgg_jax.models.matching import FOCAL_ALPHA
from ovsgg_jax.ops.boxes import compute_generalized_iou, convert_cxcywh_to_xyxy

LossSums = dict[str, Float[Array, "..."]]
"""Unweighted and unnormalized loss terms, by name."""


def compute_detection_sums(
    logits: Float[Array, "queries tokens"],
    boxes: Float[Array, "queries 4"],
    target_indices: Int[Array, "queries"],
    valid_mask: Bool[Array, "#queries"],
    targets: Targets,
    prompt: Prompt,
) -> LossSums:
    """Returns the classification ("name"), "l1" and "giou" losses, summed over the queries of one image.

    Args:
        logits: The logit of each query for each prompt token.
        boxes: The predicted boxes, as normalized (cx, cy, w, h).
        target_indices: The ground-truth box of each query, or PADDING for background.
        valid_mask: The queries that contribute to the classification loss.
        targets: The ground truth.
        prompt: Provides the tokens of each object class.
    """
    is_matched = target_indices != PADDING
    labels = prompt.object_tokens[targets.class_indices[target_indices]] & is_matched[:, None]
    token_losses = optax.sigmoid_focal_loss(logits, labels, alpha=FOCAL_ALPHA, gamma=2)
    query_losses = jnp.where(prompt.valid_mask & ~prompt.is_predicate, token_losses, 0).sum(axis=1)
    target_boxes = targets.boxes[target_indices]
    giou = compute_generalized_iou(convert_cxcywh_to_xyxy(boxes), convert_cxcywh_to_xyxy(target_boxes))
    return {
        # "name" is the metric key of the object classification loss.
        "name": jnp.sum(query_losses / jnp.maximum(labels.sum(axis=1), 1), where=valid_mask),
        "l1": jnp.sum(jnp.abs(boxes - target_boxes).sum(axis=1), where=is_matched),
        "giou": jnp.sum(1 - giou, where=is_matched),
    }


def invert_matches(matches: Int[Array, "boxes"], targets: Targets, query_count: int) -> Int[Array, "queries"]:
    """Converts `matches`, the query of each box of `targets`, to the box of each query, or PADDING.

    The result has `query_count` entries.
    """
    query_indices = jnp.where(targets.valid_mask, matches, query_count)  # Out of bounds for padding boxes.
    return jnp.full(query_count, PADDING).at[query_indices].set(jnp.arange(len(matches)), mode="drop")
