"""The layout scorer's loss: whether each pair has any relation (relatedness), and if so, which predicate.

The layout scorer predicts relations from class names and boxes, without pixels. A phrase is a predicate's
canonical form: a verb and a preposition.
"""

import dataclasses
import math
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ovsgg_jax.methods.layout.batches import UNRELATED, PairBatch
from ovsgg_jax.methods.layout.network import LayoutScorer, encode_phrases
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.step import Metrics

_PHRASE_WORD_NOISE = 0.3  # standard deviation added to the embeddings of verbs and prepositions
_INT8_STDDEV = 73.9  # of the uniform distribution over all int8 values


@flax.struct.dataclass
class LayoutConstants:
    """The lookup tables of `LayoutTrainingData` that the loss reads on the device."""

    name_embeddings: Float[Array, "names name_dim"]
    word_embeddings: Float[Array, "words name_dim"]
    phrase_word_indices: Int[Array, "phrases 2"]
    word_synonym_indices: Int[Array, "words max_synonyms"]
    log_frequencies: Float[Array, "datasets phrases"]


@dataclasses.dataclass(frozen=True)
class LayoutLoss:
    """The loss function of a layout run.

    Attributes:
        scorer: The network to train.
        name_noise: The standard deviation of the noise added to object name embeddings.
        synonym_probability: The probability of replacing a verb or preposition by a synonym.
    """

    scorer: LayoutScorer
    name_noise: float
    synonym_probability: float

    def __call__(
        self, params: Params, constants: LayoutConstants, batch: PairBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        """Returns the total loss of `batch` and its two terms, divided by the number of related pairs."""
        name_key, phrase_key, dropout_key = jax.random.split(key, 3)
        names = constants.name_embeddings[batch.name_indices]
        names += self.name_noise * sample_uniform_noise(name_key, names.shape)
        inputs = names[:, 0], batch.boxes_xyxy[:, 0], names[:, 1], batch.boxes_xyxy[:, 1], batch.aspect_ratios
        outputs: Any = self.scorer.apply(
            {"params": params}, *inputs, method=LayoutScorer.encode_pairs, rngs={"dropout": dropout_key}
        )
        relatedness_logits, queries = outputs

        # Adding each dataset's log frequencies (logit adjustment) makes the network learn a quantity that is
        # equal in all datasets: the ratio of a predicate's probability for this pair to its frequency.
        logits = queries @ self._sample_phrase_embeddings(params, constants, phrase_key).T
        logits += constants.log_frequencies[batch.dataset_indices]
        related_mask = batch.labels != UNRELATED
        predicate_losses = optax.softmax_cross_entropy_with_integer_labels(
            logits, jnp.maximum(batch.labels, 0)
        )
        relatedness_losses = optax.sigmoid_binary_cross_entropy(relatedness_logits, related_mask)
        related_count = related_mask.sum()
        terms = {
            "predicate": (predicate_losses * related_mask).sum() / related_count,
            "related": (relatedness_losses * batch.relatedness_weights).sum() / related_count,
        }
        return terms["predicate"] + terms["related"], terms

    def _sample_phrase_embeddings(
        self, params: Params, constants: LayoutConstants, key: PRNGKeyArray
    ) -> Float[Array, "phrases predicate_dim"]:
        """Encodes all phrases, with random synonyms and noise on their words."""
        column_key, replace_key, noise_key = jax.random.split(key, 3)
        word_indices, synonym_indices = constants.phrase_word_indices, constants.word_synonym_indices
        columns = jax.random.randint(column_key, word_indices.shape, 0, synonym_indices.shape[1])
        replace_mask = jax.random.bernoulli(replace_key, self.synonym_probability, word_indices.shape)
        word_indices = jnp.where(replace_mask, synonym_indices[word_indices, columns], word_indices)
        words = constants.word_embeddings[word_indices]
        nonempty_mask = words.any(axis=-1, keepdims=True)  # An absent verb or preposition stays zero.
        words += _PHRASE_WORD_NOISE * sample_uniform_noise(noise_key, words.shape) * nonempty_mask
        return encode_phrases(params["phrases"], words.reshape(len(word_indices), -1))


def sample_uniform_noise(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Samples uniform noise of `shape` from `key`, with mean 0 and variance 1.

    Each random 32-bit integer supplies four values. With one value each, sampling would dominate a step.
    """
    bits = jax.random.bits(key, (*shape[:-1], math.ceil(shape[-1] / 4)))
    values = jax.lax.bitcast_convert_type(bits, jnp.int8).reshape(*shape[:-1], -1)[..., : shape[-1]]
    return (values + 0.5) / _INT8_STDDEV
