"""Contrastive denoising (Zhang et al., 2023): extra decoder queries made from noised ground-truth boxes.

The queries form groups. A group has a positive query for each box, with a small shift that the decoder must
undo, and then a negative query, with a large shift, that it must reject. The group size depends only on the
image's own box count, so the loss of an image does not depend on its batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.inputs import PADDING, Prompt, Targets
from ovsgg_jax.models.ovsgtr import DENOISING_LABELS, DenoisingQueries
from ovsgg_jax.ops.boxes import convert_cxcywh_to_xyxy, convert_xyxy_to_cxcywh

_LABEL_NOISE_PROBABILITY = 0.25


class DenoisingAssignment(NamedTuple):
    """The group, source box and target of each entry in the fixed-size array of denoising queries.

    Attributes:
        group_count: The number of complete groups.
        group_indices: The group of each query.
        source_indices: The ground-truth box from which each query is made.
        is_negative: Whether the query gets the large shift.
        target_indices: The ground-truth box that the query must predict, or PADDING for none.
        valid_mask: False for the padding after the last complete group.
    """

    group_count: Int[Array, ""]
    group_indices: Int[Array, "queries"]
    source_indices: Int[Array, "queries"]
    is_negative: Bool[Array, "queries"]
    target_indices: Int[Array, "queries"]
    valid_mask: Bool[Array, "queries"]


def assign_denoising_queries(
    targets: Targets, positive_count: int, follow_published_code: bool
) -> DenoisingAssignment:
    """Divides the denoising queries of one image into groups.

    Args:
        targets: The image's ground-truth boxes.
        positive_count: The maximum number of positive queries, unless one group needs more.
        follow_published_code: Whether to follow the authors' code, in which the last box is never a target.
    """
    box_count = jnp.maximum(targets.box_count, 1)
    group_count = jnp.maximum(positive_count // box_count, 1)
    query_count = 2 * max(positive_count, len(targets.class_indices))
    group_indices, offsets = jnp.divmod(jnp.arange(query_count), 2 * box_count)
    source_indices, is_negative = offsets % box_count, offsets >= box_count
    valid_mask = (group_indices < group_count) & (targets.box_count > 0)
    has_target = valid_mask & ~is_negative
    if follow_published_code:
        has_target &= source_indices < box_count - 1
    target_indices = jnp.where(has_target, source_indices, PADDING)
    return DenoisingAssignment(
        group_count, group_indices, source_indices, is_negative, target_indices, valid_mask
    )


def build_noised_queries(
    assignment: DenoisingAssignment,
    targets: Targets,
    prompt: Prompt,
    config: DetectorConfig,
    follow_published_code: bool,
    key: PRNGKeyArray,
) -> DenoisingQueries:
    """Returns the noised labels and boxes of one image, with the decoder's attention mask.

    Args:
        assignment: The result of `assign_denoising_queries`.
        targets: The image's ground-truth boxes.
        prompt: Provides the label of each object class.
        config: The detector's config.
        follow_published_code: As in `build_attention_mask`.
        key: The random key for the noise.
    """
    replace_key, label_key, distance_key, sign_key = jax.random.split(key, 4)
    source_indices = assignment.source_indices
    labels = jnp.where(
        jax.random.bernoulli(replace_key, _LABEL_NOISE_PROBABILITY, source_indices.shape),
        jax.random.randint(label_key, source_indices.shape, 0, DENOISING_LABELS),
        prompt.object_labels[targets.class_indices[source_indices]] % DENOISING_LABELS,
    )
    boxes = targets.boxes[source_indices]
    distances = jax.random.uniform(distance_key, boxes.shape) + assignment.is_negative[:, None]
    shifts = jax.random.rademacher(sign_key, boxes.shape) * distances * jnp.tile(boxes[:, 2:], 2) / 2
    noised_boxes = convert_xyxy_to_cxcywh((convert_cxcywh_to_xyxy(boxes) + shifts).clip(0, 1))
    # This equals the authors' round trip through a clamped logit and a sigmoid.
    epsilon = config.logit_epsilon
    noised_boxes = noised_boxes.clip(epsilon) / (
        noised_boxes.clip(epsilon) + (1 - noised_boxes).clip(epsilon)
    )
    return DenoisingQueries(
        labels, noised_boxes, build_attention_mask(assignment, config, follow_published_code)
    )


def build_attention_mask(
    assignment: DenoisingAssignment, config: DetectorConfig, follow_published_code: bool
) -> Bool[Array, "sequence sequence"]:
    """Returns the decoder's self-attention mask over the denoising, object and relation queries, in order.

    All queries attend to the object and relation queries. Only its own group attends to a denoising query.

    Args:
        assignment: The result of `assign_denoising_queries`.
        config: Provides the numbers of object and relation queries.
        follow_published_code: Whether to follow the authors' code, in which a relation query attends to the
            denoising queries and not to itself, unlike at inference.
    """
    regular_query_count = config.num_queries + config.relation_queries
    group_indices = jnp.concatenate([assignment.group_indices, jnp.full(regular_query_count, PADDING)])
    attention_mask = (group_indices == PADDING) | (group_indices[:, None] == group_indices)
    if not follow_published_code:
        return attention_mask
    positions = jnp.arange(len(group_indices))
    is_relation_query = positions >= len(group_indices) - config.relation_queries
    valid_mask = jnp.concatenate([assignment.valid_mask, jnp.ones(regular_query_count, bool)])
    return jnp.where(
        is_relation_query[:, None], valid_mask & (positions[:, None] != positions), attention_mask
    )
