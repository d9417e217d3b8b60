"""Ranks the predicted relations of one image, and matches them to its ground-truth relations.

A candidate is a predicted relation. The graph constraint allows one candidate per ordered pair of objects.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Relation, SceneGraph, Triplet, normalize_name
from ovsgg_jax.graphs.box_iou import compute_iou

MATCH_IOU_THRESHOLD = 0.5


def get_scores(relations: Sequence[Relation]) -> list[float]:
    """Returns the scores of `relations`, or an empty list if none has a score.

    Raises:
        InputError: If only some of the relations have a score.
    """
    scores = [edge.score for edge in relations if edge.score is not None]
    if scores and (unscored_count := len(relations) - len(scores)):
        raise InputError(
            f"{unscored_count} of {len(relations)} predicted relations have no score. Score all or none."
        )
    return scores


def rank_relations(relations: Sequence[Relation]) -> list[Relation]:
    """Sorts `relations` by descending score, with deterministic ties. Unscored relations keep their order."""
    scores = get_scores(relations)
    if all(map(operator.gt, scores, scores[1:])):  # Fast path: predictions are usually already sorted.
        return list(relations)
    return sorted(
        relations,
        key=lambda edge: (-(edge.score or 0), edge.subject, edge.object, normalize_name(edge.predicate)),
    )


def apply_graph_constraint(ranked_relations: Sequence[Relation]) -> list[Relation]:
    """Keeps only the first of `ranked_relations` for each ordered pair of objects."""
    if len({(edge.subject, edge.object) for edge in ranked_relations}) == len(ranked_relations):
        return list(ranked_relations)
    first_by_pair: dict[tuple[int, int], Relation] = {}
    for edge in ranked_relations:
        first_by_pair.setdefault((edge.subject, edge.object), edge)
    return list(first_by_pair.values())


class RelationMatcher:
    """Matches candidate relations to the ground-truth relations of one image.

    Few candidates have the names of a ground-truth triplet, so IoU is computed lazily and memoized.

    Args:
        ground_truth: The ground-truth graph.
        prediction: The graph whose objects the candidates refer to.
        max_k: The maximum number of candidates to match.
    """

    def __init__(self, ground_truth: SceneGraph, prediction: SceneGraph, max_k: int) -> None:
        self._ground_truth, self._prediction, self._max_k = ground_truth, prediction, max_k
        self._ground_truth_keys = keys = [normalize_name(node.name) for node in ground_truth.objects]
        # Pixel boxes are inclusive: their width is x2 - x1 + 1. A 1x1 image has normalized boxes instead.
        self._is_inclusive = min(ground_truth.width, ground_truth.height) > 1
        self._box_matches: dict[tuple[int, int], bool] = {}
        self._indices_by_triplet: dict[Triplet, list[int]] = {}
        for index, edge in enumerate(ground_truth.relations):
            triplet = keys[edge.subject], normalize_name(edge.predicate), keys[edge.object]
            self._indices_by_triplet.setdefault(triplet, []).append(index)

    def find_match_ranks(self, candidates: Sequence[Relation]) -> list[int]:
        """Returns, for each ground-truth relation, the zero-based rank of its first match in `candidates`.

        The rank is `max_k` if there is no match. One candidate may match several ground-truth relations.
        """
        relations = self._ground_truth.relations
        ranks = [self._max_k] * len(relations)
        predicates = {predicate for _, predicate, _ in self._indices_by_triplet}
        for rank, candidate in enumerate(candidates[: self._max_k]):
            if normalize_name(candidate.predicate) in predicates:  # Most candidates fail this faster test.
                for index in self._find_same_triplets(candidate):
                    if rank < ranks[index] and self.is_same_pair(relations[index], candidate):
                        ranks[index] = rank
        return ranks

    def is_correct(self, candidate: Relation) -> bool:
        """Returns whether `candidate` matches any ground-truth relation."""
        relations = self._ground_truth.relations
        return any(
            self.is_same_pair(relations[index], candidate) for index in self._find_same_triplets(candidate)
        )

    def is_same_pair(self, relation: Relation, candidate: Relation) -> bool:
        """Returns whether `candidate` matches the subject and object of the ground-truth `relation`."""
        is_same_subject = self._is_same_object(relation.subject, candidate.subject)
        return is_same_subject and self._is_same_object(relation.object, candidate.object)

    def is_detected(self, ground_truth_index: int) -> bool:
        """Returns whether any predicted object matches the object at `ground_truth_index`."""
        return any(
            self._is_same_object(ground_truth_index, index) for index in range(len(self._prediction.objects))
        )

    def _find_same_triplets(self, candidate: Relation) -> Sequence[int]:
        """Returns the indices of the ground-truth relations that have the three names of `candidate`."""
        nodes = self._prediction.objects
        triplet = (
            normalize_name(nodes[candidate.subject].name),
            normalize_name(candidate.predicate),
            normalize_name(nodes[candidate.object].name),
        )
        return self._indices_by_triplet.get(triplet, ())

    def _is_same_object(self, ground_truth_index: int, predicted_index: int) -> bool:
        node = self._prediction.objects[predicted_index]
        if self._ground_truth_keys[ground_truth_index] != normalize_name(node.name):
            return False
        if (pair := (ground_truth_index, predicted_index)) not in self._box_matches:
            box = self._ground_truth.objects[ground_truth_index].box
            iou = compute_iou(box, node.box, inclusive=self._is_inclusive)
            self._box_matches[pair] = iou >= MATCH_IOU_THRESHOLD
        return self._box_matches[pair]


class ImageMatches(NamedTuple):
    """The matches of one image under the graph constraint.

    Attributes:
        ground_truth: The ground-truth graph, after `Evaluator` has merged boxes or filtered predicates.
        prediction: The predicted graph, after `Evaluator` has filtered predicates.
        candidates: The predicted relations that satisfy the graph constraint, in rank order.
        ranks: For each ground-truth relation, the rank of its first match.
        matcher: The matcher that computed `ranks`.
    """

    ground_truth: SceneGraph
    prediction: SceneGraph
    candidates: list[Relation]
    ranks: list[int]
    matcher: RelationMatcher
