"""Ranks pairs of detections with fixed shapes, for any detector and relation scorer."""

import dataclasses
from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.detectors.detections import Detections

# A predicate above this score is evidence that a low-scoring detection is correct, as in "holding phone".
_HIGH_PREDICATE_SCORE = 0.4
_MAX_EXEMPT_PAIRS_PER_SUBJECT = 2


@flax.struct.dataclass
class RankedPairs:
    """Ordered pairs of detections, in descending order of their best triplet score."""

    subject_indices: Int[Array, "pairs"]
    object_indices: Int[Array, "pairs"]
    scores: Float[Array, "pairs predicates"]  # triplet scores, which include both detection scores
    valid_mask: Bool[Array, "pairs"]

    def factorize_top_scores(
        self, detections: Detections
    ) -> tuple[Float[Array, "2 pairs"], Float[Array, "pairs"]]:
        """Returns the two scores in `detections`, and the predicate's score, of each pair's best triplet."""
        detection_scores = detections.scores[jnp.stack([self.subject_indices, self.object_indices])]
        return detection_scores, self.scores.max(axis=1) / (detection_scores.prod(axis=0) + 1e-30)

    def apply_filter(self, keep_mask: Bool[Array, "pairs"]) -> Self:
        """Masks out the pairs where `keep_mask` is False, except the top-ranked pair."""
        is_top_pair = jnp.arange(len(keep_mask)) == 0
        return dataclasses.replace(self, valid_mask=self.valid_mask & (keep_mask | is_top_pair))


def select_top_pairs(
    detections: Detections,
    predicate_scores: Float[Array, "detections detections predicates"],
    pair_count: int,
    *,
    allow_same_query: bool = False,
) -> RankedPairs:
    """Returns the pairs with the highest product of subject, predicate and object scores.

    Args:
        detections: One image's detections.
        predicate_scores: Indexed by subject, object and predicate.
        pair_count: The maximum number of pairs.
        allow_same_query: Whether a pair may be one box detected as two classes.
    """
    capacity = len(detections.valid_mask)
    box_ids = jnp.arange(capacity) if allow_same_query else detections.query_indices
    pair_mask = detections.valid_mask[:, None] & detections.valid_mask & (box_ids[:, None] != box_ids)
    detection_scores = detections.scores[:, None] * detections.scores
    pair_scores = jnp.where(pair_mask, predicate_scores.max(axis=-1) * detection_scores, -1)
    _, flat_indices = jax.lax.top_k(pair_scores.ravel(), min(pair_count, pair_scores.size))
    indices = jnp.divmod(flat_indices, capacity)
    triplet_scores = predicate_scores[indices] * detection_scores[indices][:, None]
    return RankedPairs(*indices, scores=triplet_scores, valid_mask=pair_mask[indices])


def prune_low_score_detections(pairs: RankedPairs, detections: Detections, min_score: float) -> RankedPairs:
    """Masks out each pair that has a low-scoring detection, unless the pair has a high-scoring predicate.

    That exception applies to at most `_MAX_EXEMPT_PAIRS_PER_SUBJECT` pairs of each subject. The top-ranked
    pair is never masked out.

    Args:
        pairs: The ranked pairs.
        detections: The detections that `pairs` indexes.
        min_score: The score below which a detection is low-scoring. It may be a JAX tracer.
    """
    detection_scores, predicate_scores = pairs.factorize_top_scores(detections)
    has_high_predicate_score = predicate_scores > _HIGH_PREDICATE_SCORE
    is_same_subject = pairs.subject_indices[:, None] == pairs.subject_indices
    higher_ranked_counts = jnp.tril(is_same_subject & has_high_predicate_score, k=-1).sum(axis=1)
    is_exempt = has_high_predicate_score & (higher_ranked_counts < _MAX_EXEMPT_PAIRS_PER_SUBJECT)
    return pairs.apply_filter((detection_scores.min(axis=0) >= min_score) | is_exempt)


def prune_to_spanning_forest(pairs: RankedPairs, detections: Detections, enabled: bool) -> RankedPairs:
    """Masks out each pair whose detections are connected by higher-ranked pairs (Kruskal's algorithm).

    Args:
        pairs: The ranked pairs.
        detections: The detections that `pairs` indexes.
        enabled: If false, `pairs` is unchanged. It may be a JAX tracer.
    """

    def add_pair(component_ids: Array, pair: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        subject_index, object_index, is_valid = pair
        subject_id, object_id = component_ids[subject_index], component_ids[object_index]
        merges_components = is_valid & (subject_id != object_id)
        is_relabeled = merges_components & (component_ids == object_id)
        return jnp.where(is_relabeled, subject_id, component_ids), merges_components

    def compute_forest_mask() -> Array:
        rows = pairs.subject_indices, pairs.object_indices, pairs.valid_mask
        return jax.lax.scan(add_pair, jnp.arange(len(detections.valid_mask)), rows)[1]

    valid_mask = jax.lax.cond(enabled, compute_forest_mask, lambda: pairs.valid_mask)
    return dataclasses.replace(pairs, valid_mask=valid_mask)
