"""Compares every metric with the reference evaluators, through both the Python API and the command.

`oracle` loads their stored inputs and outputs. `ovdr` and `dpa` are published splits into base and novel
classes, and `closed` has no novel classes. docs/reference/metrics.md defines the metrics and protocols.
The protocols "restricted-base" and "restricted-novel" evaluate only the base or the novel predicates.
"""

import json

import pytest

from ovsgg_jax.cli import main
from ovsgg_jax.evaluation import Evaluator, triplets_in
from ovsgg_jax.graphs import SPLITS, VG150_PREDICATES, write_graphs
from tests.evaluation import oracle


@pytest.fixture(scope="module")
def oracle_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("oracle")
    write_graphs(directory / "ground_truth", oracle.load_ground_truth())
    write_graphs(directory / "train", oracle.build_training_graphs())
    for task in oracle.TASKS:
        write_graphs(directory / task, oracle.load_predictions(task))
    return directory


@pytest.fixture(params=["python", "command"])
def evaluate_task(request, oracle_directory, capsys):
    def evaluate_with_api(task, split, protocol="standard", skip_empty=False):
        # `triplets_in` collects the distinct name triplets.
        seen_triplets = triplets_in(oracle.build_training_graphs())
        evaluator = Evaluator(
            VG150_PREDICATES, SPLITS[split], seen_triplets, protocol=protocol, skip_empty=skip_empty
        )
        for pair in zip(oracle.load_ground_truth(), oracle.load_predictions(task), strict=True):
            evaluator.add(*pair)
        return evaluator.result()

    def evaluate_with_command(task, split, protocol="standard", skip_empty=False):
        file_names = {"truth": "ground_truth", "predictions": task, "train": "train"}
        options = [f"--{option}={oracle_directory / name}" for option, name in file_names.items()]
        options += ["--predicates=vg150", f"--split={split}", f"--protocol={protocol}", "--json"]
        assert main(["evaluate", *options, *["--skip-empty"] * skip_empty]) == 0
        return json.loads(capsys.readouterr().out)

    return evaluate_with_api if request.param == "python" else evaluate_with_command


def assert_metrics_equal(report, expected, prefix=""):
    # `Evaluator` does not report the reference's A@K (pair accuracy).
    expected = {key: value for key, value in expected.items() if not key.startswith("A@")}
    assert {key: report[prefix + key] for key in expected} == pytest.approx(expected, abs=1e-9, rel=0)


@pytest.mark.parametrize("task", oracle.TASKS)
def test_standard_protocol_matches_reference(evaluate_task, task):
    report, expected = evaluate_task(task, "ovdr"), oracle.load_json("expected")[task]
    assert (report["protocol"], report["split"]) == ("standard", "ovdr")
    assert_metrics_equal(report, expected["reference"])
    for subset, values in expected["ovsgtr_subsets"].items():
        assert_metrics_equal(report, values, prefix=f"{subset}/")
    for metric, expected_recalls in expected["per_predicate"].items():
        # For a predicate that never occurs, the reference reports 0 and this evaluator reports None.
        recalls = [report[f"predicate/{name}/{metric}"] or 0.0 for name in VG150_PREDICATES]
        assert recalls == pytest.approx(expected_recalls, abs=1e-9, rel=0)
    assert report["predicate/says/R@50"] is None


@pytest.mark.parametrize("task", oracle.TASKS)
def test_skip_empty_matches_reference(evaluate_task, task):
    report = evaluate_task(task, "closed", skip_empty=True)
    assert_metrics_equal(report, oracle.load_json("expected")[task]["reference_skipping_empty"])


@pytest.mark.parametrize("subset", ["base", "novel"])
def test_restricted_protocol_matches_reference(evaluate_task, subset):
    report = evaluate_task("predcls", "dpa", protocol=f"restricted-{subset}")
    expected = oracle.load_json("expected")["predcls"]["restricted_vocabulary"][f"dpa_{subset}"]
    assert_metrics_equal(report, expected)
