"""Deformable sampling for GPUs, in plain XLA.

It uses elementwise multiplication and reduction, into which XLA can fuse a gather. A matmul would
materialize the gathered rows: 0.8 GB for one layer of one 600x1000 image.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ovsgg_jax.ops.deformable.bilinear import build_sampler, gather_rows

_CHANNELS_PER_THREAD = 4


def _sum_weighted_rows(
    table: Float[Array, "rows channels"],
    indices: Int[Array, "sums terms"],
    weights: Float[Array, "sums terms"],
) -> Float[Array, "sums channels"]:
    # A variadic reduction sums `group_size` adjacent channels, as separate operands. One GPU thread then
    # computes all of them, and loads each index and weight once.
    group_size = math.gcd(table.shape[1], _CHANNELS_PER_THREAD)
    grouped_table = table.reshape(len(table), -1, group_size)

    def compute_terms(corner_indices: Array, corner_weights: Array) -> tuple[Array, ...]:
        rows = gather_rows(grouped_table, corner_indices)
        return tuple(rows[..., channel] * corner_weights[..., None] for channel in range(group_size))

    # Adding the four corners first leaves a reduction that is short enough for one thread.
    corner_terms = map(compute_terms, jnp.split(indices, 4, axis=1), jnp.split(weights, 4, axis=1))
    terms = functools.reduce(_add_tuples, corner_terms)
    sums = jax.lax.reduce(terms, (jnp.zeros((), terms[0].dtype),) * group_size, _add_tuples, dimensions=(1,))
    return jnp.stack(sums, axis=-1).reshape(len(indices), -1)


def _add_tuples(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
    return tuple(map(jnp.add, first, second))


def _compute_weight_gradient(
    table: Float[Array, "rows channels"],
    indices: Int[Array, "sums terms"],
    cotangent: Float[Array, "sums channels"],
) -> Float[Array, "sums terms"]:
    return (gather_rows(table, indices) * cotangent[:, None]).sum(axis=-1)


sample_levels = build_sampler(_sum_weighted_rows, _compute_weight_gradient)
