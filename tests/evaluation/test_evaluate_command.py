"""Tests how `ovsgg evaluate` pairs records, and its warnings and errors for mismatched files.

R is recall, mR is mean recall over predicates, and ngR is recall with no graph constraint.
The protocols "restricted-base" and "restricted-novel" evaluate only the base or the novel predicates.
"""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from ovsgg_jax.cli import main
from ovsgg_jax.evaluation import FrequencyBaseline
from ovsgg_jax.graphs import Relation, read_graphs, write_graphs
from tests.evaluation.graph_builders import HAT, RIDING, WEARING, build_graph

GRAPH_A = build_graph(RIDING, image="/images/a/1.jpg")
GRAPH_B = build_graph(WEARING, image="/images/b/1.jpg")
GRAPHS = [GRAPH_A, GRAPH_B]


@pytest.fixture
def run_evaluate(tmp_path, capsys):
    """A function that evaluates lists of graphs, and returns the exit status, the report and stderr."""

    def run_evaluate(ground_truth, predictions, *options):
        write_graphs(tmp_path / "ground_truth", ground_truth)
        write_graphs(tmp_path / "predictions", predictions)
        file_options = [f"--truth={tmp_path}/ground_truth", f"--predictions={tmp_path}/predictions"]
        status = main(["evaluate", *file_options, "--json", *options])
        stdout, stderr = capsys.readouterr()
        return status, json.loads(stdout or "null"), stderr

    return run_evaluate


@pytest.mark.parametrize(
    "graphs",
    [
        GRAPHS,
        [replace(GRAPH_A, image=None, id=1), replace(GRAPH_B, image=None, id="x")],
        [replace(GRAPH_A, id=1), replace(GRAPH_B, image=GRAPH_A.image, id=2)],
        [replace(GRAPH_A, image="/clip.mp4", frame=0), replace(GRAPH_B, image="/clip.mp4", frame=1)],
    ],
)
def test_evaluate_ignores_record_order(run_evaluate, graphs):
    status, report, stderr = run_evaluate(graphs, graphs[::-1])
    assert (status, report["R@20"], report["images"], stderr) == (0, 1, 2, "")


def test_evaluate_pairs_images_by_path_suffix(run_evaluate):
    predictions = [replace(graph, image=f"/copy/of{graph.image}") for graph in reversed(GRAPHS)]
    status, report, stderr = run_evaluate(GRAPHS, predictions)
    assert (status, report["R@20"]) == (0, 1)
    assert "/copy/of/images/b/1.jpg was paired with /images/b/1.jpg" in stderr


def test_evaluate_pairs_graphs_without_identifiers_in_order(run_evaluate):
    _, report, _ = run_evaluate([build_graph(RIDING), build_graph(WEARING)], [build_graph(RIDING)] * 2)
    assert report["R@20"] == 0.5


@pytest.mark.parametrize(("predicted", "missing"), [(GRAPH_A, GRAPH_B), (GRAPH_B, GRAPH_A)])
def test_evaluate_scores_missing_prediction_as_zero(run_evaluate, predicted, missing):
    status, report, stderr = run_evaluate(GRAPHS, [predicted])
    assert (status, report["R@20"], report["mR@20"]) == (1, 0.5, 0.5)
    assert f"No prediction for {missing.image}" in stderr


@pytest.mark.parametrize(
    ("predictions", "options", "expected_warning"),
    [
        ([*GRAPHS, replace(GRAPH_A, image="/2.jpg")], [], "were ignored: /2.jpg"),
        (GRAPHS, ["--predicates=riding"], "count in R but not in mR: wearing"),
        (GRAPHS, ["--novel-predicates=ridding"], "predicates that never occur in the ground truth: ridding"),
        (GRAPHS, ["--novel-objects=hat,hors"], "Novel objects that never occur in the ground truth: hors"),
        (GRAPHS, ["--box-ap"], "Box AP is omitted"),
        (GRAPHS, ["--novel-predicates=riding", "--protocol=restricted-novel"], "were removed: wearing"),
        (
            [replace(graph, relations=(Relation(0, "ride", 1),)) for graph in GRAPHS],
            [],
            "none of the ground-truth predicates",
        ),
        ([replace(GRAPH_A, relations=(replace(RIDING, score=1),)), GRAPH_B], [], "ranks more than 1 pairs"),
    ],
)
def test_evaluate_warns_about_suspicious_input(run_evaluate, predictions, options, expected_warning):
    status, _, stderr = run_evaluate(GRAPHS, predictions, *options)
    assert status == 0
    assert expected_warning in stderr


@pytest.mark.parametrize(
    ("ground_truth", "predictions", "expected_error"),
    [
        ([], [GRAPH_A], "ground_truth contains no graphs"),
        ([GRAPH_A], [], "predictions contains no graphs"),
        ([GRAPH_A, GRAPH_A], [GRAPH_A], "lists /images/a/1.jpg twice"),
        ([GRAPH_A], [GRAPH_A, GRAPH_A], "two predictions for /images/a/1.jpg"),
        ([GRAPH_A], [replace(GRAPH_A, image="/2.jpg")], "No image is in both files"),
        (GRAPHS, [build_graph(RIDING)], "the ground truth has 2 graphs and the predictions have 1"),
        ([GRAPH_A], [replace(GRAPH_A, width=100)], "50x10 in the ground truth, but 100x10"),
        ([build_graph()], [build_graph()], "contains no relations"),
        ([GRAPH_A], [replace(GRAPH_A, objects=(HAT,))], "line 1: relations[0].object"),
        (
            [GRAPH_A],
            [replace(GRAPH_A, relations=(RIDING, replace(WEARING, score=1)))],
            "line 1: 1 of 2 predicted",
        ),
    ],
)
def test_evaluate_rejects_invalid_input_with_one_line(
    run_evaluate, ground_truth, predictions, expected_error
):
    status, report, stderr = run_evaluate(ground_truth, predictions)
    assert (status, report, stderr.count("\n")) == (2, None, 1)
    assert expected_error in stderr


def test_evaluate_reports_missing_file(tmp_path, capsys):
    assert main(["evaluate", f"--truth={tmp_path}/missing", "--predictions=other"]) == 2
    assert capsys.readouterr().err == f"ovsgg evaluate: {tmp_path}/missing: No such file or directory\n"


def test_evaluate_prints_table_without_importing_jax(tmp_path):
    write_graphs(tmp_path / "graphs", [GRAPH_A])
    code = "import sys, ovsgg_jax.cli; ovsgg_jax.cli.main(); assert 'jax' not in sys.modules"
    command = [sys.executable, "-c", code, "evaluate", "--truth=graphs", "--predictions=graphs"]
    stdout = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert stdout.startswith("Protocol: standard. Split: closed.")


def test_evaluate_ranks_ground_truth_above_frequency_baseline_on_vrd(run_evaluate, real_data):
    directory = real_data / "vrd"
    ground_truth = list(read_graphs(directory / "graphs_test.jsonl"))
    _, upper_bound, _ = run_evaluate(ground_truth, ground_truth)
    baseline = FrequencyBaseline(read_graphs(directory / "graphs_train.jsonl"))
    _, baseline_report, _ = run_evaluate(ground_truth, map(baseline.predict, ground_truth))
    assert 0 < baseline_report["R@100"] < upper_bound["R@100"] < upper_bound["ngR@100"] == 1
