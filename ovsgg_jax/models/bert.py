"""BERT (Devlin et al., 2019), with attention restricted to the tokens of each phrase.

A phrase is one class name of the prompt, with the period that follows it.
"""

import dataclasses
import functools
from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.models.inputs import build_phrase_mask
from ovsgg_jax.models.layers import Attention, LayerNorm, Mlp, gelu, stack_layers
from ovsgg_jax.models.serialization import SerializableConfig, serialize_as

_BertLayerNorm = functools.partial(LayerNorm, epsilon=1e-12)


@dataclasses.dataclass(frozen=True, repr=False)
class BertConfig(SerializableConfig):
    """The defaults are those of bert-base-uncased."""

    vocab_size: Annotated[int, serialize_as("vocabulary")] = 30522
    max_length: Annotated[int, serialize_as("positions")] = 512
    embed_dim: Annotated[int, serialize_as("width")] = 768
    mlp_dim: Annotated[int, serialize_as("hidden")] = 3072
    num_heads: Annotated[int, serialize_as("heads")] = 12
    num_layers: Annotated[int, serialize_as("layers")] = 12


class BertLayer(nn.Module):
    """A post-norm transformer layer, with the signature that `stack_layers` expects."""

    config: BertConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "tokens dim"], attention_mask: Bool[Array, "tokens tokens"]
    ) -> tuple[Float[Array, "tokens dim"], None]:
        config = self.config
        x += Attention(config.num_heads, self.dtype, name="attention")(x, x, x, attention_mask)
        x = _BertLayerNorm(name="attention_norm")(x)
        x += Mlp((config.mlp_dim, config.embed_dim), gelu, self.dtype, name="mlp")(x)
        return _BertLayerNorm(name="mlp_norm")(x), None


class Bert(nn.Module):
    """The text backbone of Grounding DINO."""

    config: BertConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self,
        token_ids: Int[Array, "tokens"],
        positions: Int[Array, "tokens"],
        phrase_ids: Int[Array, "tokens"],
    ) -> Float[Array, "tokens dim"]:
        """Returns the last hidden state.

        Args:
            token_ids: Indices into the vocabulary.
            positions: Each token's position within its phrase.
            phrase_ids: Tokens attend only to tokens with the same phrase id.
        """
        config = self.config
        # "words", "segments" and "positions" are the stored names of the three embedding tables.
        x = (
            nn.Embed(config.vocab_size, config.embed_dim, name="words")(token_ids)
            + nn.Embed(2, config.embed_dim, name="segments")(jnp.zeros_like(token_ids))
            + nn.Embed(config.max_length, config.embed_dim, name="positions")(positions)
        )
        layers = stack_layers(BertLayer, config.num_layers)(config, self.dtype, name="layers")
        return layers(_BertLayerNorm(name="norm")(x), build_phrase_mask(phrase_ids))[0]
