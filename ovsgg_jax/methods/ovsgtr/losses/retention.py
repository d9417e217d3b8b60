"""The loss of a text head with distillation, for any detector.

Distillation makes the student retain the teacher's predicates. `LossConfig` defines its three forms, and
docs/guides/pretraining.md compares them.

The edge head is OvSGTR's relation classifier. A text head scores predicates against their text embeddings,
and so has an open vocabulary.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.methods.ovsgtr.losses.config import FOCAL_LOGIT_SCALE, LossConfig
from ovsgg_jax.methods.ovsgtr.losses.detection import LossSums
from ovsgg_jax.methods.ovsgtr.losses.edges import SampledPairs, compute_text_edge_loss
from ovsgg_jax.models.inputs import Prompt, average_name_tokens, build_phrase_mask


class EdgeOutput(NamedTuple):
    """The output of the student's or the teacher's edge head on the sampled pairs."""

    features: Float[Array, "pairs embed_dim"]
    logits: Float[Array, "pairs tokens"]


class PredicateTokens(NamedTuple):
    """How the columns of a text head's logits map to predicates.

    Attributes:
        name_mask: The tokens of each predicate's name.
        valid_mask: All tokens that are scored, including the separators between predicates.
        phrase_ids: Equal for the tokens of one name and the separator that follows it.
    """

    name_mask: Bool[Array, "predicates tokens"]
    valid_mask: Bool[Array, "tokens"]
    phrase_ids: Int[Array, "tokens"]

    @classmethod
    def from_prompt(cls, prompt: Prompt) -> Self:
        """Returns the mapping for a head that scores the tokens of `prompt`."""
        return cls(prompt.predicate_tokens, prompt.valid_mask & prompt.is_predicate, prompt.phrase_ids)

    @classmethod
    def from_predicate_count(cls, predicate_count: int) -> Self:
        """Returns the mapping for a head that has one logit for each of `predicate_count` predicates."""
        indices = jnp.arange(predicate_count)
        return cls(indices[:, None] == indices, jnp.ones(predicate_count, bool), indices)


def compute_text_head_sums(
    config: LossConfig,
    student: EdgeOutput,
    teacher: EdgeOutput | None,
    pairs: SampledPairs,
    tokens: PredicateTokens,
    annotated_predicate_count: int,
) -> LossSums:
    """Returns the "edge" loss and any "distill" or "retain" loss, summed over the pairs of one image.

    These are the losses on the annotations, on the teacher's features and on the teacher's scores.

    Args:
        config: Selects the form of distillation.
        student: The student's output.
        teacher: The teacher's output, or None to train without distillation.
        pairs: The sampled pairs.
        tokens: Maps the columns of the logits to predicates.
        annotated_predicate_count: With "scores" distillation, annotations supervise only this many leading
            predicates, and the teacher supervises the others.
    """
    sums, negative_labels, supervised_mask = {}, jnp.zeros(()), tokens.valid_mask
    label_scale: Float[Array, "pairs 1"] | float = 1.0
    if teacher is not None and config.distillation == "labels":
        negative_labels = jax.nn.sigmoid(2 * teacher.logits)
    elif teacher is not None and config.distillation == "features":
        sums["distill"] = compute_feature_distance(student.features, teacher.features, pairs)
    elif teacher is not None:
        teacher_tokens = tokens.name_mask[annotated_predicate_count:].any(axis=0)
        supervised_mask &= ~build_phrase_mask(tokens.phrase_ids).any(axis=1, where=teacher_tokens)
        # The teacher also supervises the annotated predicates of negative pairs, where a missing annotation
        # is a noisy label. Otherwise they would rank below all teacher predicates on such pairs.
        is_teacher_predicate = jnp.arange(len(tokens.name_mask)) >= annotated_predicate_count
        is_distilled = is_teacher_predicate | pairs.negative_mask[:, None]
        token_divergences = _compute_kl_divergence(student.logits, teacher.logits)
        divergences = average_name_tokens(token_divergences, tokens.name_mask)
        sums["retain"] = jnp.sum(divergences, where=is_distilled & pairs.valid_mask[:, None])
        if config.discount_labels:
            # A pair can have several true predicates, such as "ride" and "sit on", but evaluation keeps only
            # the top one. With a label of 1, the annotated predicate would always outrank the teacher's.
            teacher_logits = average_name_tokens(teacher.logits, tokens.name_mask)
            teacher_scores = jax.nn.sigmoid(FOCAL_LOGIT_SCALE * teacher_logits)
            label_scale = 1 - teacher_scores.max(axis=1, keepdims=True, initial=0, where=is_teacher_predicate)
    losses = compute_text_edge_loss(
        student.logits, pairs, tokens.name_mask, negative_labels, supervised_mask, label_scale
    )
    return sums | {"edge": jnp.sum(losses, where=pairs.valid_mask)}


def compute_feature_distance(
    student_features: Float[Array, "pairs embed_dim"],
    teacher_features: Float[Array, "pairs embed_dim"],
    pairs: SampledPairs,
) -> Float[Array, ""]:
    """Returns the paper's distillation loss: the features' L1 distance, summed over the negative `pairs`.

    `student_features` and `teacher_features` have one row for each of `pairs`.
    """
    return jnp.sum(jnp.abs(student_features - teacher_features).sum(axis=1), where=pairs.negative_mask)


def _compute_kl_divergence(
    student_logits: Float[Array, "*logits"], teacher_logits: Float[Array, "*logits"]
) -> Float[Array, "*logits"]:
    # The focal loss is unsuitable here: with a soft label, its minimum is not at the label.
    soft_labels = jax.nn.sigmoid(teacher_logits)
    cross_entropy = optax.sigmoid_binary_cross_entropy(student_logits, soft_labels)
    return cross_entropy - optax.sigmoid_binary_cross_entropy(teacher_logits, soft_labels)
