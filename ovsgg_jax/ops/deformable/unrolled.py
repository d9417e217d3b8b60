"""Deformable sampling for CPUs."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ovsgg_jax.ops.chunks import map_rows
from ovsgg_jax.ops.deformable.bilinear import build_sampler, gather_rows

_MAX_UNROLL_COUNT = 8
_BACKWARD_CHUNK_SIZE = 512


def _sum_weighted_rows(
    table: Float[Array, "rows channels"],
    indices: Int[Array, "sums terms"],
    weights: Float[Array, "sums terms"],
) -> Float[Array, "sums channels"]:
    # The unrolled terms fuse into one kernel that never stores a gathered row. That kernel is the body of a
    # scan, because XLA would otherwise fuse the following reshape into it, and no longer vectorize it.
    unroll_count = math.gcd(indices.shape[1], _MAX_UNROLL_COUNT)

    def add_terms(sums: Array, group: list[Array]) -> tuple[Array, None]:
        group_indices, group_weights = group
        for term in range(unroll_count):
            sums += gather_rows(table, group_indices[:, term]) * group_weights[:, term, None]
        return sums, None

    groups = [x.reshape(len(x), -1, unroll_count).swapaxes(0, 1) for x in (indices, weights)]
    return jax.lax.scan(add_terms, jnp.zeros((len(indices), table.shape[1])), groups)[0]


def _compute_weight_gradient(
    table: Float[Array, "rows channels"],
    indices: Int[Array, "sums terms"],
    cotangent: Float[Array, "sums channels"],
) -> Float[Array, "sums terms"]:
    return map_rows(
        lambda indices, cotangent: jnp.einsum("stc,sc->st", gather_rows(table, indices), cotangent),
        indices,
        cotangent,
        chunk_size=_BACKWARD_CHUNK_SIZE,
    )


sample_levels = build_sampler(_sum_weighted_rows, _compute_weight_gradient)
