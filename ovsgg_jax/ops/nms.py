"""Non-maximum suppression with static shapes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.ops.boxes import compute_intersection_and_union


def compute_nms_mask(
    boxes_xyxy: Float[Array, "boxes 4"], labels: Int[Array, "boxes"], threshold: float = 0.5
) -> Bool[Array, "boxes"]:
    """Returns the keep mask of per-class greedy NMS.

    Args:
        boxes_xyxy: Boxes sorted by descending score.
        labels: Each box's class. Only boxes of the same class suppress each other.
        threshold: The IoU above which a box is suppressed.
    """
    intersection, union = compute_intersection_and_union(boxes_xyxy[:, None], boxes_xyxy)
    return suppress_overlaps((intersection > threshold * union) & (labels[:, None] == labels))


def suppress_overlaps(overlap_mask: Bool[Array, "boxes boxes"]) -> Bool[Array, "boxes"]:
    """Returns the keep mask of greedy suppression.

    Args:
        overlap_mask: Whether two boxes exclude each other, for boxes sorted by descending score.
    """
    can_suppress = jnp.triu(overlap_mask, k=1)

    # The greedy result is the only fixed point of this update. Convergence takes as many iterations as the
    # longest chain of suppressions: a small number, where a loop over boxes takes hundreds.
    def update_mask(state: tuple[Array, Array]) -> tuple[Array, Array]:
        keep_mask, _ = state
        return ~(can_suppress & keep_mask[:, None]).any(axis=0), keep_mask

    initial_mask = jnp.ones(len(overlap_mask), bool)
    keep_mask, _ = jax.lax.while_loop(
        lambda state: (state[0] != state[1]).any(), update_mask, (initial_mask, ~initial_mask)
    )
    return keep_mask
