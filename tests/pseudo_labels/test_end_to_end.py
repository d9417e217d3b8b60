"""The workflow of docs/guides/captions.md, from captions to an OvD+R evaluation.

The small Grounding DINO has random weights, so this tests the interfaces between the steps, not accuracy.

OvD+R is OvSGTR's setting with novel objects and novel predicates.
"""

import pytest

from ovsgg_jax.cli import main
from ovsgg_jax.graphs import read_graphs
from ovsgg_jax.weights.folder import save_model
from ovsgg_jax.weights.hub import resolve_model
from tests.tiny_model import build_random_model
from tests.training.runs import read_losses, read_metrics, run_main_subprocess


@pytest.mark.slow
@pytest.mark.usefixtures("spacy_model")
def test_captions_workflow_runs_through_ovdr_evaluation(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(build_random_model(), tmp_path / "detector")
    coco = real_data / "coco_captions"
    sources = [
        coco / "annotations/captions_train2017.json",
        coco,
        "--leave-out",
        real_data / "vrd/graphs_test.jsonl",
    ]
    assert main(["captions", *map(str, sources), "--detector", "detector", "--out", "labels"]) == 0
    predicates = {
        relation.predicate for graph in read_graphs("labels/graphs.jsonl") for relation in graph.relations
    }
    assert {"next to", "sitting on"} <= predicates
    assert main(["prepare", "graphs", "labels/graphs.jsonl", "--out", "prepared"]) == 0

    # `start` is the config key of the initial checkpoint.
    settings = ("start=detector", "data.train=prepared", "steps=30", "log_every=10")
    output = run_main_subprocess(
        "--config=pretrain:tiny", "--workdir=pretrained", *(f"--config.{setting}" for setting in settings)
    )
    assert read_losses(output)[-1] < read_losses(output)[0]
    assert "sitting on" in resolve_model("pretrained").trained_predicates

    run_main_subprocess(
        "--config=ovdr:tiny", "--workdir=ovdr", "--config.start=pretrained", "--config.steps=4"
    )
    report = read_metrics(tmp_path / "ovdr")
    assert report["novel_object/images"] > 0
    assert report["novel_relation/images"] > 0
    assert 0 <= report["novel_relation/mR@50"] <= 1
    assert "sitting on" in resolve_model("ovdr").trained_predicates, (
        "the student must inherit the caption predicates"
    )
