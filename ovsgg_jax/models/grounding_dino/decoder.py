"""The decoder: object queries refine their boxes, and relation queries pool the entire image."""

import functools
from collections.abc import Callable

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.grounding_dino.deformable_attention import DeformableAttention, ValueProjection
from ovsgg_jax.models.grounding_dino.pyramid import LevelGeometry
from ovsgg_jax.models.grounding_dino.selection import build_box_head
from ovsgg_jax.models.layers import (
    MASK_VALUE,
    Attention,
    Dense,
    DenseWeights,
    LayerNorm,
    Mlp,
    OutputDense,
    StackedAttention,
    compute_einsum,
    make_pure_function,
    stack_layers,
)
from ovsgg_jax.ops.barriers import materialize
from ovsgg_jax.ops.boxes import compute_inverse_sigmoid
from ovsgg_jax.ops.padding import get_padding_length, pad_axis
from ovsgg_jax.ops.positions import compute_sine_encoding


@flax.struct.dataclass
class EncoderMemory:
    """The encoder's output, to which the decoder attends."""

    image_tokens: Float[Array, "image_tokens dim"]
    image_keys: Float[Array, "image_tokens dim"]  # the image tokens plus their position encodings
    levels: LevelGeometry
    text: Float[Array, "tokens dim"]
    text_mask: Bool[Array, "tokens"]  # False for padding


@flax.struct.dataclass
class Queries:
    """Object queries: DINO's content queries and their anchor boxes."""

    contents: Float[Array, "*layers queries dim"]
    boxes: Float[Array, "*layers queries 4"]  # normalized cxcywh


class RelationAttention(nn.Module):
    """Attention from the relation queries to all image tokens.

    There are few queries, so the key and value projections are applied on the query side of each einsum.
    """

    num_heads: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, queries: Float[Array, "relation_queries dim"], memory: EncoderMemory
    ) -> Float[Array, "relation_queries dim"]:
        (num_queries, embed_dim), num_heads = queries.shape, self.num_heads
        einsum = functools.partial(compute_einsum, dtype=self.dtype)
        queries = Dense(embed_dim, dtype=self.dtype, name="query")(queries).reshape(
            num_queries, num_heads, -1
        )
        key_kernel, _ = DenseWeights(embed_dim, embed_dim, name="key")()  # The bias cancels in the softmax.
        value_kernel, value_bias = DenseWeights(embed_dim, embed_dim, name="value")()

        projected_queries = einsum(
            "rhc,whc->rhw", queries * queries.shape[-1] ** -0.5, key_kernel.reshape(embed_dim, num_heads, -1)
        )
        scores = einsum("rhw,nw->rhn", projected_queries, memory.image_keys)
        weights = jax.nn.softmax(jnp.where(memory.levels.valid_mask, scores, MASK_VALUE))
        pooled_tokens = einsum("rhn,nw->rhw", weights, memory.image_tokens)
        outputs = einsum("rhw,whc->rhc", pooled_tokens, value_kernel.reshape(embed_dim, num_heads, -1))
        return OutputDense(embed_dim, dtype=self.dtype, name="out")(
            outputs.reshape(num_queries, embed_dim) + value_bias
        )


class DecoderLayer(nn.Module):
    """Self-attention, text and image cross-attention, an MLP, and one step of box refinement.

    Its sequence consists of the object queries, the relation queries and any padding. The object queries do
    not depend on the relation queries' image attention and MLP, which are therefore a separate method.

    Attributes:
        config: The hyperparameters.
        dtype: The dtype of the matmuls.
        object_count: The number of object queries, including those for denoising.
        embed_boxes: Maps boxes to position embeddings. All layers share its parameters.
        refine_boxes: Maps query contents and boxes to refined boxes. All layers share its parameters.
    """

    config: DetectorConfig
    dtype: DTypeLike
    object_count: int
    embed_boxes: Callable[[Array], Array]
    refine_boxes: Callable[[Array, Array], Array]

    def setup(self) -> None:
        config, dtype = self.config, self.dtype
        self.self_attention, self.self_norm = StackedAttention(config.num_heads, dtype), LayerNorm()
        self.text_attention, self.text_norm = Attention(config.num_heads, dtype), LayerNorm()
        self.values = ValueProjection(config, dtype)
        self.image_attention, self.image_norm = DeformableAttention(config, dtype), LayerNorm()
        self.relation_attention, self.relation_norm = RelationAttention(config.num_heads, dtype), LayerNorm()
        self.mlp, self.mlp_norm = Mlp((config.mlp_dim, config.embed_dim), dtype=dtype), LayerNorm()

    def __call__(
        self,
        sequence: Queries,
        relation_contents: Float[Array, "sequence dim"],
        relation_positions: Float[Array, "sequence dim"],
        attention_mask: Bool[Array, "#sequence #sequence"],
        memory: EncoderMemory,
    ) -> tuple[Queries, Queries]:
        """Returns the refined sequence, and a copy with the input of `update_relations` in its relation rows.

        Args:
            sequence: The previous layer's output. Only its object queries affect the results.
            relation_contents: The learned relation queries, in their rows of the sequence.
            relation_positions: Their position embeddings, likewise.
            attention_mask: The self-attention mask.
            memory: The encoder's output.
        """
        boxes = jax.lax.stop_gradient(sequence.boxes)
        # Every layer starts from the learned relation queries, not from the previous layer's output.
        is_object = np.arange(len(boxes))[:, None] < self.object_count
        x = jnp.where(is_object, sequence.contents, relation_contents)
        positions = jnp.where(is_object, self.embed_boxes(boxes), relation_positions)

        x = self.self_norm(x + self.self_attention(x + positions, x + positions, x, attention_mask))
        x += self.text_attention(x + positions, memory.text, memory.text, memory.text_mask)
        x = attended_contents = materialize(self.text_norm(x))
        x += self.image_attention(x + positions, boxes, self.values(memory.image_tokens), memory.levels)
        x = self._apply_mlp(self.image_norm(x))
        boxes = self.refine_boxes(x, boxes)
        return Queries(x, boxes), Queries(jnp.where(is_object, x, attended_contents), boxes)

    def update_relations(
        self,
        relations: Float[Array, "relation_queries dim"],
        positions: Float[Array, "relation_queries dim"],
        memory: EncoderMemory,
    ) -> Float[Array, "relation_queries dim"]:
        """Updates `relations` by cross-attention to `memory`, and then by the MLP.

        `positions` are their position embeddings.
        """
        relations += self.relation_attention(relations + positions, memory)
        return self._apply_mlp(self.relation_norm(relations))

    def _apply_mlp(self, x: Float[Array, "queries dim"]) -> Float[Array, "queries dim"]:
        return self.mlp_norm(x + self.mlp(x))


class Decoder(nn.Module):
    """The stack of decoder layers, and the heads that they share."""

    config: DetectorConfig
    dtype: DTypeLike
    recompute: bool  # whether to use gradient checkpointing

    @nn.compact
    def __call__(
        self, queries: Queries, attention_mask: Bool[Array, "#sequence #sequence"], memory: EncoderMemory
    ) -> tuple[Queries, Float[Array, "layers relation_queries dim"]]:
        """Returns the object queries and the relation queries after every layer.

        Args:
            queries: The initial object queries.
            attention_mask: The self-attention mask over the object queries and then the relation queries.
            memory: The encoder's output.
        """
        config, embed_dim = self.config, self.config.embed_dim
        position_head = make_pure_function(
            # "code_head" is the stored name of the MLP from sine encodings to position embeddings.
            Mlp((embed_dim, embed_dim), name="code_head"),
            jnp.zeros(2 * embed_dim),
        )
        box_head = make_pure_function(build_box_head(embed_dim, "box_head"), queries.contents)
        # The fraction of each axis that is not padding, as in Deformable DETR.
        valid_ratios = jnp.tile(memory.levels.sizes[0] / memory.levels.extents[0], 2)

        def embed_boxes(boxes: Array) -> Array:
            boxes_cycxwh = (boxes * valid_ratios)[:, [1, 0, 2, 3]]
            encodings = compute_sine_encoding(boxes_cycxwh, embed_dim // 2, 10_000)
            return position_head(encodings.reshape(len(boxes), -1))

        def refine_boxes(states: Array, boxes: Array) -> Array:
            offsets = materialize(box_head(states))
            return jax.nn.sigmoid(offsets + compute_inverse_sigmoid(boxes, config.logit_epsilon))

        shape = (config.relation_queries, 2 * embed_dim)
        relation_queries = (
            self.param("relation_queries", nn.initializers.normal(1.0), shape)
            if config.relation_queries
            else jnp.zeros(shape)
        )
        object_count = len(queries.boxes)
        unpadded_length = object_count + config.relation_queries
        padding_length = get_padding_length(unpadded_length)
        sequence = jax.tree.map(lambda x: pad_axis(x, config.relation_queries + padding_length), queries)
        relation_rows = jnp.pad(relation_queries, [(object_count, padding_length), (0, 0)])
        if padding_length:
            row_count = len(attention_mask)  # A mask that all queries share remains one row.
            attention_mask = jnp.broadcast_to(attention_mask, (row_count, unpadded_length))
            attention_mask = jnp.pad(
                attention_mask, [(0, padding_length * (row_count > 1)), (0, padding_length)]
            )

        # `__call__` runs the layers in sequence, and `update_relations` runs them all at once.
        layers = nn.vmap(
            stack_layers(DecoderLayer, config.decoder_layers, recompute=self.recompute),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=(0, None, None),
            methods=["update_relations"],
        )(config, self.dtype, object_count, embed_boxes, refine_boxes, name="layers")
        _, outputs = layers(sequence, *jnp.split(relation_rows, 2, axis=1), attention_mask, memory)
        refined_queries = jax.tree.map(lambda rows: rows[:, :object_count], outputs)
        relations = outputs.contents[:, object_count:unpadded_length]
        if config.relation_queries:
            relations = layers.update_relations(relations, relation_queries[:, embed_dim:], memory)

        # Output boxes are predicted from the normalized states, and backpropagate into the previous layer's
        # boxes (DINO's "look forward twice").
        states = LayerNorm(name="norm")(refined_queries.contents)
        reference_boxes = jnp.concatenate([queries.boxes[None], refined_queries.boxes[:-1]])
        return Queries(states, refine_boxes(states, reference_boxes)), relations
