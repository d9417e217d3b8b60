"""Samples pairs of ground-truth boxes, and computes their predicate losses.

A positive pair has an annotated relation, and a negative pair has none.

A text head scores predicates against their text embeddings, and so has an open vocabulary.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.models.inputs import PADDING, Prompt

_MIN_PROBABILITY = 1e-5


class SampledPairs(NamedTuple):
    """The pairs that an image is trained on. The `stages` axis has one entry per supervised decoder layer.

    Attributes:
        subjects: The index of the subject among the ground-truth boxes.
        objects: The index of the object.
        predicates: An index into the prompt's predicates, or PADDING for a negative pair.
        valid_mask: False for padding.
    """

    subjects: Int[Array, "*stages pairs"]
    objects: Int[Array, "*stages pairs"]
    predicates: Int[Array, "*stages pairs"]
    valid_mask: Bool[Array, "*stages pairs"]

    @property
    def negative_mask(self) -> Bool[Array, "*stages pairs"]:
        return self.valid_mask & (self.predicates == PADDING)


def compute_pair_capacity(config: LossConfig, max_box_count: int, max_edge_count: int) -> int:
    """Returns the maximum number of sampled pairs for `config`, `max_box_count` and `max_edge_count`."""
    max_negative_count = max(1, config.negatives_per_edge * max_edge_count)
    return min(max_box_count**2, max(config.pairs_per_image, max_edge_count + max_negative_count))


def sample_pairs(
    config: LossConfig,
    edges: Int[Array, "boxes boxes"],
    box_mask: Bool[Array, "boxes"],
    negative_scores: Float[Array, "boxes boxes"],
    pair_capacity: int,
) -> SampledPairs:
    """Returns all positive pairs of one image, followed by its highest-scoring negative pairs.

    Args:
        config: Sets the number of negative pairs.
        edges: The predicate index of each [subject, object] pair, or PADDING.
        box_mask: False for padding boxes.
        negative_scores: Ranks the negative pairs. Uniform random scores give a uniform sample.
        pair_capacity: The padded number of pairs.
    """
    priorities = jnp.where(
        edges != PADDING, jnp.inf, jnp.where(_find_negative_pairs(edges, box_mask), negative_scores, -jnp.inf)
    )
    subjects, objects = jnp.divmod(jax.lax.top_k(priorities.ravel(), pair_capacity)[1], len(edges))
    valid_mask = jnp.arange(pair_capacity) < count_sampled_pairs(config, edges, box_mask)
    return SampledPairs(subjects, objects, edges[subjects, objects], valid_mask)


def count_sampled_pairs(
    config: LossConfig, edges: Int[Array, "boxes boxes"], box_mask: Bool[Array, "boxes"]
) -> Int[Array, ""]:
    """Returns the number of valid pairs that `sample_pairs` selects for `config`, `edges` and `box_mask`."""
    positive_count = (edges != PADDING).sum()
    requested_negative_count = jnp.maximum(
        config.pairs_per_image - positive_count, config.negatives_per_edge * positive_count
    ).clip(1)
    negative_count = jnp.minimum(requested_negative_count, _find_negative_pairs(edges, box_mask).sum())
    return jnp.where(positive_count > 0, positive_count + negative_count, 0)


def _find_negative_pairs(
    edges: Int[Array, "boxes boxes"], box_mask: Bool[Array, "boxes"]
) -> Bool[Array, "boxes boxes"]:
    return box_mask[:, None] & box_mask & (edges == PADDING) & ~jnp.eye(len(edges), dtype=bool)


def compute_text_edge_loss(
    logits: Float[Array, "pairs tokens"],
    pairs: SampledPairs,
    predicate_tokens: Bool[Array, "predicates tokens"],
    negative_labels: Float[Array, "*#pairs_and_tokens"],
    token_mask: Bool[Array, "tokens"],
    label_scale: Float[Array, "pairs 1"] | float = 1.0,
) -> Float[Array, "pairs"]:
    """Returns the focal loss of each pair under the text head.

    Args:
        logits: The logit of each pair for each prompt token.
        pairs: The sampled pairs. The label of a positive pair is 1 on its predicate's tokens, and else 0.
        predicate_tokens: The tokens of each predicate.
        negative_labels: The labels of negative pairs: 0, or the teacher's soft labels.
        token_mask: The tokens that contribute to the loss.
        label_scale: Multiplies each pair's labels.
    """
    labels = jnp.where(pairs.negative_mask[:, None], negative_labels, predicate_tokens[pairs.predicates])
    return _compute_focal_loss(logits, labels, token_mask, label_scale)


def compute_classifier_edge_loss(
    logits: Float[Array, "pairs classes"], pairs: SampledPairs, prompt: Prompt, use_softmax: bool
) -> Float[Array, "pairs"]:
    """Returns the loss of each pair under a closed-set head.

    Args:
        logits: The logit of each pair for each class. Class 0 means no relation.
        pairs: The sampled pairs.
        prompt: Provides the class of each predicate.
        use_softmax: Whether to use softmax cross-entropy instead of the sigmoid focal loss.
    """
    labels = jnp.where(pairs.negative_mask, 0, prompt.predicate_labels[pairs.predicates])
    if use_softmax:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return _compute_focal_loss(logits, jax.nn.one_hot(labels, logits.shape[-1]), jnp.array([True]))


def _compute_focal_loss(
    logits: Float[Array, "pairs columns"],
    labels: Float[Array, "pairs columns"],
    column_mask: Bool[Array, "#columns"],
    label_scale: Float[Array, "pairs 1"] | float = 1.0,
) -> Float[Array, "pairs"]:
    """Returns the focal loss with gamma 2 and no alpha, divided by each pair's number of positive labels."""
    positive_counts = jnp.sum((labels > 0.5) & column_mask, axis=1)
    labels = labels * label_scale
    probabilities = jax.nn.sigmoid(logits).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    positive_losses = -labels * (1 - probabilities) ** 2 * jnp.log(probabilities)
    losses = positive_losses - (1 - labels) * probabilities**2 * jnp.log1p(-probabilities)
    return jnp.sum(losses, axis=1, where=column_mask) / positive_counts.clip(1)
