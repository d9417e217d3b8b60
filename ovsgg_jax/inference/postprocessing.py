"""Converts detections and ranked pairs to a `SceneGraph`, filtered by `OutputOptions`."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.detectors.detections import Detections, ScoreThresholds
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.inference.method import InputAnnotationKind
from ovsgg_jax.inference.ranking import RankedPairs
from ovsgg_jax.ops.padding import round_up

DEFAULT_TOP_K = 20
_PAIR_COUNT_MULTIPLE = 200
# Keyed by `InputAnnotationKind`: no annotations (SGDet), boxes (SGCls) or labeled boxes (PredCls).
_DEFAULT_MIN_RELATION_SCORES = {"nothing": 0.25, "boxes": 0.2, "objects": 0.1}
_DEFAULT_MIN_OBJECT_SCORE = 0.2
_DEFAULT_MIN_DETECTION_SCORE = 0.15


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """Which relations of the ranking to output. The field names are keys of graphs.settings.json.

    Attributes:
        top_k: The maximum number of relations.
        min_score: The minimum score of relations and objects, or None for the model's default thresholds
            and filters.
        predicates_per_pair: The maximum number of relations for one ordered pair of objects.
        fills_both_lists: Whether to also output the best predicate of the top `top_k` pairs, so that recall
            can be computed both with and without the graph constraint.
        distinct: Whether to drop duplicate detections even if `min_score` is set.
    """

    top_k: int = DEFAULT_TOP_K
    min_score: float | None = None
    predicates_per_pair: int = 1
    fills_both_lists: bool = False
    distinct: bool = False

    def __post_init__(self) -> None:
        for option, count in {"top-k": self.top_k, "predicates-per-pair": self.predicates_per_pair}.items():
            if not isinstance(count, int | np.integer) or count < 1:
                raise InputError(f"{option} must be an integer of at least 1, not {count!r}")
        if self.min_score is not None and not 0 <= self.min_score <= 1:
            raise InputError(f"min-score must be from 0 to 1, not {self.min_score}")

    @property
    def pair_count(self) -> int:
        """The number of pairs to rank: `top_k` rounded up, so that similar values share a compilation."""
        return round_up(self.top_k, _PAIR_COUNT_MULTIPLE)


class RankedTriplets(NamedTuple):
    """Triplets in descending order of score, followed by padding."""

    subject_indices: Int[Array, "triplets"]
    predicate_indices: Int[Array, "triplets"]
    object_indices: Int[Array, "triplets"]
    scores: Float[Array, "triplets"]
    valid_mask: Bool[Array, "triplets"]


def build_score_thresholds(
    min_score: float | None, annotation_kind: InputAnnotationKind, prune_to_forest: bool
) -> ScoreThresholds:
    """Returns thresholds for relation scores that are on the scale of OWL-ViT's detection scores.

    Args:
        min_score: The user's threshold, which only filters the ranking. If None, the default thresholds
            apply, and duplicate detections are removed.
        annotation_kind: Which annotations the caller supplies with each image.
        prune_to_forest: Whether, if `min_score` is None, to remove each relation whose two objects are
            already connected by higher-scoring relations.
    """
    if min_score is None:
        return ScoreThresholds(
            relation=_DEFAULT_MIN_RELATION_SCORES[annotation_kind],
            object=_DEFAULT_MIN_OBJECT_SCORE,
            distinct=True,
            prune_to_forest=prune_to_forest,
            detection=_DEFAULT_MIN_DETECTION_SCORE,
        )
    threshold = float(min_score)  # An int would cause a recompilation.
    return ScoreThresholds(relation=threshold, object=threshold)


def select_top_triplets(
    pairs: RankedPairs, predicate_count: int, options: OutputOptions, thresholds: ScoreThresholds
) -> RankedTriplets:
    """Returns the triplets to output.

    The predictor passes NumPy arrays, so that new `options` need no compilation. For an export, JAX traces
    this function.

    Args:
        pairs: One image's ranked pairs.
        predicate_count: The number of predicates, without padding.
        options: How many triplets to select.
        thresholds: Supplies the minimum relation score.
    """
    xp = pairs.scores.__array_namespace__()
    scores = xp.where(pairs.valid_mask[:, None], pairs.scores[:, :predicate_count], -1)
    top_predicates = xp.argsort(-scores, axis=1, stable=True)[:, : options.predicates_per_pair]
    scores = xp.take_along_axis(scores, top_predicates, axis=1)
    pair_indices, predicate_ranks = xp.divmod(xp.argsort(-scores.ravel(), stable=True), scores.shape[1])

    keep_mask = xp.arange(scores.size) < options.top_k
    includes_constrained_ranking = options.fills_both_lists
    if includes_constrained_ranking:
        keep_mask |= (predicate_ranks == 0) & (xp.cumsum(pairs.valid_mask)[pair_indices] <= options.top_k)
    ranked_scores, is_best = scores[pair_indices, predicate_ranks], xp.arange(scores.size) == 0
    keep_mask &= (ranked_scores >= thresholds.relation) | (
        is_best & (ranked_scores >= thresholds.top_relation)
    )

    order = xp.argsort(~keep_mask, stable=True)[: options.top_k * (1 + includes_constrained_ranking)]
    pair_indices, predicate_ranks = pair_indices[order], predicate_ranks[order]
    return RankedTriplets(
        subject_indices=pairs.subject_indices[pair_indices],
        predicate_indices=top_predicates[pair_indices, predicate_ranks],
        object_indices=pairs.object_indices[pair_indices],
        scores=scores[pair_indices, predicate_ranks],
        valid_mask=keep_mask[order],
    )


def compute_output_mask(
    detections: Detections, triplets: RankedTriplets, thresholds: ScoreThresholds
) -> Bool[Array, "detections"]:
    """Returns a mask of the `detections` that are in `triplets` or score at least `thresholds.object`."""
    xp = detections.valid_mask.__array_namespace__()
    indices = xp.arange(len(detections.valid_mask))[:, None]
    is_endpoint = (indices == triplets.subject_indices) | (indices == triplets.object_indices)
    is_related = (is_endpoint & triplets.valid_mask).any(axis=1)
    return detections.valid_mask & (is_related | (detections.scores >= thresholds.object))


def build_scene_graph(
    input_graph: SceneGraph,
    detections: Detections,
    pairs: RankedPairs,
    objects: Sequence[str],
    predicates: Sequence[str],
    options: OutputOptions,
    thresholds: ScoreThresholds,
) -> SceneGraph:
    """Returns `input_graph` with the predicted objects and relations.

    Args:
        input_graph: The image's metadata and any input objects, which keep their order and their fields.
        detections: The image's detections, as NumPy arrays.
        pairs: Their ranked pairs, as NumPy arrays.
        objects: The object classes that `detections` indexes.
        predicates: The predicates that `pairs` scores.
        options: How many relations to output.
        thresholds: The minimum scores.

    Raises:
        InputError: If a score is not finite.
    """
    if not all(
        np.isfinite(np.asarray(output.scores)[output.valid_mask]).all() for output in (detections, pairs)
    ):
        raise InputError("the model's scores are not finite; its weights are corrupt or training diverged")
    triplets = select_top_triplets(pairs, len(predicates), options, thresholds)
    triplet_rows = zip(*(column.tolist() for column in triplets), strict=True)
    relations = tuple(
        Relation(subject_index, predicates[predicate_index], object_index, score)
        for subject_index, predicate_index, object_index, score, is_valid in triplet_rows
        if is_valid
    )

    class_indices = np.where(detections.valid_mask, detections.class_indices, 0).tolist()
    names, scores = [objects[index] for index in class_indices], detections.scores.tolist()
    if input_graph.objects:
        nodes = tuple(
            dataclasses.replace(
                node, name=node.name or name, score=score if node.score is None else node.score
            )
            for node, name, score in zip(input_graph.objects, names, scores, strict=False)
        )
        keep_mask = detections.valid_mask
    else:
        boxes = np.multiply(detections.boxes_xyxy, (input_graph.width, input_graph.height) * 2).tolist()
        nodes = tuple(
            Node(name, tuple(box), score) for name, box, score in zip(names, boxes, scores, strict=True)
        )
        keep_mask = compute_output_mask(detections, triplets, thresholds)
    graph = dataclasses.replace(input_graph, objects=nodes, relations=relations)
    # `keep` returns the subgraph of these object indices.
    return graph.keep(np.flatnonzero(keep_mask).tolist())
