"""Matching of decoder queries to target boxes, for training and for user-supplied boxes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ovsgg_jax.models.inputs import PADDING, Prompt, Targets, average_name_tokens
from ovsgg_jax.ops.assignment import compute_assignment
from ovsgg_jax.ops.boxes import compute_generalized_iou, convert_cxcywh_to_xyxy

FOCAL_ALPHA = 0.25
_L1_COST_WEIGHT = 5.0
_GIOU_COST_WEIGHT = 2.0


def match_targets(
    logits: Float[Array, "queries tokens"], boxes: Float[Array, "queries 4"], targets: Targets, prompt: Prompt
) -> Int[Array, "boxes"]:
    """Computes the bipartite matching of minimum class and box cost.

    Args:
        logits: Each query's logit for each prompt token.
        boxes: The queries' normalized cxcywh boxes.
        targets: The boxes to match. A target of unknown class is matched by the box cost alone.
        prompt: The prompt that `logits` and `targets.class_indices` refer to.

    Returns:
        Each target's query index.
    """
    name_tokens = prompt.object_tokens[targets.class_indices] & (targets.class_indices != PADDING)[:, None]
    class_cost = average_name_tokens(_compute_focal_cost(logits), name_tokens).T
    cost = _add_box_cost(class_cost, targets.boxes, boxes)
    return compute_assignment(jax.lax.stop_gradient(cost), targets.box_count)


def find_nearest_queries(
    logits: Float[Array, "queries targets"],
    boxes: Float[Array, "queries 4"],
    target_boxes: Float[Array, "targets 4"],
) -> Int[Array, "targets"]:
    """Returns each target's minimum-cost query, independently of the other targets.

    Args:
        logits: Each query's logit for each target's class.
        boxes: The queries' normalized cxcywh boxes.
        target_boxes: The targets' boxes, in the same format.
    """
    return _add_box_cost(_compute_focal_cost(logits).T, target_boxes, boxes).argmin(axis=1)


def _compute_focal_cost(logits: Float[Array, "queries columns"]) -> Float[Array, "queries columns"]:
    probabilities = jax.nn.sigmoid(logits)
    positive_cost = -FOCAL_ALPHA * (1 - probabilities) ** 2 * jnp.log(probabilities + 1e-5)
    negative_cost = -(1 - FOCAL_ALPHA) * probabilities**2 * jnp.log(1 - probabilities + 1e-5)
    return positive_cost - negative_cost


def _add_box_cost(
    class_cost: Float[Array, "targets queries"],
    target_boxes: Float[Array, "targets 4"],
    boxes: Float[Array, "queries 4"],
) -> Float[Array, "targets queries"]:
    cost = class_cost + _L1_COST_WEIGHT * jnp.abs(target_boxes[:, None] - boxes).sum(axis=-1)
    giou = compute_generalized_iou(
        convert_cxcywh_to_xyxy(target_boxes)[:, None], convert_cxcywh_to_xyxy(boxes)
    )
    return cost - _GIOU_COST_WEIGHT * giou
