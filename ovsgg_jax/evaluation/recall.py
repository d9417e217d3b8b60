"""Per-image recall of subsets of the ground-truth relations, averaged over images in constant memory."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

RecallGroup = tuple[str, str | None]
"""Selects ground-truth relations: a subset such as "all" or "zero_shot", and a predicate or None for all."""


class RecallAccumulator:
    """Accumulates recall@K for every K up to `max_k`. Within a group, every image has the same weight.

    Attributes:
        image_counts: For each group, the number of images that have a relation in it.
    """

    def __init__(self, max_k: int) -> None:
        self.image_counts: Counter[RecallGroup] = Counter()
        # Bin r is the fraction of a group's relations first matched at rank r, summed over images.
        # The last bin counts the unmatched relations.
        self._histograms: defaultdict[RecallGroup, list[float]] = defaultdict(lambda: [0.0] * (max_k + 1))

    def add_image(self, relation_groups: Sequence[Sequence[RecallGroup]], ranks: Sequence[int]) -> None:
        """Accumulates one image.

        Args:
            relation_groups: For each ground-truth relation, the groups that contain it.
            ranks: For each ground-truth relation, the rank of its first match, or `max_k` if it has none.
        """
        group_sizes, histograms = Counter(itertools.chain.from_iterable(relation_groups)), self._histograms
        self.image_counts.update(iter(group_sizes))
        for groups, rank in zip(relation_groups, ranks, strict=True):
            for group in groups:
                histograms[group][rank] += 1 / group_sizes[group]

    def compute_recall(self, subset: str, k: int, predicate: str | None = None) -> float | None:
        """Returns recall at `k` of the group (`subset`, `predicate`), or None if the group is empty."""
        if not self.image_counts[subset, predicate]:
            return None
        # The histogram sums to the image count up to rounding. Using the sum makes full recall exactly 1.
        histogram = self._histograms[subset, predicate]
        return sum(histogram[:k]) / sum(histogram)

    def compute_mean_recall(self, subset: str, k: int, predicates: Iterable[str]) -> float | None:
        """Returns recall at `k` in `subset`, averaged over `predicates`, or None if either is empty.

        As in the benchmarks, a predicate that never occurs counts as 0.
        """
        recalls = [self.compute_recall(subset, k, predicate) or 0.0 for predicate in predicates]
        return sum(recalls) / len(recalls) if recalls and self.image_counts[subset, None] else None


def compute_harmonic_mean(value_a: float | None, value_b: float | None) -> float | None:
    """Returns the harmonic mean of `value_a` and `value_b`, or None if either is None."""
    if value_a is None or value_b is None:
        return None
    return 2 * value_a * value_b / (value_a + value_b) if value_a + value_b else 0.0
