"""Confidence intervals of recall (R) and mean recall (mR), by resampling the test images."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ovsgg_jax.evaluation import Evaluator
from ovsgg_jax.evaluation.matching import ImageMatches
from ovsgg_jax.graphs import ClassSplit, SceneGraph, normalize_name

BOOTSTRAP_K = 50
_RESAMPLE_COUNT = 1000

Samples = Float[np.ndarray, "1+resamples"]
"""A statistic of the test images, followed by its value on each resample.

The resamples depend only on the number of images, so a difference or ratio of two models' samples is paired.
"""


class RecallSamples(NamedTuple):
    """R and mR in percent."""

    recall: Samples
    mean_recall: Samples


class BootstrapEvaluator(Evaluator):
    """An `Evaluator` that also records which relations of each image are in the top `BOOTSTRAP_K`.

    `predicates`, `split` and `protocol` are those of `Evaluator`.
    """

    def __init__(self, predicates: Sequence[str], split: ClassSplit, protocol: str = "standard") -> None:
        super().__init__(predicates, split, protocol=protocol)
        self._image_count = 0
        self._relations: list[tuple[int, str, bool]] = []  # image index, predicate, whether it is recalled

    def add(self, truth: SceneGraph, prediction: SceneGraph) -> ImageMatches | None:
        if matches := super().add(truth, prediction):
            self._relations += [
                (self._image_count, normalize_name(relation.predicate), rank < BOOTSTRAP_K)
                for relation, rank in zip(matches.ground_truth.relations, matches.ranks, strict=True)
            ]
        self._image_count += 1
        return matches

    def resample_recalls(self, predicates: Sequence[str]) -> RecallSamples:
        """Returns R and mR of the relations with `predicates`. A predicate with no relation has recall 0."""
        columns = {normalize_name(name): column for column, name in enumerate(predicates, start=1)}
        recalled_counts, total_counts = np.zeros((2, self._image_count, 1 + len(predicates)))
        for image_index, predicate, is_recalled in self._relations:
            if predicate in columns:
                for column in (0, columns[predicate]):  # Column 0 counts all of `predicates` together.
                    total_counts[image_index, column] += 1
                    recalled_counts[image_index, column] += is_recalled
        weights = _draw_image_weights(self._image_count)
        image_recalls = recalled_counts / total_counts.clip(1)
        recalls = 100 * (weights @ image_recalls) / (weights @ (total_counts > 0)).clip(1)
        return RecallSamples(recalls[:, 0], recalls[:, 1:].mean(axis=1))


@functools.lru_cache(maxsize=1)
def _draw_image_weights(image_count: int) -> Float[np.ndarray, "1+resamples images"]:
    """Returns how often each image occurs in the test split, and then in each resample."""
    probabilities = np.full(image_count, 1 / image_count)
    resample_counts = np.random.default_rng(0).multinomial(image_count, probabilities, _RESAMPLE_COUNT)
    return np.vstack([np.ones(image_count), resample_counts])


def format_interval(samples: Samples, signed: bool = False) -> str:
    """Formats the value of `samples` and its 95% percentile interval, with plus signs if `signed`."""
    value, lower, upper = (
        format(number, "+.1f" if signed else ".1f")
        for number in (samples[0], *np.percentile(samples[1:], [2.5, 97.5]))
    )
    return f"{value} [{lower}, {upper}]"


def format_mean_and_std(per_seed_metrics: Sequence[float]) -> str:
    """Formats the mean of `per_seed_metrics`, with their sample standard deviation if there are several."""
    deviation = f" ± {np.std(per_seed_metrics, ddof=1):.1f}" if len(per_seed_metrics) > 1 else ""
    return f"{np.mean(per_seed_metrics):.1f}{deviation}"
