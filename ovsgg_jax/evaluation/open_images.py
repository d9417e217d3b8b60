"""The Open Images relationship metrics of Zhang et al. (CVPR 2019): wmAP_rel, wmAP_phr and their score.

wmAP is the mean average precision (AP) over predicates, weighted by their frequency. wmAP_rel matches the
subject box and the object box separately, and wmAP_phr ("phrase") matches their union box.
"""

import operator
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice

from ovsgg_jax.evaluation.evaluator import Report
from ovsgg_jax.evaluation.relation_ap import (
    BoxPair,
    RelationApAccumulator,
    build_box_pairs,
    compute_min_iou,
    iterate_overlaps,
    rank_scored_relations,
)
from ovsgg_jax.graphs import Box, Relation, SceneGraph
from ovsgg_jax.graphs.box_iou import compute_iou

_PREDICATES_PER_PAIR = 2
_MAX_CANDIDATES = 100
_MIN_SCORE = 1e-5
_RECALL_K = 50
_IOU_THRESHOLD = 0.5  # As in the official code, recall needs IoU >= this value, and AP needs IoU > it.


class OpenImagesEvaluator:
    """Computes the weighted mean AP of relations and phrases, micro-averaged recall@50, and their score."""

    def __init__(self) -> None:
        self._relations, self._phrases = (
            RelationApAccumulator[str](operator.itemgetter(1), lambda overlap: overlap > _IOU_THRESHOLD)
            for _ in range(2)
        )
        self._recalled_count = 0
        self._has_second_predicate = False

    def add(self, truth: SceneGraph, prediction: SceneGraph) -> None:
        """Accumulates one image's `truth` and `prediction`. Raises InputError if a relation has no score."""
        relations = list(islice(_select_candidates(prediction), _MAX_CANDIDATES))
        self._has_second_predicate |= len({(edge.subject, edge.object) for edge in relations}) < len(
            relations
        )
        ground_truth, candidates = (
            build_box_pairs(truth, truth.relations),
            build_box_pairs(prediction, relations),
        )
        inclusive = min(truth.width, truth.height) > 1  # An image size of 1x1 declares normalized boxes.
        compute_overlap = partial(compute_min_iou, inclusive=inclusive)
        self._relations.add_image(ground_truth, candidates, compute_overlap)
        self._phrases.add_image(ground_truth, candidates, partial(_compute_union_iou, inclusive=inclusive))
        recalled_indices = {
            index
            for overlaps in iterate_overlaps(ground_truth, candidates[:_RECALL_K], compute_overlap)
            for index, overlap in overlaps.items()
            if overlap >= _IOU_THRESHOLD
        }
        self._recalled_count += len(recalled_indices)

    def result(self) -> Report:
        """Returns the metrics of the images added so far. They are None without ground-truth relations."""
        keys = ("openimages/R50", "openimages/wmAP_rel", "openimages/wmAP_phr", "openimages/score_wtd")
        if not (relation_count := self._relations.ground_truth_counts.total()):
            return dict.fromkeys(keys)
        recall = self._recalled_count / relation_count
        relation_ap, phrase_ap = map(_compute_weighted_mean_ap, (self._relations, self._phrases))
        score = 0.2 * recall + 0.4 * relation_ap + 0.4 * phrase_ap
        return dict(zip(keys, (recall, relation_ap, phrase_ap, score), strict=True))

    def list_warnings(self) -> list[str]:
        """Returns the reasons why the result is not comparable with published ones."""
        if self._has_second_predicate:
            return []
        return ["Open Images scores two predicates per pair. Predict with --predicates-per-pair 2."]


def _select_candidates(prediction: SceneGraph) -> Iterator[Relation]:
    predicate_counts = Counter[tuple[int, int]]()
    for edge in rank_scored_relations(prediction):
        predicate_counts[edge.subject, edge.object] += 1
        if (
            predicate_counts[edge.subject, edge.object] <= _PREDICATES_PER_PAIR
            and (edge.score or 0) > _MIN_SCORE
        ):
            yield edge


def _compute_weighted_mean_ap(accumulator: RelationApAccumulator[str]) -> float:
    """Returns the mean of the class APs, weighted by each class's ground-truth count."""
    # A class's AP is its sum of precisions divided by that same count, so the count cancels.
    counts = accumulator.ground_truth_counts
    return sum(float(accumulator.compute_curve(key).precision.sum()) for key in counts) / counts.total()


def _compute_union_iou(pair_a: BoxPair, pair_b: BoxPair, *, inclusive: bool) -> float:
    return compute_iou(_get_union_box(pair_a), _get_union_box(pair_b), inclusive=inclusive)


def _get_union_box(pair: BoxPair) -> Box:
    x1, y1, x2, y2 = zip(pair.subject_box, pair.object_box, strict=True)
    return min(x1), min(y1), max(x2), max(y2)
