"""Deformable sampling for TPUs, where the cost of a gather is proportional to its number of rows.

Each row packs the four corners of a sample, which divides that number by four. With 32 channels in float32,
a row fills a TPU's 128 lanes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ovsgg_jax.ops.deformable.bilinear import (
    CORNER_OFFSETS,
    LevelShapes,
    compute_block_index,
    compute_corner_weights,
    gather_rows,
    get_level_geometry,
)


# The backward pass gathers the rows again instead of storing them.
@functools.partial(jax.checkpoint, static_argnums=1)
def sample_levels(
    values: Float[Array, "image_tokens heads channels"],
    level_shapes: LevelShapes,
    x: Float[Array, "queries heads samples"],
    y: Float[Array, "queries heads samples"],
    weights: Float[Array, "queries heads samples"],
    valid_sizes: Int[Array, "levels 2"],
) -> Float[Array, "queries heads channels"]:
    """Implements `ops.deformable.sample_levels`, which documents the arguments."""
    _, num_heads, sample_count = weights.shape
    heights, widths, _ = get_level_geometry(level_shapes, sample_count)
    block_grid_shapes = tuple((height + 1, width + 1) for height, width in level_shapes)
    *_, start_indices = get_level_geometry(block_grid_shapes, sample_count)
    block_indices = (
        start_indices + compute_block_index(y, heights) * (widths + 1) + compute_block_index(x, widths)
    )
    rows = gather_rows(
        _pack_blocks(values.astype(jnp.float32), level_shapes),
        block_indices * num_heads + np.arange(num_heads)[:, None],
    )

    corner_weights = jnp.stack(compute_corner_weights(x, y, weights, valid_sizes), axis=-1)
    sums = (rows * corner_weights.repeat(values.shape[-1], axis=-1)).sum(axis=2)
    return sums.reshape(len(x), num_heads, 4, -1).sum(axis=2)


def _pack_blocks(
    values: Float[Array, "image_tokens heads channels"], level_shapes: LevelShapes
) -> Float[Array, "rows 4*channels"]:
    """Returns one row for each head of each 2x2 block that overlaps its level."""
    blocks = []
    levels = jnp.split(values, np.prod(level_shapes, 1).cumsum())[:-1]
    for level, (height, width) in zip(levels, level_shapes, strict=True):
        padded_level = jnp.pad(
            level.reshape(height, width, *level.shape[1:]), [(1, 1), (1, 1), (0, 0), (0, 0)]
        )
        corners = [
            padded_level[row_offset:, column_offset:][: height + 1, : width + 1]
            for row_offset, column_offset in CORNER_OFFSETS
        ]
        blocks.append(jax.lax.collapse(jnp.concatenate(corners, axis=-1), 0, 3))
    return jnp.concatenate(blocks)
