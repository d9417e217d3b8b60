"""Average precision (AP) of relations: the matching and ranking that Open Images and HICO-DET share.

A candidate is a predicted relation. Its overlap with a ground-truth relation is an IoU of their boxes.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ovsgg_jax.errors import InputError
from ovsgg_jax.evaluation.matching import rank_relations
from ovsgg_jax.graphs import Box, Relation, SceneGraph, Triplet, normalize_name
from ovsgg_jax.graphs.box_iou import compute_iou


class BoxPair(NamedTuple):
    """A relation with its normalized names and its two boxes."""

    triplet: Triplet
    subject_box: Box
    object_box: Box
    score: float


type OverlapFunction = Callable[[BoxPair, BoxPair], float]


class PrecisionCurve(NamedTuple):
    """One class's precision and recall at each true positive, in descending order of score."""

    recall: Float[np.ndarray, " true_positives"]
    precision: Float[np.ndarray, " true_positives"]  # interpolated: the maximum at this or any higher recall


class RelationApAccumulator[Key: Hashable]:
    """Accumulates candidates, at 9 bytes each. AP ranks them across all images, so all must be stored.

    Args:
        get_class: Returns the class of a normalized triplet. Each class has its own AP.
        is_match: Whether an overlap is large enough.

    Attributes:
        ground_truth_counts: The number of ground-truth relations of each class.
    """

    def __init__(self, get_class: Callable[[Triplet], Key], is_match: Callable[[float], bool]) -> None:
        self.ground_truth_counts: Counter[Key] = Counter()
        self._get_class, self._is_match = get_class, is_match
        self._scores: defaultdict[Key, array[float]] = defaultdict(lambda: array("d"))
        self._true_positive_flags: defaultdict[Key, bytearray] = defaultdict(bytearray)

    def add_image(
        self, ground_truth: Sequence[BoxPair], candidates: Sequence[BoxPair], compute_overlap: OverlapFunction
    ) -> None:
        """Matches the ranked `candidates` of one image to its `ground_truth` by `compute_overlap`.

        As in Pascal VOC, a candidate is compared only with the relation that it overlaps most. If a
        higher-ranked candidate has matched that relation, it is a false positive.
        """
        self.ground_truth_counts.update(self._get_class(pair.triplet) for pair in ground_truth)
        matched_indices: set[int] = set()
        all_overlaps = iterate_overlaps(ground_truth, candidates, compute_overlap)
        for candidate, overlaps in zip(candidates, all_overlaps, strict=True):
            is_true_positive = False
            if overlaps:
                index = max(overlaps, key=overlaps.__getitem__)
                if is_true_positive := index not in matched_indices and self._is_match(overlaps[index]):
                    matched_indices.add(index)
            key = self._get_class(candidate.triplet)
            self._scores[key].append(candidate.score)
            self._true_positive_flags[key].append(is_true_positive)

    def compute_curve(self, key: Key) -> PrecisionCurve:
        """Returns the curve of the ground-truth class `key`. Tied candidates keep insertion order."""
        order = np.argsort(np.negative(self._scores[key]), stable=True)
        ranks = np.flatnonzero(np.array(self._true_positive_flags[key])[order]) + 1
        true_positive_counts = np.arange(len(ranks)) + 1
        precision = np.maximum.accumulate((true_positive_counts / ranks)[::-1])[::-1]
        return PrecisionCurve(true_positive_counts / self.ground_truth_counts[key], precision)


def rank_scored_relations(prediction: SceneGraph) -> list[Relation]:
    """Returns the relations of `prediction` by descending score. Raises InputError if one has no score."""
    if any(edge.score is None for edge in prediction.relations):
        raise InputError(
            f"{prediction.image or prediction.id or 'a prediction'}: AP ranks relations across images, "
            "so every predicted relation needs a score."
        )
    return rank_relations(prediction.relations)


def build_box_pairs(graph: SceneGraph, relations: Sequence[Relation]) -> list[BoxPair]:
    """Resolves the object indices of `relations` in `graph`."""
    names, boxes = [normalize_name(node.name) for node in graph.objects], [node.box for node in graph.objects]
    return [
        BoxPair(
            (names[edge.subject], normalize_name(edge.predicate), names[edge.object]),
            boxes[edge.subject],
            boxes[edge.object],
            edge.score or 0.0,
        )
        for edge in relations
    ]


def iterate_overlaps(
    ground_truth: Sequence[BoxPair], candidates: Sequence[BoxPair], compute_overlap: OverlapFunction
) -> Iterator[dict[int, float]]:
    """Yields each candidate's overlap with the `ground_truth` relations of the same triplet, by index."""
    indices_by_triplet: defaultdict[Triplet, list[int]] = defaultdict(list)
    for index, pair in enumerate(ground_truth):
        indices_by_triplet[pair.triplet].append(index)
    for candidate in candidates:
        indices = indices_by_triplet.get(candidate.triplet, ())
        yield {index: compute_overlap(ground_truth[index], candidate) for index in indices}


def compute_min_iou(pair_a: BoxPair, pair_b: BoxPair, *, inclusive: bool) -> float:
    """Returns the smaller of the subjects' IoU and the objects' IoU. `inclusive` is as in `compute_iou`."""
    return min(
        compute_iou(pair_a.subject_box, pair_b.subject_box, inclusive=inclusive),
        compute_iou(pair_a.object_box, pair_b.object_box, inclusive=inclusive),
    )
