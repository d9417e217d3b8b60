"""Tests the allocation of scenes (short training texts) to triplets.

A triplet that occurs f times gets a quota of gamma / f scenes, and the budget limits their total.
"""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.text_augmentation.sampling import (
    SceneSpec,
    compute_quotas,
    sample_scene_specs,
    select_existing_scenes,
)
from ovsgg_jax.text_augmentation.vocabulary import TrainingVocabulary

RARE, MEDIUM, FREQUENT, UNSEEN = (("cat", predicate, "mat") for predicate in ("above", "near", "on", "in"))
VOCABULARY = TrainingVocabulary(
    objects=("cat", "mat"),
    base_predicates=("above", "in", "near", "on"),
    novel_predicates=("under",),
    triplet_counts=Counter({RARE: 1, MEDIUM: 7, FREQUENT: 500}),
)


def count_scenes_without_budget(allow_novel_names):
    quotas = compute_quotas(VOCABULARY, 200, allow_novel_names)
    return Counter(spec.triplet for spec in sample_scene_specs(quotas, budget=None, seed=0))


def test_scene_spec_repr_is_stable():
    """The repr seeds cached LLM prompts, so it keeps the serialized class and field names."""
    assert repr(SceneSpec(("", "under", ""), 3)) == "Order(triplet=('', 'under', ''), number=3)"


def test_compute_quotas_divides_gamma_by_frequency():
    assert count_scenes_without_budget(allow_novel_names=False) == {RARE: 200, MEDIUM: 29}


def test_compute_quotas_gives_novel_predicate_mean_quota_without_entities():
    assert count_scenes_without_budget(allow_novel_names=True)["", "under", ""] == round(229 / 3)


@given(st.lists(st.integers(0, 30), max_size=8), st.integers(1, 99), st.integers(0, 99), st.integers())
def test_sample_scene_specs_fills_budget_and_larger_budget_only_appends(counts, budget, extra_budget, seed):
    quotas = {("a", str(index), "b"): count for index, count in enumerate(counts)}
    specs = sample_scene_specs(quotas, budget, seed)
    assert len(set(specs)) == len(specs) == min(budget, sum(quotas.values()))
    assert all(spec.scene_index < quotas[spec.triplet] for spec in specs)
    assert sample_scene_specs(quotas, budget + extra_budget, seed)[: len(specs)] == specs


def test_sample_scene_specs_preserves_proportions_with_fewer_scenes_than_triplets():
    quotas = {(str(index), str(quota), ""): quota for index in range(5000) for quota in (200, 50)}
    counts_by_quota = Counter(spec.triplet[1] for spec in sample_scene_specs(quotas, 2000, 0))
    assert counts_by_quota["50"] / 2000 == pytest.approx(50 / 250, abs=0.03)


def test_select_existing_scenes_applies_same_quotas():
    scenes = [[triplet] for triplet in (RARE, MEDIUM, FREQUENT, UNSEEN) for _ in range(30)]

    def count_selected(budget):
        indices = select_existing_scenes(scenes, VOCABULARY, 21, budget, 0)
        return Counter(scenes[index][0] for index in indices)

    assert count_selected(None) == {RARE: 21, MEDIUM: 3, UNSEEN: 21}
    assert count_selected(15) == {RARE: 7, MEDIUM: 1, UNSEEN: 7}
    assert select_existing_scenes([[FREQUENT, RARE], [FREQUENT]], VOCABULARY, 21, None, 0) == [0]
