"""Classifies why ground-truth relations were missed, and keeps the images with the best and worst recall.

A candidate is a predicted relation, in rank order. A pair is the subject and the object of a relation.
"""

import bisect
import enum
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ovsgg_jax.evaluation.matching import ImageMatches
from ovsgg_jax.graphs import SceneGraph, normalize_name


class MatchType(enum.Enum):
    """The outcome of a ground-truth relation. The first member that applies is used. Values are labels."""

    MATCHED = "matched"
    WRONG_PREDICATE = "wrong predicate"
    OTHER_ANNOTATED_PREDICATE = "another ground-truth predicate of the pair"
    PAIR_NOT_RANKED = "both objects detected, but the pair is not ranked"
    OBJECT_NOT_DETECTED = "an object is undetected or misclassified"


class RelationResult(NamedTuple):
    """The match type of a ground-truth relation, and the zero-based rank of the candidate for its pair."""

    match_type: MatchType
    rank: int | None = None


class ImageResult(NamedTuple):
    """The results for one image.

    Attributes:
        ground_truth: The ground-truth graph.
        prediction: The predicted graph, with the top K candidates as its relations.
        relation_results: One for each ground-truth relation.
    """

    ground_truth: SceneGraph
    prediction: SceneGraph
    relation_results: list[RelationResult]

    @property
    def match_count(self) -> int:
        return sum(result.match_type is MatchType.MATCHED for result in self.relation_results)

    @property
    def recall(self) -> float:
        return self.match_count / len(self.relation_results)


class ErrorAnalysis:
    """Accumulates match types, predicate confusions and example images, in constant memory.

    Args:
        k: The number of top candidates to analyze. It must not exceed the evaluator's largest K.
        example_count: The number of best images to keep, and of worst images.

    Attributes:
        match_type_counts: The number of ground-truth relations with each match type.
        predicate_counts: The number of ground-truth relations with each normalized predicate.
    """

    def __init__(self, k: int = 50, example_count: int = 5) -> None:
        self.k, self._example_count = k, example_count
        self.match_type_counts = Counter[MatchType]()
        self.predicate_counts = Counter[str]()
        self._confusion_counts = Counter[tuple[str, str]]()
        self._display_names: dict[str, str] = {}
        self._best_images: list[ImageResult] = []
        self._worst_images: list[ImageResult] = []

    def add(self, matches: ImageMatches) -> None:
        """Accumulates one image's `matches`, as returned by `Evaluator.add`."""
        candidates = tuple(matches.candidates[: self.k])
        results = list(_classify_relations(matches, self.k))
        for relation, (match_type, rank) in zip(matches.ground_truth.relations, results, strict=True):
            predicate_key = self._register_predicate(relation.predicate)
            self.match_type_counts[match_type] += 1
            self.predicate_counts[predicate_key] += 1
            if match_type is MatchType.WRONG_PREDICATE and rank is not None:
                self._confusion_counts[
                    predicate_key, self._register_predicate(candidates[rank].predicate)
                ] += 1
        image = ImageResult(matches.ground_truth, replace(matches.prediction, relations=candidates), results)
        # At equal recall, an image with more ground-truth relations is the more informative example.
        bisect.insort(self._best_images, image, key=lambda item: (-item.recall, -len(item.relation_results)))
        bisect.insort(self._worst_images, image, key=lambda item: (item.recall, -len(item.relation_results)))
        del self._best_images[self._example_count :], self._worst_images[2 * self._example_count :]

    def get_top_confusions(self, max_count: int) -> list[tuple[str, str, int]]:
        """Returns the `max_count` most frequent (ground-truth predicate, predicted predicate, count)."""
        return [
            (self._display_names[ground_truth_key], self._display_names[predicted_key], count)
            for (ground_truth_key, predicted_key), count in self._confusion_counts.most_common(max_count)
        ]

    def get_best_and_worst_images(self) -> tuple[list[ImageResult], list[ImageResult]]:
        """Returns two disjoint lists. The best images have recall above 0, and the worst below 1."""
        max_best_count = (len(self._worst_images) + 1) // 2
        best_images = [image for image in self._best_images[:max_best_count] if image.match_count]
        worst_images = [
            image for image in self._worst_images if all(image is not other for other in best_images)
        ]
        return best_images, [image for image in worst_images if image.recall < 1][: self._example_count]

    def _register_predicate(self, predicate: str) -> str:
        """Returns the normalized name of `predicate`, and records its first original form for display."""
        self._display_names.setdefault(key := normalize_name(predicate), predicate.strip())
        return key


def _classify_relations(matches: ImageMatches, k: int) -> Iterator[RelationResult]:
    candidates, matcher = matches.candidates[:k], matches.matcher
    is_correct = cache(lambda rank: matcher.is_correct(candidates[rank]))
    is_detected = cache(matcher.is_detected)
    for relation, match_rank in zip(matches.ground_truth.relations, matches.ranks, strict=True):
        pair_ranks = (rank for rank, edge in enumerate(candidates) if matcher.is_same_pair(relation, edge))
        if match_rank < k:
            yield RelationResult(MatchType.MATCHED, match_rank)
        elif (pair_rank := next(pair_ranks, None)) is not None:
            if is_correct(pair_rank):
                yield RelationResult(MatchType.OTHER_ANNOTATED_PREDICATE, pair_rank)
            else:
                yield RelationResult(MatchType.WRONG_PREDICATE, pair_rank)
        elif is_detected(relation.subject) and is_detected(relation.object):
            yield RelationResult(MatchType.PAIR_NOT_RANKED)
        else:
            yield RelationResult(MatchType.OBJECT_NOT_DETECTED)
