"""Grounding DINO (Liu et al., 2024), from backbone feature maps and text features to boxes."""

import dataclasses

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.grounding_dino.decoder import Decoder, EncoderMemory, Queries
from ovsgg_jax.models.grounding_dino.encoder import EncoderContext, EncoderLayer
from ovsgg_jax.models.grounding_dino.pyramid import FeaturePyramid
from ovsgg_jax.models.grounding_dino.selection import QuerySelection, SelectedQueries
from ovsgg_jax.models.inputs import PaddedImage, Prompt, build_phrase_mask
from ovsgg_jax.models.layers import stack_layers
from ovsgg_jax.models.swin import FeatureMap
from ovsgg_jax.ops.padding import get_padding_length, pad_axis
from ovsgg_jax.ops.positions import compute_sine_encoding


@flax.struct.dataclass
class GroundingDinoOutput:
    """The detector's output for one image.

    Attributes:
        text: The text features after fusion with the image.
        selection: The encoder's proposals.
        queries: The selected queries after every decoder layer.
        relations: The relation queries after every decoder layer.
        denoising_queries: The denoising queries after every decoder layer. Empty outside training.
    """

    text: Float[Array, "tokens dim"]
    selection: SelectedQueries
    queries: Queries
    relations: Float[Array, "layers relation_queries dim"]
    denoising_queries: Queries

    def compute_token_logits(self, states: Float[Array, "... dim"]) -> Float[Array, "... tokens"]:
        """Returns the contrastive logit of each of the query `states` for each prompt token."""
        return states @ self.text.T


class GroundingDino(nn.Module):
    """The feature pyramid, the encoder, query selection and the decoder."""

    config: DetectorConfig
    dtype: DTypeLike = jnp.float32
    recompute: bool = False  # whether to use gradient checkpointing

    @nn.compact
    def __call__(
        self,
        feature_maps: list[FeatureMap],
        image: PaddedImage,
        text: Float[Array, "tokens dim"],
        prompt: Prompt,
        denoising_queries: Queries | None = None,
        attention_mask: Bool[Array, "sequence sequence"] | None = None,
    ) -> GroundingDinoOutput:
        """Detects the objects of `prompt` in one image.

        Args:
            feature_maps: The backbone's outputs, finest first.
            image: The image, of which only `size` and `extent` (the size of the processed region) are read.
            text: The projected features of `prompt`.
            prompt: Supplies each token's position and phrase (its class name), and the padding mask.
            denoising_queries: Denoising queries, which are prepended to the selected ones.
            attention_mask: The decoder's self-attention mask. By default nothing is masked.
        """
        config = self.config
        image_tokens, positions, levels = FeaturePyramid(config, self.dtype, name="pyramid")(
            feature_maps, image
        )
        levels = dataclasses.replace(levels, padding_length=get_padding_length(len(image_tokens)))
        image_tokens, positions = (
            pad_axis(x, levels.padding_length).astype(self.dtype) for x in (image_tokens, positions)
        )
        encoder = stack_layers(EncoderLayer, config.encoder_layers, recompute=self.recompute)(
            config, self.dtype, name="encoder"
        )
        context = EncoderContext(
            levels=levels,
            image_mask=levels.valid_mask,
            image_positions=positions,
            reference_points=levels.centers,
            text_mask=prompt.valid_mask,
            text_positions=compute_sine_encoding(prompt.positions, config.embed_dim, 10_000),
            phrase_mask=build_phrase_mask(prompt.phrase_ids),
        )
        (image_tokens, text), _ = encoder((image_tokens, text), context)
        selection = QuerySelection(config, name="selection")(image_tokens, text, levels, prompt.valid_mask)

        content_queries = self.param(
            "query_contents", nn.initializers.normal(1.0), (config.num_queries, config.embed_dim)
        )
        queries = Queries(content_queries, jax.lax.stop_gradient(selection.boxes))
        if denoising_queries is not None:
            queries = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), denoising_queries, queries)
        if attention_mask is None:
            attention_mask = jnp.ones((1, 1), bool)
        memory = EncoderMemory(
            image_tokens=image_tokens,
            image_keys=image_tokens + positions,
            levels=levels,
            text=text.astype(self.dtype),
            text_mask=prompt.valid_mask,
        )
        queries, relations = Decoder(config, self.dtype, self.recompute, name="decoder")(
            queries, attention_mask, memory
        )
        return GroundingDinoOutput(
            text,
            selection,
            queries=jax.tree.map(lambda x: x[:, -config.num_queries :], queries),
            relations=relations,
            denoising_queries=jax.tree.map(lambda x: x[:, : -config.num_queries], queries),
        )
