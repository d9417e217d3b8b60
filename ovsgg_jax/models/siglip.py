"""SigLIP's image encoder (Zhai et al., 2023)."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from ovsgg_jax.models.clip import (
    ImageEncoderConfig,
    TextEncoderConfig,
    Transformer,
    extract_patches,
    l2_normalize,
)
from ovsgg_jax.models.layers import Attention, Dense, LayerNorm, Mlp


@dataclasses.dataclass(frozen=True)
class SiglipConfig:
    image: ImageEncoderConfig
    text: TextEncoderConfig


class Siglip(nn.Module):
    """Maps an image to an L2-normalized embedding. `TextEncoder(config.text)` embeds the texts.

    It has no class token: it pools the patches by attention from a learned probe.
    """

    config: SiglipConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "size size 3"]) -> Float[Array, "projection_dim"]:
        config, attention_mask = self.config.image.transformer, jnp.ones((1, 1), bool)
        patches = extract_patches(pixels, self.config.image) / np.float32(127.5) - 1
        x = Dense(config.embed_dim, dtype=self.dtype, name="patch_embed")(patches)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape)  # learned position embeddings
        x = Transformer(config, self.dtype, name="transformer")(x, attention_mask)

        probe = self.param("probe", nn.initializers.normal(0.02), (1, config.embed_dim))
        x = Attention(config.num_heads, name="attention")(probe, x, x, attention_mask)[0]
        y = LayerNorm(epsilon=config.epsilon, name="norm")(x)
        return l2_normalize(x + Mlp((config.mlp_dim, config.embed_dim), config.activation, name="mlp")(y))
