"""DPA-SGG's global and local losses. Equation numbers are the paper's.

A text scene is a generated description of an image, with its triplets. A chunk is a fixed-length token
sequence into which several prompts are packed (`models.text_packing`).
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ovsgg_jax.methods.dpa.network import compute_local_log_probabilities, compute_log_probabilities
from ovsgg_jax.models.clip import TextEncoderConfig
from ovsgg_jax.models.inputs import PADDING
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.text_packing import PackedChunks, encode_chunks
from ovsgg_jax.training.step import Metrics

HINGE_SCALE = 4  # multiplies the cosines in the global loss, as in TaI-DPT (Guo et al., 2023)


class DpaExample(NamedTuple):
    """One image or text scene (equations 8 and 13), or a batch if every array has a leading batch axis.

    An axis of size 2 contains the subject and then the object.

    Attributes:
        global_embedding: The embedding of the full image, or of the scene's text.
        local_embeddings: The embeddings of each triplet's two crops or descriptions.
        labels: Each triplet's predicate index, or PADDING.
        positive_mask: The predicates that occur in the example.
        candidate_mask: The predicates that the softmaxes range over.
        global_prompt_indices: Indices into the embeddings of `DpaBatch.prompts`.
        local_prompt_indices: Indices into the same embeddings.
    """

    global_embedding: Float[Array, "embed_dim"]
    local_embeddings: Float[Array, "triplets 2 embed_dim"]
    labels: Int[Array, "triplets"]
    positive_mask: Bool[Array, "predicates"]
    candidate_mask: Bool[Array, "predicates"]
    global_prompt_indices: Int[Array, "predicates"]
    local_prompt_indices: Int[Array, "triplets 2 predicates"]


class DpaBatch(NamedTuple):
    """Stacked examples, and the distinct prompts that they index.

    The arrays of `prompts` have the leading axes [chunks, microbatches]. The first is sharded over the
    devices, and the microbatches are encoded one after another.
    """

    examples: DpaExample
    prompts: PackedChunks


@dataclasses.dataclass(frozen=True)
class DpaLoss:
    """The loss function of a DPA-SGG run.

    Attributes:
        text_config: The config of the frozen text encoder.
        temperature: The softmax temperature τ.
        literal_global: Whether to use equation 14 as printed.
        literal_local: Whether to use equation 15 as printed.
        dtype: The compute dtype of the text encoder.
    """

    text_config: TextEncoderConfig
    temperature: float
    literal_global: bool = False
    literal_local: bool = False
    dtype: DTypeLike = jnp.float32

    def __call__(
        self, params: Params, text_encoder_params: Params, batch: DpaBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """Returns the total loss of `batch` (equation 16) and its two terms, per triplet."""
        examples = batch.examples
        prompts = self._encode_prompts(params["prefixes"], text_encoder_params, batch.prompts)
        triplet_count = (examples.labels != PADDING).sum()
        global_cosines = jnp.einsum(
            "be,bpe->bp", examples.global_embedding, prompts[examples.global_prompt_indices]
        )
        local_cosines = jnp.einsum(
            "btse,btspe->btsp", examples.local_embeddings, prompts[examples.local_prompt_indices]
        )
        terms = {
            "global": self._compute_global_loss(global_cosines, examples) / triplet_count,
            "local": self._compute_local_loss(local_cosines, examples) / triplet_count,
        }
        return terms["global"] + terms["local"], terms

    def _compute_global_loss(
        self, cosines: Float[Array, "batch predicates"], examples: DpaExample
    ) -> Float[Array, ""]:
        """The ranking loss of equation 14. As printed, it compares probabilities, so no hinge is ever 0."""
        if self.literal_global:
            scores = jnp.exp(compute_log_probabilities(cosines, self.temperature, examples.candidate_mask))
        else:
            scores = HINGE_SCALE * cosines
        negative_mask = examples.candidate_mask & ~examples.positive_mask
        hinge_losses = jax.nn.relu(1 + scores[:, None, :] - scores[:, :, None])
        return jnp.sum(hinge_losses, where=examples.positive_mask[:, :, None] & negative_mask[:, None, :])

    def _compute_local_loss(
        self, cosines: Float[Array, "batch triplets 2 predicates"], examples: DpaExample
    ) -> Float[Array, ""]:
        """The cross-entropy of equation 15. As printed, it applies a second softmax to probabilities."""
        candidate_mask = examples.candidate_mask[:, None]
        log_probabilities = compute_log_probabilities(cosines, self.temperature, candidate_mask[:, None])
        log_scores = compute_local_log_probabilities(log_probabilities[:, :, 0], log_probabilities[:, :, 1])
        if self.literal_local:
            log_scores = compute_log_probabilities(2 * jnp.exp(log_scores), 1, candidate_mask)
        return -jnp.sum(log_scores, where=examples.labels[..., None] == jnp.arange(cosines.shape[-1]))

    def _encode_prompts(
        self,
        prefixes: Float[Array, "3 prefix_length token_dim"],
        encoder_params: Params,
        prompts: PackedChunks,
    ) -> Float[Array, "prompts embed_dim"]:
        """Encodes `prompts`. Batches are padded to the largest microbatch count; empty ones are skipped."""

        def encode_microbatch(chunks: PackedChunks) -> Float[Array, "chunks texts embed_dim"]:
            prefix_tokens = jax.lax.collapse(prefixes, 0, 2)
            return encode_chunks(self.text_config, encoder_params, chunks, prefix_tokens, self.dtype)

        def skip_microbatch(chunks: PackedChunks) -> Float[Array, "chunks texts embed_dim"]:
            return jnp.zeros((*chunks.output_indices.shape, self.text_config.projection_dim))

        def encode_if_nonempty(chunks: PackedChunks) -> Float[Array, "chunks texts embed_dim"]:
            return jax.lax.cond(
                (chunks.output_indices >= 0).any(), encode_microbatch, skip_microbatch, chunks
            )

        microbatches = jax.tree.map(lambda array: array.swapaxes(0, 1), prompts)
        if len(microbatches.ids) == 1:
            return jax.lax.collapse(
                encode_microbatch(jax.tree.map(lambda array: array[0], microbatches)), 0, 2
            )
        # Rematerialize each microbatch, so that memory does not grow with the number of prompts.
        embeddings = jax.lax.map(jax.checkpoint(encode_if_nonempty, prevent_cse=False), microbatches)
        return jax.lax.collapse(embeddings, 0, 3)
