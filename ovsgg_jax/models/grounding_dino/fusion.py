"""Bidirectional cross-attention between image tokens and text tokens, from one score matrix.

Image tokens far outnumber text tokens, so the image's query, value and output projections are applied to the
text tokens instead. The result is the same, and the image tokens take part in only three matmuls.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.layers import (
    MASK_VALUE,
    Dense,
    DenseWeights,
    LayerNorm,
    OutputDense,
    compute_einsum,
    make_pure_function,
    softmax,
)
from ovsgg_jax.ops.barriers import materialize
from ovsgg_jax.ops.chunks import join_chunks, map_chunks
from ovsgg_jax.ops.padding import get_padding_length, pad_axis
from ovsgg_jax.ops.platforms import get_platform


class FusionLayer(nn.Module):
    """Updates the image tokens from the text, and the text from the image tokens."""

    config: DetectorConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        image_tokens: Float[Array, "image_tokens dim"],
        text: Float[Array, "tokens dim"],
        image_mask: Bool[Array, "image_tokens"],
        text_mask: Bool[Array, "tokens"],
    ) -> tuple[Float[Array, "image_tokens dim"], Float[Array, "tokens dim"]]:
        """Updates `image_tokens` and `text`. `image_mask` and `text_mask` are False for padding."""
        config = self.config
        embed_dim, inner_dim, num_heads = config.embed_dim, config.text_mlp_dim, config.num_text_heads
        normalize_image = make_pure_function(LayerNorm(dtype=self.dtype, name="image_norm"), image_tokens)
        text = LayerNorm(name="text_norm")(text)

        def split_heads(x: Array) -> Array:
            return x.reshape(*x.shape[:-1], num_heads, -1)

        def project_heads(equation: str, x: Array, kernel: Array) -> Array:
            return jnp.einsum(equation, x.astype(self.dtype), split_heads(kernel).astype(self.dtype))

        keys = split_heads(Dense(inner_dim, dtype=self.dtype, name="text_key")(text))
        keys *= (inner_dim // num_heads) ** -0.5
        values = split_heads(Dense(inner_dim, dtype=self.dtype, name="text_value")(text))
        query_kernel, query_bias = DenseWeights(embed_dim, inner_dim, name="image_query")()
        value_kernel, value_bias = DenseWeights(embed_dim, inner_dim, name="image_value")()
        out_kernel, out_bias = DenseWeights(inner_dim, embed_dim, name="image_out")()
        # "image_gate" and "text_gate" are the stored names of the LayerScale parameters.
        image_scale = self._get_layer_scale("image_gate")

        # Each head's attention weights sum to 1, so the output bias can be added to the values.
        values = image_scale * (project_heads("thc,whc->htw", values, out_kernel.T) + out_bias / num_heads)
        key_bias = compute_einsum("thc,hc->ht", keys, split_heads(query_bias), self.dtype)
        image_tokens, pooled_tokens = _compute_bidirectional_attention(
            image_tokens,
            image_mask,
            normalize_image,
            keys=project_heads("thc,whc->htw", keys, query_kernel),
            key_bias=jnp.where(text_mask, key_bias, MASK_VALUE),
            values=values.astype(self.dtype),
        )
        # The attention weights of padded text tokens depend on the platform.
        pooled_tokens = jnp.where(text_mask[:, None], pooled_tokens, 0)
        text_update = project_heads("htw,whc->thc", pooled_tokens, value_kernel)
        text_update = text_update.reshape(-1, inner_dim) + value_bias
        text_update = OutputDense(embed_dim, dtype=self.dtype, name="text_out")(text_update)
        return image_tokens, text + self._get_layer_scale("text_gate") * text_update

    def _get_layer_scale(self, name: str) -> Float[Array, "dim"]:
        """Returns the LayerScale parameter `name`. In training, stochastic depth zeroes it per image."""
        scale = self.param(name, nn.initializers.constant(1e-4), (self.config.embed_dim,))
        drop_path = nn.Dropout(self.config.fusion_drop_rate, broadcast_dims=(0,))
        return drop_path(scale, deterministic=not self.has_rng("dropout"))


def _compute_bidirectional_attention(
    image_tokens: Float[Array, "image_tokens dim"],
    image_mask: Bool[Array, "image_tokens"],
    normalize_image: Callable[[Array], Array],
    keys: Float[Array, "heads tokens dim"],
    key_bias: Float[Array, "heads tokens"],
    values: Float[Array, "heads tokens dim"],
) -> tuple[Float[Array, "image_tokens dim"], Float[Array, "heads tokens dim"]]:
    """Applies a softmax to the score matrix along each of its axes.

    Returns:
        The normalized image tokens plus each head's weighted sum of `values`, and for each head and text
        token the weighted sum of the normalized image tokens.
    """
    dtype, embed_dim = keys.dtype, keys.shape[-1]
    # On a GPU, the image tokens get a constant feature of 1, so that the matmuls add `key_bias` and sum the
    # weights. Its softmax kernel is twice as fast without a bias. On a CPU, the wider matmuls cost more.
    has_constant_feature = get_platform() == "gpu"
    flat_keys = jax.lax.collapse(_append_feature(keys, key_bias) if has_constant_feature else keys, 0, 2)
    flat_values = jax.lax.collapse(values, 0, 2)

    def attend_chunk(x: Array, valid_mask: Array) -> tuple[Array, Array, Array, Array]:
        x = normalize_image(x)
        features = _append_feature(x, jnp.ones(len(x))) if has_constant_feature else x
        # The scores are stored in `dtype`, since reading them is most of the layer's memory traffic.
        scores = jnp.einsum("nw,kw->nk", features, flat_keys)
        if has_constant_feature:
            text_scores = materialize(scores.reshape(-1, key_bias.shape[1])).astype(jnp.float32)
        else:
            text_scores = scores.reshape(-1, *key_bias.shape) + key_bias
        text_weights = softmax(text_scores, dtype).reshape(scores.shape)
        scores = jnp.where(valid_mask[:, None], scores.astype(jnp.float32), MASK_VALUE)
        max_scores = jax.lax.stop_gradient(scores.max(axis=0))
        image_weights = jnp.exp(scores - max_scores)
        weighted_sums = compute_einsum("nw,nk->wk", features, image_weights, dtype)
        weight_sums = weighted_sums[embed_dim] if has_constant_feature else image_weights.sum(axis=0)
        updated_tokens = x + jnp.einsum("nk,kw->nw", text_weights, flat_values)
        return updated_tokens, weighted_sums[:embed_dim], weight_sums, max_scores

    updated_tokens, weighted_sums, weight_sums, max_scores = map_chunks(
        attend_chunk, image_tokens, image_mask
    )
    # The softmax over image tokens spans all chunks, so partial sums are rescaled to the global maximum.
    scales = jnp.exp(max_scores - max_scores.max(axis=0))
    # Unrolled, because XLA's CPU backend is ten times slower at reducing over a leading axis.
    total = functools.reduce(jnp.add, map(jnp.multiply, weighted_sums, scales))
    pooled_tokens = total / (weight_sums * scales).sum(axis=0)
    return join_chunks(updated_tokens, len(image_tokens)), pooled_tokens.T.reshape(keys.shape)


def _append_feature(
    x: Float[Array, "*rows dim"], feature: Float[Array, "*rows"]
) -> Float[Array, "*rows padded_dim"]:
    """Appends `feature` to the last axis of `x`, and then any zeros that align that axis."""
    x = jnp.concatenate([x, feature[..., None].astype(x.dtype)], axis=-1)
    return pad_axis(x, get_padding_length(x.shape[-1]), axis=-1)
