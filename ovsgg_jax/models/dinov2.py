"""DINOv2's vision transformer (Oquab et al., 2023), at one fixed image size."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from ovsgg_jax.models.clip import ImageEncoderConfig, Transformer, extract_patches, normalize_patches
from ovsgg_jax.models.layers import Dense

_PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_PIXEL_STD = np.array([0.229, 0.224, 0.225], np.float32)


class Dinov2(nn.Module):
    """A standard ViT: checkpoint conversion folds each LayerScale into the preceding dense layer."""

    config: ImageEncoderConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "size size 3"]) -> Float[Array, "1+patches dim"]:
        """Returns the class token for RGB `pixels`, followed by the patch tokens in row-major order."""
        transformer_config = self.config.transformer
        patches = normalize_patches(extract_patches(pixels, self.config), _PIXEL_MEAN, _PIXEL_STD)
        x = Dense(transformer_config.embed_dim, dtype=self.dtype, name="patch_embed")(patches)

        initializer = nn.initializers.normal(0.02)
        x = jnp.concatenate([self.param("class_token", initializer, (1, x.shape[1])), x])
        position_embeddings = self.param("positions", initializer, x.shape)  # the stored parameter name
        x += position_embeddings
        return Transformer(transformer_config, self.dtype, name="transformer")(x, jnp.ones((1, 1), bool))
