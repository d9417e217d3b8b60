"""CLIP (Radford et al., 2021). OWL-ViT and SigLIP reuse its transformer and its encoders."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt8

from ovsgg_jax.models.layers import Attention, Dense, LayerNorm, Mlp

_PIXEL_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_PIXEL_STD = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


def quick_gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns the sigmoid approximation of the GELU of `x`."""
    return x * nn.sigmoid(1.702 * x)


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    embed_dim: int
    mlp_dim: int
    num_heads: int
    num_layers: int
    activation: Callable[[Array], Array] = quick_gelu
    epsilon: float = 1e-5  # of the layer norms


@dataclasses.dataclass(frozen=True)
class ImageEncoderConfig:
    transformer: TransformerConfig
    image_size: int
    patch_size: int

    @property
    def grid_size(self) -> int:
        """The number of patches along each side of the image."""
        return self.image_size // self.patch_size


@dataclasses.dataclass(frozen=True)
class TextEncoderConfig:
    transformer: TransformerConfig
    vocab_size: int
    max_length: int
    projection_dim: int
    causal: bool = True
    projection_bias: bool = False


@dataclasses.dataclass(frozen=True)
class ClipConfig:
    image: ImageEncoderConfig
    text: TextEncoderConfig


def l2_normalize(x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """Scales `x` to unit length along its last axis."""
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def extract_patches(
    pixels: UInt8[Array, "size size 3"], config: ImageEncoderConfig
) -> UInt8[Array, "patches patch_dim"]:
    """Splits `pixels` into the flattened patches of `config`, in row-major order, dropping any remainder."""
    grid_size, patch_size = config.grid_size, config.patch_size
    return (
        pixels[: grid_size * patch_size, : grid_size * patch_size]
        .reshape(grid_size, patch_size, grid_size, -1)
        .swapaxes(1, 2)
        .reshape(grid_size**2, -1)
    )


def normalize_patches(
    patches: UInt8[Array, "patches patch_dim"], mean: Float[np.ndarray, "3"], std: Float[np.ndarray, "3"]
) -> Float[Array, "patches patch_dim"]:
    """Scales flattened RGB `patches` to [0, 1], and standardizes each channel with `mean` and `std`."""
    patch_area = patches.shape[1] // len(mean)
    return (patches / np.float32(255) - np.tile(mean, patch_area)) / np.tile(std, patch_area)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block."""

    config: TransformerConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "tokens dim"], attention_mask: Bool[Array, "#tokens #tokens"]
    ) -> Float[Array, "tokens dim"]:
        config = self.config
        y = LayerNorm(epsilon=config.epsilon, name="attention_norm")(x)
        x += Attention(config.num_heads, self.dtype, name="attention")(y, y, y, attention_mask)
        y = LayerNorm(epsilon=config.epsilon, name="mlp_norm")(x)
        return x + Mlp((config.mlp_dim, config.embed_dim), config.activation, self.dtype, name="mlp")(y)


class Transformer(nn.Module):
    """A stack of transformer blocks, followed by a layer norm."""

    config: TransformerConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "tokens dim"], attention_mask: Bool[Array, "#tokens #tokens"]
    ) -> Float[Array, "tokens dim"]:
        # A scan would copy each block's weights out of the stacked array on every call. A jitted function
        # reads them in place, and is also traced only once.
        block = TransformerBlock(self.config, self.dtype, parent=None)
        init_block, apply_block = jax.jit(block.init), jax.jit(block.apply)
        for index in range(self.config.num_layers):
            name = f"block_{index}"
            if self.is_initializing():
                variables = init_block(self.make_rng("params"), x, attention_mask)
                self.put_variable("params", name, variables["params"])
            x = apply_block({"params": self.get_variable("params", name)}, x, attention_mask)
        return LayerNorm(epsilon=self.config.epsilon, name="norm")(x)


class ImageEncoder(nn.Module):
    """CLIP's vision transformer."""

    config: ImageEncoderConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "size size 3"]) -> Float[Array, "1+patches dim"]:
        """Returns the class token for RGB `pixels`, followed by the patch tokens in row-major order."""
        transformer_config = self.config.transformer
        patches = normalize_patches(extract_patches(pixels, self.config), _PIXEL_MEAN, _PIXEL_STD)
        x = Dense(transformer_config.embed_dim, use_bias=False, dtype=self.dtype, name="patch_embed")(patches)

        initializer = nn.initializers.normal(0.02)
        x = jnp.concatenate(
            [self.param("class_token", initializer, (transformer_config.embed_dim,))[None], x]
        )
        x += self.param("positions", initializer, x.shape)  # learned position embeddings
        x = LayerNorm(epsilon=transformer_config.epsilon, name="norm")(x)
        return Transformer(transformer_config, self.dtype, name="transformer")(x, jnp.ones((1, 1), bool))


class TextEncoder(nn.Module):
    """The text transformer. A text's embedding is the output at its last token.

    Positions and the attention mask are inputs, so that one sequence can pack many texts without padding.
    """

    config: TextEncoderConfig
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        config, embed_dim = self.config, self.config.transformer.embed_dim
        self.token_embedding = nn.Embed(config.vocab_size, embed_dim, name="words")
        self.position_embedding = nn.Embed(config.max_length, embed_dim, name="positions")
        self.transformer = Transformer(config.transformer, self.dtype)
        self.projection = Dense(config.projection_dim, use_bias=config.projection_bias, dtype=self.dtype)

    def __call__(
        self,
        token_ids: Int[Array, "tokens"],
        positions: Int[Array, "tokens"],
        attention_mask: Bool[Array, "tokens tokens"],
    ) -> Float[Array, "tokens projection_dim"]:
        return self.encode_embeddings(self.token_embedding(token_ids), positions, attention_mask)

    def encode_embeddings(
        self,
        token_embeddings: Float[Array, "tokens dim"],
        positions: Int[Array, "tokens"],
        attention_mask: Bool[Array, "tokens tokens"],
    ) -> Float[Array, "tokens projection_dim"]:
        """Returns the projected output at each token.

        Args:
            token_embeddings: The input vectors, which may include learned prompts.
            positions: Each token's position within its text.
            attention_mask: Whether the token of each row attends to the token of each column.
        """
        x = self.transformer(token_embeddings + self.position_embedding(positions), attention_mask)
        return self.projection(x).astype(jnp.float32)


class Clip(nn.Module):
    """Maps an image to an L2-normalized embedding. `TextEncoder(config.text)` embeds the texts."""

    config: ClipConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "size size 3"]) -> Float[Array, "projection_dim"]:
        class_token = ImageEncoder(self.config.image, self.dtype, name="image")(pixels)[0]
        projection = Dense(self.config.text.projection_dim, use_bias=False, name="projection")
        return l2_normalize(projection(class_token))
