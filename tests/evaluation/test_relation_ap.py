"""Compares the average precision (AP) metrics of Open Images and HICO-DET with stored reference results.

docs/reference/metrics.md defines the report keys, such as `wmAP_rel`.
"""

import dataclasses
import json
from pathlib import Path

import pytest

from ovsgg_jax import Node, Relation, SceneGraph
from ovsgg_jax.evaluation import HicoDetEvaluator, OpenImagesEvaluator
from ovsgg_jax.evaluation.hicodet import read_rare_classes
from ovsgg_jax.graphs import write_graphs
from tests.cli.runner import run_cli
from tests.evaluation.relation_ap_inputs import generate_graph_pairs

REFERENCE_PATH = Path(__file__).parents[1] / "oracles/evaluation/relation_ap.json"
EXPECTED_BY_SEED = json.loads(REFERENCE_PATH.read_bytes())["metrics_by_seed"]
NODES = Node("Person", (0, 0, 20, 40)), Node("dining_table", (10, 20, 60, 60))
GROUND_TRUTH = SceneGraph(None, 64, 64, NODES, (Relation(0, "sit at", 1),))


@pytest.fixture
def run_evaluate(tmp_path, capsys):
    def evaluate_pairs(pairs, *arguments):
        paths = tmp_path / "truth.jsonl", tmp_path / "predictions.jsonl"
        for path, graphs in zip(paths, zip(*pairs, strict=True), strict=True):
            write_graphs(path, graphs)
        return run_cli(capsys, "evaluate", "--truth", paths[0], "--predictions", paths[1], *arguments)

    return evaluate_pairs


@pytest.mark.parametrize("seed", range(len(EXPECTED_BY_SEED)))
def test_evaluators_match_references(seed):
    open_images, hicodet = OpenImagesEvaluator(), HicoDetEvaluator()
    for ground_truth, prediction in generate_graph_pairs(seed):
        open_images.add(ground_truth, prediction)
        hicodet.add(ground_truth, prediction)
    assert open_images.result() | hicodet.result() == pytest.approx(EXPECTED_BY_SEED[seed], abs=1e-12)


@pytest.mark.parametrize("metric", ["openimages", "hicodet"])
def test_evaluate_command_matches_reference(run_evaluate, metric):
    status, stdout, _ = run_evaluate(generate_graph_pairs(0), "--metric", metric, "--json")
    actual, expected = (
        {key: value for key, value in report.items() if key.startswith(metric)}
        for report in (json.loads(stdout), EXPECTED_BY_SEED[0])
    )
    assert (status, actual) == (0, pytest.approx(expected, abs=1e-12))


@pytest.mark.parametrize(
    ("metric", "table", "warning"),
    [
        ("openimages", "R50 wmAP_rel wmAP_phr score_wtd all 100.00 50.00 50.00 60.00", "-per-pair 2"),
        ("hicodet", "full rare non_rare all 50.00 undefined 50.00", "over 1 ground-truth classes"),
    ],
)
def test_evaluate_command_counts_false_positive_in_image_without_relations(
    run_evaluate, metric, table, warning
):
    # `keep(())` removes all objects and relations.
    pairs = [
        (ground_truth, dataclasses.replace(GROUND_TRUTH, relations=(Relation(0, "Sit_at", 1, score),)))
        for ground_truth, score in ((GROUND_TRUTH, 0.5), (GROUND_TRUTH.keep(()), 0.9))
    ]
    _, stdout, stderr = run_evaluate(pairs, "--metric", metric)
    assert " ".join(stdout.split()).endswith(table)
    assert warning in stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "needs a score"), (("--skip-empty",), "own protocol")]
)
def test_evaluate_command_rejects_undefined_ap(run_evaluate, arguments, message):
    status, _, stderr = run_evaluate([(GROUND_TRUTH, GROUND_TRUTH)], "--metric", "hicodet", *arguments)
    assert (status, message in stderr) == (2, True)


@pytest.mark.parametrize(("rank", "expected_recall"), [(50, 1), (51, 0)])
def test_open_images_recall_counts_top_50(rank, expected_recall):
    wrong_relations = tuple(Relation(1, "on", index, 0.9) for index in range(2, rank + 1))
    relations = (*wrong_relations, Relation(0, "sit at", 1, 0.5))
    evaluator = OpenImagesEvaluator()
    evaluator.add(GROUND_TRUTH, dataclasses.replace(GROUND_TRUTH, objects=NODES * 26, relations=relations))
    assert evaluator.result()["openimages/R50"] == expected_recall


def test_read_rare_classes_has_published_count():
    assert len(read_rare_classes()) == 138
