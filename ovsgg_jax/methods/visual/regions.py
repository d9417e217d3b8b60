"""Average-pools an image encoder's patch tokens over the regions of a pair of boxes."""

import math
from typing import Any, NamedTuple

from jaxtyping import Array, Float

# The contact region is enlarged by this fraction of the image, so that it has an area when boxes only touch.
_CONTACT_MARGIN = 1 / 32
_MIN_OVERLAP = 1e-6  # An empty box then pools the full image.


class PairRegions[Features](NamedTuple):
    """One value for each region that the scorer reads.

    Attributes:
        subject: The subject's box.
        object: The object's box.
        union: The smallest box that contains both.
        contact: Their intersection or, if they are disjoint, the gap between them.
        image: The full image, which is the class token.
    """

    subject: Features
    object: Features
    union: Features
    contact: Features
    image: Features


def compute_union_and_contact(subject_boxes: Any, object_boxes: Any) -> tuple[Any, Any]:
    """Returns the union and contact boxes (see `PairRegions`) of normalized xyxy boxes, in JAX or NumPy."""
    xp = subject_boxes.__array_namespace__()
    lower, upper = xp.minimum(subject_boxes, object_boxes), xp.maximum(subject_boxes, object_boxes)
    inner_start, inner_end = upper[..., :2], lower[..., 2:]
    contact = (
        xp.minimum(inner_start, inner_end) - _CONTACT_MARGIN,
        xp.maximum(inner_start, inner_end) + _CONTACT_MARGIN,
    )
    return xp.concatenate([lower[..., :2], upper[..., 2:]], axis=-1), xp.concatenate(contact, axis=-1)


def pool_patches(patches: Float[Array, "patches dim"] | Any, boxes_xyxy: Any) -> Any:
    """Returns the mean of `patches` in each box, weighted by area of overlap, with shape [*boxes, dim].

    Args:
        patches: The tokens of a square grid in row-major order, as a JAX or NumPy array.
        boxes_xyxy: Normalized boxes of shape [*boxes, 4], in the same array library.
    """
    xp, grid_size = boxes_xyxy.__array_namespace__(), math.isqrt(len(patches))
    edges = xp.linspace(0, 1, grid_size + 1, dtype=patches.dtype)
    overlaps = xp.minimum(boxes_xyxy[..., 2:, None], edges[1:]) - xp.maximum(
        boxes_xyxy[..., :2, None], edges[:-1]
    )
    overlaps = xp.maximum(overlaps, 0) + _MIN_OVERLAP
    weights = overlaps / overlaps.sum(axis=-1, keepdims=True)
    patch_weights = weights[..., 1, :, None] * weights[..., 0, None, :]
    return patch_weights.reshape(*boxes_xyxy.shape[:-1], len(patches)) @ patches
