"""Tests the bootstrap intervals against `Evaluator` and the binomial distribution.

The protocols "restricted-base" and "restricted-novel" evaluate only the base or the novel predicates.
"""

import dataclasses

import numpy as np
import pytest
from scipy.stats import binom

from ovsgg_jax.graphs import ClassSplit, Node, Relation, SceneGraph
from ovsgg_jax.tables.bootstrap import BootstrapEvaluator, format_interval, format_mean_and_std

PREDICATES = "on", "Near", "ride", "absent"
SPLIT = ClassSplit("custom", novel_predicates=("ride", "absent"))
OBJECTS = tuple(Node("box", (10 * index, 0, 10 * index + 5, 5)) for index in range(9))
PAIRS = [(subject, object_) for subject in range(9) for object_ in range(9) if subject != object_]


def sample_graph(rng, relation_count):
    """With more than 50 relations, some are ranked too low to count."""
    pairs = rng.permutation(PAIRS)[:relation_count].tolist()
    relations = tuple(Relation(s, PREDICATES[rng.integers(3)], o, rng.random()) for s, o in pairs)
    return SceneGraph(None, width=100, height=10, objects=OBJECTS, relations=relations)


@pytest.mark.parametrize(
    ("protocol", "predicates", "prefix"),
    [
        ("standard", PREDICATES, ""),
        ("standard", PREDICATES[2:], "novel_relation/"),
        ("restricted-base", PREDICATES[:2], ""),
    ],
)
def test_resample_recalls_starts_with_evaluator_result(protocol, predicates, prefix):
    rng, evaluator = np.random.default_rng(0), BootstrapEvaluator(PREDICATES, SPLIT, protocol)
    for relation_count in rng.integers(6, size=30):
        evaluator.add(sample_graph(rng, relation_count), sample_graph(rng, len(PAIRS)))
    report, (recall, mean_recall) = evaluator.result(), evaluator.resample_recalls(predicates)
    assert recall[0] == pytest.approx(100 * report[f"{prefix}R@50"])
    assert mean_recall[0] == pytest.approx(100 * report[f"{prefix}mR@50"])


def test_resample_recalls_gives_binomial_interval_and_paired_samples():
    graph = sample_graph(np.random.default_rng(0), 1)
    evaluators = [BootstrapEvaluator(PREDICATES, SPLIT) for _ in range(2)]
    for index in range(200):  # The first model recalls 30% of the images, and the second the others.
        for evaluator, is_recalled in zip(evaluators, (index < 60, index >= 60), strict=True):
            evaluator.add(graph, graph if is_recalled else dataclasses.replace(graph, relations=()))
    first, second = (evaluator.resample_recalls(PREDICATES).recall for evaluator in evaluators)
    expected = binom.ppf([0.025, 0.975], 200, 0.3) / 2
    np.testing.assert_allclose(np.percentile(first[1:], [2.5, 97.5]), expected, atol=1)
    np.testing.assert_allclose(first + second, 100)


def test_formatting_shows_percentiles_and_sample_deviation():
    assert format_interval(np.append(7, np.arange(-20, 21)), signed=True) == "+7.0 [-19.0, +19.0]"
    assert [format_mean_and_std(values) for values in ([1, 2, 3], [4])] == ["2.0 ± 1.0", "4.0"]
