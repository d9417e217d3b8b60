"""Bilinear sampling as weighted sums of gathered rows, shared by the implementations of `sample_levels`.

The `table` is the value array, flattened to one row for each (image token, head).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ovsgg_jax.ops.barriers import materialize

LevelShapes = tuple[tuple[int, ...], ...]
"""The (height, width) of each feature level."""
Sampler = Callable[[Array, LevelShapes, Array, Array, Array, Array], Array]
"""An implementation of `sample_levels`."""

CORNER_OFFSETS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
"""The (row, column) of each of a sample's four corners, relative to its top left corner."""


def get_level_geometry(level_shapes: LevelShapes, sample_count: int) -> Int[np.ndarray, "3 samples"]:
    """Returns the height, width and start index of the level of each of `sample_count` samples.

    `level_shapes` has the height and width of each level.
    """
    heights, widths = np.array(level_shapes).T
    start_indices = np.cumsum(heights * widths) - heights * widths
    return np.repeat([heights, widths, start_indices], sample_count // len(level_shapes), axis=1)


def compute_block_index(
    position: Float[Array, "... samples"], sizes: Int[np.ndarray, "samples"]
) -> Int[Array, "... samples"]:
    """Returns which of the `sizes + 1` pairs of neighbors along an axis encloses `position`, or 0 if none.

    Pair i consists of the elements i - 1 and i.
    """
    index = jnp.floor(position) + 1
    return jnp.where((index >= 0) & (index <= sizes), index, 0).astype(jnp.int32)


def compute_corner_weights(
    x: Float[Array, "queries heads samples"],
    y: Float[Array, "queries heads samples"],
    weights: Float[Array, "queries heads samples"],
    valid_sizes: Int[Array, "levels 2"],
) -> list[Float[Array, "queries heads samples"]]:
    """Returns the weight of each of `CORNER_OFFSETS`, which is 0 outside the valid region.

    The arguments are those of `sample_levels`.
    """

    def interpolate_axis(position: Array, sizes: Array) -> list[Array]:
        index = jnp.floor(position)
        return [
            jnp.where((index + offset >= 0) & (index + offset < sizes), weight, 0)
            for offset, weight in enumerate([1 - (position - index), position - index])
        ]

    heights, widths = jnp.repeat(valid_sizes, x.shape[-1] // len(valid_sizes), axis=0).T
    row_weights, column_weights = interpolate_axis(y, heights), interpolate_axis(x, widths)
    return [row_weights[row] * column_weights[column] * weights for row, column in CORNER_OFFSETS]


def compute_corner_indices(
    level_shapes: LevelShapes,
    x: Float[Array, "queries heads samples"],
    y: Float[Array, "queries heads samples"],
    row_count: int,
) -> Int[Array, "queries*heads 4*samples"]:
    """Returns the index of each corner into `row_count` values, flattened over (image token, head).

    A corner outside its level, whose weight is 0, gets an arbitrary index in bounds. The other arguments are
    those of `sample_levels`.
    """
    _, num_heads, sample_count = x.shape
    heights, widths, start_indices = get_level_geometry(level_shapes, sample_count)
    rows, columns = compute_block_index(y, heights) - 1, compute_block_index(x, widths) - 1
    indices = (start_indices + rows * widths + columns) * num_heads + np.arange(num_heads)[:, None]
    # One index per sample is stored. The kernels that gather add the corners' offsets.
    indices = materialize(indices).reshape(-1, 1, sample_count)
    offsets = (CORNER_OFFSETS[:, :1] * widths + CORNER_OFFSETS[:, 1:]) * num_heads
    return (indices + offsets).clip(0, row_count - 1).reshape(len(indices), -1)


def gather_rows(
    table: Float[Array, "rows channels"], indices: Int[Array, "..."]
) -> Float[Array, "... channels"]:
    """Returns `table[indices]` without bounds checks."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def compute_table_gradient(
    table: Float[Array, "rows channels"],
    indices: Int[Array, "sums terms"],
    weights: Float[Array, "sums terms"],
    cotangent: Float[Array, "sums channels"],
) -> Float[Array, "rows channels"]:
    """Backpropagates `cotangent` to `table`, through the sums of `table[indices]` weighted by `weights`.

    It accumulates in float32, because a row of a coarse level receives thousands of terms.
    """
    return (
        jnp.zeros(table.shape, cotangent.dtype)
        .at[indices]
        .add(weights[..., None] * cotangent[:, None], mode="promise_in_bounds", wrap_negative_indices=False)
        .astype(table.dtype)
    )


def build_sampler(
    sum_weighted_rows: Callable[[Array, Array, Array], Array],
    compute_weight_gradient: Callable[[Array, Array, Array], Array],
) -> Sampler:
    """Builds an implementation of `sample_levels` with a custom VJP.

    Autodiff would store the gathered rows, or emit a separate scatter for each term.

    Args:
        sum_weighted_rows: Maps (table, indices, weights) to the weighted sums of `table[indices]`.
        compute_weight_gradient: Maps (table, indices, cotangent) to the dot product of each gathered row
            with the cotangent of its sum.
    """
    compute_sums = jax.custom_vjp(sum_weighted_rows)

    def compute_gradients(
        residuals: tuple[Array, Array, Array], cotangent: Array
    ) -> tuple[Array, None, Array]:
        table, indices, _ = residuals
        table_gradient = compute_table_gradient(*residuals, cotangent)
        return table_gradient, None, compute_weight_gradient(table, indices, cotangent)

    compute_sums.defvjp(lambda *inputs: (compute_sums(*inputs), inputs), compute_gradients)

    def sample_levels(
        values: Array, level_shapes: LevelShapes, x: Array, y: Array, weights: Array, valid_sizes: Array
    ) -> Array:
        table = jax.lax.collapse(values, 0, 2)
        indices = compute_corner_indices(level_shapes, x, y, len(table))
        # Materialized, so that they are not recomputed for every channel.
        table, corner_weights = materialize((table, compute_corner_weights(x, y, weights, valid_sizes)))
        # Concatenated, because a broadcast's gradient reduces over a middle axis, which is slow on a CPU.
        term_weights = jnp.concatenate([jax.lax.collapse(corner, 0, 2) for corner in corner_weights], axis=1)
        sums = compute_sums(table, indices, term_weights)
        return sums.reshape(len(x), *values.shape[1:])

    return sample_levels
