"""Box geometry, in the formats xyxy (x1, y1, x2, y2) and cxcywh (center x, center y, width, height).

Leading axes broadcast.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

Boxes = Float[Array, "... 4"]


def convert_cxcywh_to_xyxy(boxes_cxcywh: Boxes) -> Boxes:
    """Returns `boxes_cxcywh` in xyxy format."""
    center, half_size = boxes_cxcywh[..., :2], boxes_cxcywh[..., 2:] / 2
    return jnp.concatenate([center - half_size, center + half_size], axis=-1)


def convert_xyxy_to_cxcywh(boxes_xyxy: Boxes) -> Boxes:
    """Returns `boxes_xyxy` in cxcywh format."""
    top_left, bottom_right = boxes_xyxy[..., :2], boxes_xyxy[..., 2:]
    return jnp.concatenate([(top_left + bottom_right) / 2, bottom_right - top_left], axis=-1)


def compute_inverse_sigmoid(boxes: Boxes, epsilon: float) -> Boxes:
    """Returns the logits of normalized `boxes`. Clamping at `epsilon` keeps them finite at 0 and 1."""
    return jnp.log(jnp.maximum(boxes, epsilon) / jnp.maximum(1 - boxes, epsilon))


def compute_intersection_and_union(
    boxes_a: Boxes, boxes_b: Boxes
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Returns the areas of the intersection and the union of the xyxy boxes `boxes_a` and `boxes_b`."""
    intersection = _compute_area(
        jnp.maximum(boxes_a[..., :2], boxes_b[..., :2]), jnp.minimum(boxes_a[..., 2:], boxes_b[..., 2:])
    )
    area_a = _compute_area(boxes_a[..., :2], boxes_a[..., 2:])
    area_b = _compute_area(boxes_b[..., :2], boxes_b[..., 2:])
    area_sum = area_a + area_b
    return intersection, area_sum - intersection


def compute_generalized_iou(boxes_a: Boxes, boxes_b: Boxes) -> Float[Array, "..."]:
    """Returns the GIoU of the normalized xyxy boxes `boxes_a` and `boxes_b`."""
    intersection, union = compute_intersection_and_union(boxes_a, boxes_b)
    enclosing_area = _compute_area(
        jnp.minimum(boxes_a[..., :2], boxes_b[..., :2]), jnp.maximum(boxes_a[..., 2:], boxes_b[..., 2:])
    )
    return intersection / (union + 1e-6) - (enclosing_area - union) / (enclosing_area + 1e-6)


def _compute_area(
    top_left: Float[Array, "... 2"], bottom_right: Float[Array, "... 2"]
) -> Float[Array, "..."]:
    size = jnp.maximum(bottom_right - top_left, 0)
    return size[..., 0] * size[..., 1]
