"""Allocates a budget of scenes to triplets in inverse proportion to their frequency (DPA-SGG, equation 9).

This is systematic sampling. The scenes of a triplet get evenly spaced priorities in [0, 1) with a random
offset, and the lowest priorities overall fill the budget. Each triplet therefore gets its proportion in
expectation, and increasing the budget only adds scenes.

A scene is a short training text with its triplets. The quota of a triplet is its maximum number of scenes.
"""

import functools
import heapq
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ovsgg_jax.graphs import Triplet
from ovsgg_jax.storage.hashing import set_serialized_repr
from ovsgg_jax.text_augmentation.vocabulary import TrainingVocabulary


@set_serialized_repr("Order", scene_index="number")  # The repr seeds LLM prompts, whose replies are cached.
class SceneSpec(NamedTuple):
    """A scene for the language model to generate."""

    triplet: Triplet  # For a novel predicate, the subject and the object are empty strings.
    scene_index: int  # among the scenes of `triplet`


def compute_quota(frequency: int, gamma: float) -> int:
    """Returns the number of scenes for a triplet with this `frequency`: `gamma / frequency`, rounded."""
    return round(gamma / max(frequency, 1))


def compute_quotas(
    vocabulary: TrainingVocabulary, gamma: float, allow_novel_names: bool
) -> dict[Triplet, int]:
    """Returns the number of scenes for each triplet, before any budget applies.

    Args:
        vocabulary: Supplies the triplet frequencies.
        gamma: The quota of a triplet that occurs once.
        allow_novel_names: Whether to add novel predicates. They have no frequency, so each gets the mean
            quota of a base predicate.
    """
    quotas = {triplet: compute_quota(count, gamma) for triplet, count in vocabulary.triplet_counts.items()}
    if allow_novel_names:
        mean_quota = round(sum(quotas.values()) / len({predicate for _, predicate, _ in quotas}))
        quotas |= {("", predicate, ""): mean_quota for predicate in vocabulary.novel_predicates}
    return quotas


def sample_scene_specs(quotas: Mapping[Triplet, int], budget: int | None, seed: int) -> list[SceneSpec]:
    """Returns the scenes to generate, in priority order.

    Args:
        quotas: The result of `compute_quotas`.
        budget: The maximum number of scenes, or None to fill every quota.
        seed: Seeds the priority offsets.
    """

    def generate_prioritized_specs(triplet: Triplet, quota: int) -> Iterator[tuple[float, SceneSpec]]:
        for index in range(quota):
            yield (index + _sample_offset(triplet, seed)) / quota, SceneSpec(triplet, index)

    prioritized_specs = heapq.merge(*itertools.starmap(generate_prioritized_specs, quotas.items()))
    return [spec for _, spec in itertools.islice(prioritized_specs, budget)]


def select_existing_scenes(
    scenes: Sequence[Sequence[Triplet]],
    vocabulary: TrainingVocabulary,
    gamma: float,
    budget: int | None,
    seed: int,
) -> list[int]:
    """Applies the quotas to existing scenes. A scene is eligible while one of its triplets is below quota.

    Args:
        scenes: The triplets of each scene.
        vocabulary: Supplies the triplet frequencies.
        gamma: The quota of a triplet that occurs at most once.
        budget: The maximum number of scenes, or None for no limit.
        seed: Seeds the scene order and the priority offsets.

    Returns:
        The sorted indices of the selected scenes.
    """
    selected_counts: Counter[Triplet] = Counter()
    prioritized_indices = []
    for index in random.Random(seed).sample(range(len(scenes)), len(scenes)):
        priorities = [
            (selected_counts[triplet] + _sample_offset(triplet, seed)) / quota
            for triplet in scenes[index]
            if selected_counts[triplet] < (quota := compute_quota(vocabulary.triplet_counts[triplet], gamma))
        ]
        if priorities:
            prioritized_indices.append((min(priorities), index))
            selected_counts.update(scenes[index])
    return sorted(index for _, index in sorted(prioritized_indices)[:budget])


@functools.lru_cache(1 << 16)
def _sample_offset(triplet: Triplet, seed: int) -> float:
    return random.Random(repr((triplet, seed))).random()
