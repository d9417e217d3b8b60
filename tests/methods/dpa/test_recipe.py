"""End-to-end tests of DPA-SGG's training: reports, resuming, sharding and the ablation study.

Stage 1 trains on images, and stage 2 on text scenes: generated descriptions with triplets. The restricted
protocols score only the base or only the novel predicates. The layout branch predicts relations from class
names and boxes, and the name branch compares each box with the predicate's name. The fixtures are in
conftest.py.
DPA-SGG's local branch scores crops of the boxes, and its global branch the full image.
"""

import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest

from ovsgg_jax import tables
from ovsgg_jax.errors import SkippedInputLog, TerminationRequested
from ovsgg_jax.graphs import SPLITS, read_graphs
from ovsgg_jax.main import main
from ovsgg_jax.methods.dpa import recipe
from ovsgg_jax.methods.dpa.image_encoding import encode_images
from ovsgg_jax.methods.dpa.region_encoder import RegionEncoder
from ovsgg_jax.training.checkpoints import CheckpointStore
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.trainer import load_run_inputs
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from ovsgg_jax.weights.hub import resolve_model
from tests.methods.dpa.runs import build_arguments, write_text_scenes
from tests.training.runs import (
    have_equal_weights,
    read_losses,
    read_metrics,
    run_main_subprocess,
    stop_two_processes_and_resume,
)


def test_training_reports_standard_and_restricted_protocols(baseline_run):
    report = read_metrics(baseline_run.workdir)
    assert len(read_losses(baseline_run.stdout)) == 8
    assert (report["protocol"], report["predicates"], report["split"]) == ("standard", 4, "custom")
    assert (report["predcls-base/protocol"], report["predcls-base/predicates"]) == ("restricted-base", 3)
    assert report["predcls-novel/R@20"] == 1  # There is one novel predicate, and every pair is in the top 20.


def test_training_validates_after_each_stage(baseline_run):
    assert re.findall(r"step (\d+): validation", baseline_run.stdout) == ["4", "8"]


def test_recipe_loads_encoder_and_scenes_once(baseline_run):
    assert baseline_run.load_counts == {"encoder": 1, "scenes": 1}


def test_name_branch_mean_embedding_is_that_of_training_boxes(baseline_run, data_directory):
    encoder = load_dual_encoder("random-clip")
    graphs = (
        graph.without(predicates=["below"]) for graph in read_graphs(data_directory / "small-train.jsonl")
    )
    region_encoder = RegionEncoder("random-clip", encoder, np.float32, cache_features=True)
    images = encode_images([graph for graph in graphs if graph.relations], region_encoder, SkippedInputLog())
    expected = np.concatenate([image.embeddings[1:] for image in images]).mean(axis=0)
    np.testing.assert_allclose(
        resolve_model(baseline_run.workdir).params["mean_embedding"], expected, atol=1e-6
    )


@pytest.mark.slow
def test_resumed_run_matches_baseline_without_encoding_images(data_directory, baseline_run, tmp_path, capsys):
    original_save = CheckpointStore.save

    def save_and_stop(self, step, state):
        original_save(self, step, state)
        if step in (3, 6):  # one step in each stage
            raise TerminationRequested

    with (
        mock.patch.object(RegionEncoder, "_compute_embeddings", side_effect=AssertionError),
        mock.patch.object(CheckpointStore, "save", save_and_stop),
    ):
        assert [main(build_arguments(data_directory, tmp_path)) for _ in range(3)] == [143, 143, 0]
    assert read_losses(capsys.readouterr().out) == read_losses(baseline_run.stdout)
    assert have_equal_weights(resolve_model(tmp_path).params, resolve_model(baseline_run.workdir).params)
    assert read_metrics(tmp_path) == read_metrics(baseline_run.workdir)


def assert_close_to_baseline(losses, workdir, baseline_run):
    np.testing.assert_allclose(losses, read_losses(baseline_run.stdout), rtol=2e-4)
    assert read_metrics(workdir) == pytest.approx(read_metrics(baseline_run.workdir), abs=1e-3)


@pytest.mark.slow
def test_training_on_eight_devices_matches_baseline(data_directory, baseline_run, tmp_path):
    stdout = run_main_subprocess(
        *build_arguments(data_directory, tmp_path, "fsdp=4"), JAX_NUM_CPU_DEVICES="8"
    )
    assert_close_to_baseline(read_losses(stdout), tmp_path, baseline_run)


@pytest.mark.slow
def test_two_process_run_stops_and_resumes_on_one_process(data_directory, baseline_run, tmp_path):
    losses = stop_two_processes_and_resume(build_arguments(data_directory, tmp_path))
    assert_close_to_baseline(losses, tmp_path, baseline_run)


@pytest.mark.parametrize(
    ("novel_names_known", "expected"), [(False, ["above", "left of"]), (True, ["above", "left of", "below"])]
)
def test_recipe_keeps_novel_text_triplets_only_on_request(
    data_directory, tmp_path, novel_names_known, expected
):
    directory = write_text_scenes(tmp_path / "text", novel_names_known)
    _, _, *flags = build_arguments(data_directory, tmp_path, f"data.augmentation={directory}")
    inputs = load_run_inputs(recipe.DpaRecipe, load_config("dpa:tiny", flags), tmp_path, is_resuming=False)
    assert [scene.triplets[0].predicate for scene in inputs.resources.scenes.scenes] == expected


def test_report_marks_novel_names_and_omits_empty_tasks(data_directory, tmp_path):
    """The data has none of the split's novel predicates, so the restricted tasks do not apply."""
    scenes = write_text_scenes(tmp_path / "text", True, SPLITS["dpa"].novel_predicates)
    overrides = "data.split=dpa", "data.novel_predicates=", "data.validation=", f"data.augmentation={scenes}"
    assert main(build_arguments(data_directory, tmp_path / "run", *overrides)) == 0
    report = read_metrics(tmp_path / "run")
    assert report["split"] == "dpa, novel names known"
    assert not any(key.startswith("predcls-") for key in report)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.novel_predicates=above", "annotations of above, which this run holds out"),
        ("model.layout=layout", "annotations of below, which this run holds out"),
        # `start` is the config key of the initial checkpoint.
        ("start=layout", "layout is a layout scorer; use a DPA-SGG model"),
        ("model.prefix_length=120", "too long"),
        ("model.local_weight=2", "from 0 to 1"),
        ("data.augmentation=absent", "ovsgg augment"),
    ],
)
def test_training_rejects_invalid_config(data_directory, tmp_path, capsys, override, message):
    assert main(build_arguments(data_directory, tmp_path, override)) == 2
    assert message in capsys.readouterr().err


def test_training_rejects_start_trained_on_novel_class(data_directory, baseline_run, tmp_path, capsys):
    overrides = f"start={baseline_run.workdir}", "data.augmentation=", "data.novel_objects=red circle"
    assert main(build_arguments(data_directory, tmp_path, *overrides)) == 2
    assert "annotations of red circle" in capsys.readouterr().err


def test_resume_rejects_changed_stage_boundary(data_directory, baseline_run, tmp_path, capsys):
    workdir = shutil.copytree(baseline_run.workdir, tmp_path / "run")
    assert main(build_arguments(data_directory, workdir, "steps=5")) == 2
    assert "steps differs from the start of the run" in capsys.readouterr().err


@pytest.mark.slow
def test_study_matches_trainer_and_gains_from_layout_branch(data_directory, tmp_path, capsys):
    layout_flags = "--layout=layout:tiny", "--layout.steps=150"
    assert tables.main([*build_arguments(data_directory, tmp_path / "tables"), *layout_flags]) == 0
    output = capsys.readouterr().out
    results = json.loads((tmp_path / "tables/tables.json").read_text())
    rows = {label: seed_results[0] for label, seed_results in results.items()}
    assert rows["λ = 0.8"] == rows["+ augmentation"]
    cls_recall, recall = (
        rows[label]["restricted-base"]["R@50"] for label in ("CLS: the predicate's name", "+ layout")
    )
    assert re.search(rf"\| \+ layout .* \| \+{100 * (recall - cls_recall):.1f} \[", output)
    assert rows["+ layout"]["restricted-base"]["R@20"] > 0.9 > rows["+ global"]["restricted-base"]["R@20"]

    seed_directory = tmp_path / "tables/seed-0"
    overrides = (
        f"start={seed_directory / 'images'}",
        "steps=0",
        "epochs=0",
        f"model.layout={seed_directory / 'layout'}",
    )
    assert main(build_arguments(data_directory, tmp_path / "fused", *overrides)) == 0
    report = read_metrics(tmp_path / "fused")
    for key in ("R@20", "mR@20"):
        assert report[key] == pytest.approx(rows["+ layout"]["standard"][key])
        assert report[f"predcls-base/{key}"] == pytest.approx(rows["+ layout"]["restricted-base"][key])


@pytest.mark.slow
def test_tiny_preset_beats_chance(tmp_path):
    run_main_subprocess("--config=dpa:tiny", f"--workdir={tmp_path}", HF_HUB_OFFLINE="1")
    assert read_metrics(tmp_path)["predcls-base/R@20"] > 0.42  # Chance is 1/3.
