"""Geometric features of boxes and box pairs, for the relation scorers that use a frozen detector."""

import jax.numpy as jnp
from jaxtyping import Array, Float

_MIN_BOX_SIZE = 2e-3  # as a fraction of the image; keeps the features of a zero-area box finite


def compute_box_features(
    boxes_xyxy: Float[Array, "*boxes 4"], aspect_ratio: Float[Array, "*#boxes"]
) -> Float[Array, "*boxes features"]:
    """Returns each box's coordinates, log size and log aspect ratio.

    Args:
        boxes_xyxy: Normalized boxes.
        aspect_ratio: The image's width divided by its height.
    """
    log_size = jnp.log(_compute_size(boxes_xyxy))
    log_aspect_ratio = log_size[..., 0] - log_size[..., 1] + jnp.log(jnp.clip(aspect_ratio, 0.25, 4))
    return jnp.concatenate([4 * boxes_xyxy - 2, log_size + 1.5, log_aspect_ratio[..., None]], axis=-1)


def append_box_features(
    name_embeddings: Float[Array, "*boxes name_dim"],
    boxes_xyxy: Float[Array, "*boxes 4"],
    aspect_ratio: Float[Array, "*#boxes"],
) -> Float[Array, "*boxes features"]:
    """Returns `name_embeddings`, followed by the features of `boxes_xyxy` in an image of `aspect_ratio`."""
    return jnp.concatenate([name_embeddings, compute_box_features(boxes_xyxy, aspect_ratio)], axis=-1)


def compute_pair_features(
    subjects: Float[Array, "*#pairs 4"], objects: Float[Array, "*#pairs 4"]
) -> Float[Array, "*pairs features"]:
    """Returns the relative offsets, sizes and overlap of the normalized xyxy `subjects` and `objects`."""
    subjects, objects = jnp.broadcast_arrays(subjects, objects)
    sizes = _compute_size(subjects), _compute_size(objects)
    overlap = jnp.minimum(subjects[..., 2:], objects[..., 2:]) - jnp.maximum(
        subjects[..., :2], objects[..., :2]
    )
    enclosing_size = sizes[0] + sizes[1] - overlap
    intersection, *areas = (x.prod(axis=-1, keepdims=True) for x in (jnp.maximum(overlap, 0), *sizes))
    corner_offsets = subjects - objects
    center_offsets = (corner_offsets[..., :2] + corner_offsets[..., 2:]) / 2
    # Six (x, y) pairs. The last two are the gaps between opposite edges, which are zero for adjacent boxes.
    offsets = jnp.concatenate(
        [
            corner_offsets,
            center_offsets,
            overlap,
            subjects[..., 2:] - objects[..., :2],
            subjects[..., :2] - objects[..., 2:],
        ],
        axis=-1,
    )
    return jnp.concatenate(
        [
            *(_apply_softsign(2 * offsets / jnp.tile(size, 6)) for size in sizes),
            3 * offsets[..., :8] / jnp.tile(enclosing_size, 4),
            3 * jnp.abs(center_offsets) / enclosing_size,
            jnp.log(sizes[0] / sizes[1]),
            *(3 * intersection / area - 1 for area in (*areas, areas[0] + areas[1] - intersection)),
        ],
        axis=-1,
    )


def _compute_size(boxes_xyxy: Float[Array, "*boxes 4"]) -> Float[Array, "*boxes 2"]:
    return jnp.maximum(boxes_xyxy[..., 2:] - boxes_xyxy[..., :2], _MIN_BOX_SIZE)


def _apply_softsign(ratio: Array) -> Array:
    """Maps `ratio` smoothly into (-3, 3)."""
    return 3 * ratio / (2 + jnp.abs(ratio))
