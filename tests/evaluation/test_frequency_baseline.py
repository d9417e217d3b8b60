"""Tests the ranking of the frequency baseline."""

from dataclasses import replace

import pytest

from ovsgg_jax.evaluation import FrequencyBaseline
from tests.evaluation.graph_builders import HAT, HORSE, MAN, RIDING, WEARING, build_graph


@pytest.fixture
def baseline():
    return FrequencyBaseline([build_graph(RIDING, WEARING), build_graph(WEARING)])


def test_frequency_baseline_ranks_triplets_by_training_frequency(baseline):
    prediction = baseline.predict(build_graph(objects=(HAT, HORSE, MAN)), top_k=2)
    # `triplet` returns a relation's three names.
    triplets = list(map(prediction.triplet, prediction.relations))
    assert triplets == [("man", "wearing", "hat"), ("man", "riding", "horse")]


def test_frequency_baseline_uses_predicate_prior_for_unseen_classes(baseline):
    prediction = baseline.predict(build_graph(objects=(MAN, replace(HAT, name="cap"))), predicates_per_pair=2)
    assert [edge.predicate for edge in prediction.relations] == ["wearing", "wearing", "riding", "riding"]
