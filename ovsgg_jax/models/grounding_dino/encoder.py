"""The encoder ("feature enhancer"): cross-modal fusion, text self-attention and deformable attention."""

from typing import NamedTuple

import flax.linen as nn
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.grounding_dino.deformable_attention import DeformableAttention, ValueProjection
from ovsgg_jax.models.grounding_dino.fusion import FusionLayer
from ovsgg_jax.models.grounding_dino.pyramid import LevelGeometry
from ovsgg_jax.models.layers import LayerNorm, Mlp, StackedAttention, make_pure_function
from ovsgg_jax.ops.chunks import map_rows

EncoderState = tuple[Float[Array, "image_tokens dim"], Float[Array, "tokens dim"]]
"""The image tokens, in the dtype of the matmuls, and the text tokens, in float32."""


class EncoderContext(NamedTuple):
    """The inputs that all layers share. They are precomputed: XLA would not move them out of the loop."""

    levels: LevelGeometry
    image_mask: Bool[Array, "image_tokens"]  # False for padding
    image_positions: Float[Array, "image_tokens dim"]
    reference_points: Float[Array, "image_tokens 2"]  # normalized (x, y)
    text_mask: Bool[Array, "tokens"]  # False for padding
    text_positions: Float[Array, "tokens dim"]
    phrase_mask: Bool[Array, "tokens tokens"]  # True for two tokens of the same phrase (class name)


class TextLayer(nn.Module):
    """Self-attention within each phrase, and an MLP."""

    config: DetectorConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, text: Float[Array, "tokens dim"], context: EncoderContext
    ) -> Float[Array, "tokens dim"]:
        config = self.config
        queries = keys = text + context.text_positions
        attention = StackedAttention(config.num_text_heads, self.dtype, name="attention")
        text += attention(queries, keys, text, context.phrase_mask)
        text = LayerNorm(name="attention_norm")(text)
        text += Mlp((config.text_mlp_dim, config.embed_dim), dtype=self.dtype, name="mlp")(text)
        # Logits are unscaled dot products with this output, so it is initialized to unit norm.
        return LayerNorm(scale_init=nn.initializers.constant(config.embed_dim**-0.5), name="mlp_norm")(text)


class ImageLayer(nn.Module):
    """Deformable self-attention and an MLP, for one chunk of image tokens."""

    config: DetectorConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "chunk_size dim"],
        positions: Float[Array, "chunk_size dim"],
        reference_points: Float[Array, "chunk_size 2"],
        values: Float[Array, "image_tokens heads channels"],
        levels: LevelGeometry,
    ) -> Float[Array, "chunk_size dim"]:
        config = self.config
        attention = DeformableAttention(config, self.dtype, name="attention")
        x += attention(x + positions, reference_points, values, levels)
        x = LayerNorm(dtype=self.dtype, name="attention_norm")(x)
        x += Mlp((config.mlp_dim, config.embed_dim), dtype=self.dtype, name="mlp")(x)
        return LayerNorm(dtype=self.dtype, name="mlp_norm")(x)


class EncoderLayer(nn.Module):
    """One encoder layer, with the signature that `stack_layers` expects."""

    config: DetectorConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, state: EncoderState, context: EncoderContext) -> tuple[EncoderState, None]:
        fusion = FusionLayer(self.config, self.dtype, name="fusion")
        image_tokens, text = fusion(*state, context.image_mask, context.text_mask)
        text = TextLayer(self.config, self.dtype, name="text")(text, context)

        values = ValueProjection(self.config, self.dtype, name="values")(image_tokens)
        token_inputs = image_tokens, context.image_positions, context.reference_points
        apply_image_layer = make_pure_function(
            ImageLayer(self.config, self.dtype, name="image"), *token_inputs, values, context.levels
        )
        image_tokens = map_rows(
            lambda *chunk: apply_image_layer(*chunk, values, context.levels), *token_inputs
        )
        return (image_tokens, text), None
