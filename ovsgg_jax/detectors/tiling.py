"""Merges OWL-ViT's outputs for the tiles of a panorama, which resizing to one square would distort."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ovsgg_jax.export.runtime.geometry import MAX_UNTILED_ELONGATION, TILE_ELONGATION
from ovsgg_jax.models.owlvit import OwlViTOutput


def compute_area_in_tiles(aspect_ratio: Float[Array, ""]) -> Float[Array, ""]:
    """Returns the area of an image of `aspect_ratio` in units of one tile, or 1 if it is not tiled."""
    elongation = jnp.maximum(aspect_ratio, 1 / aspect_ratio)  # long side / short side
    return jnp.where(elongation <= MAX_UNTILED_ELONGATION, 1, elongation / TILE_ELONGATION)


def merge_tiles(tile_outputs: OwlViTOutput, tile_boxes: Float[Array, "tiles 4"]) -> OwlViTOutput:
    """Concatenates one image's proposals, with boxes normalized by the size of the full image.

    Args:
        tile_outputs: The outputs, with a leading tile axis.
        tile_boxes: Each tile's normalized (x1, y1, x2, y2) in the image.
    """
    origins = tile_boxes[:, None, :2]
    sizes = tile_boxes[:, None, 2:] - origins
    boxes = tile_outputs.boxes
    boxes = jnp.concatenate([origins + boxes[..., :2] * sizes, boxes[..., 2:] * sizes], axis=-1)
    outputs = dataclasses.replace(tile_outputs, boxes=boxes)
    return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), outputs)


@jax.jit
def merge_batched_tiles(
    tile_outputs: list[OwlViTOutput], tile_boxes: Float[Array, "batch tiles 4"]
) -> OwlViTOutput:
    """Applies `merge_tiles` to a batch. `tile_outputs` has one batched output for each tile.

    `tile_boxes` is the region of each tile in its image.
    """
    stacked_outputs = jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=1), *tile_outputs)
    return jax.vmap(merge_tiles)(stacked_outputs, tile_boxes)
