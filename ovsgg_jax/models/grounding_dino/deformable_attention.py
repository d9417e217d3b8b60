"""Multi-scale deformable attention, split into the value projection and the per-query sampling."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.grounding_dino.pyramid import LevelGeometry
from ovsgg_jax.models.layers import Dense, DenseWeights, OutputDense, compute_einsum
from ovsgg_jax.ops.barriers import materialize
from ovsgg_jax.ops.deformable import sample_levels


class ValueProjection(nn.Module):
    """Projects image tokens to per-head values."""

    config: DetectorConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, image_tokens: Float[Array, "image_tokens dim"]
    ) -> Float[Array, "image_tokens heads channels"]:
        values = Dense(self.config.embed_dim, dtype=self.dtype, name="project")(image_tokens)
        return values.reshape(len(image_tokens), self.config.num_heads, -1)


class DeformableAttention(nn.Module):
    """Predicts each query's sampling locations and weights, and sums the sampled values."""

    config: DetectorConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        queries: Float[Array, "queries dim"],
        references: Float[Array, "queries 2"] | Float[Array, "queries 4"],
        values: Float[Array, "image_tokens heads channels"],
        levels: LevelGeometry,
    ) -> Float[Array, "queries dim"]:
        """Returns the attention output for each query.

        Args:
            queries: The queries, with their position embeddings added.
            references: Normalized (x, y) points or cxcywh boxes, to which the offsets are relative.
            values: The output of `ValueProjection`.
            levels: The geometry of the feature levels.
        """
        embed_dim, num_heads, num_points = (
            self.config.embed_dim,
            self.config.num_heads,
            self.config.num_points,
        )
        sample_count = len(levels.shapes) * num_points
        zeros = nn.initializers.zeros
        initial_offsets = _compute_initial_offsets(num_heads, len(levels.shapes), num_points)
        offset_kernel, offset_bias = DenseWeights(
            embed_dim, initial_offsets.size, zeros, nn.initializers.constant(initial_offsets), name="offsets"
        )()
        score_kernel, score_bias = DenseWeights(embed_dim, num_heads * sample_count, zeros, name="weights")()
        # One matmul with a float32 result: bfloat16 cannot represent every index of a large feature map.
        kernel = jnp.concatenate([offset_kernel[:, 0::2], offset_kernel[:, 1::2], score_kernel], axis=1)
        projections = compute_einsum("qw,wk->qk", queries, kernel, self.dtype)
        biases = offset_bias[0::2], offset_bias[1::2], score_bias
        x_offsets, y_offsets, scores = (
            (projection + bias).reshape(-1, num_heads, sample_count)
            for projection, bias in zip(jnp.split(projections, 3, axis=1), biases, strict=True)
        )

        def compute_coordinates(offsets: Array, axis: int) -> Array:
            sizes = levels.sizes[:, axis].repeat(num_points)
            if references.shape[-1] == 4:
                offsets *= references[:, axis + 2, None, None] * sizes / (2 * num_points)
            return references[:, axis, None, None] * sizes + offsets - 0.5

        x, y = compute_coordinates(x_offsets, 0), compute_coordinates(y_offsets, 1)
        weights = materialize(jax.nn.softmax(scores))
        sums = sample_levels(values, levels.shapes, x, y, weights, levels.sizes[:, ::-1])
        return OutputDense(embed_dim, dtype=self.dtype, name="out")(sums.reshape(-1, embed_dim))


def _compute_initial_offsets(
    num_heads: int, num_levels: int, num_points: int
) -> Float[np.ndarray, "offsets"]:
    """Returns offsets flattened from (head, level, point, xy). Each head samples along its own direction."""
    angles = 2 * np.pi * np.arange(num_heads) / num_heads
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    directions /= np.abs(directions).max(axis=-1, keepdims=True)
    return (directions[:, None] * np.tile(np.arange(1, num_points + 1), num_levels)[:, None]).ravel()
