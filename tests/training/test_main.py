"""`python -m ovsgg_jax.main` with OvSGTR: a short run from random weights, and slow complete runs.

`ovdr:tiny` is a small OvSGTR with novel objects and predicates (OvD+R), trained on synthetic shapes. The edge
head is OvSGTR's relation classifier.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import jax
import pytest

from ovsgg_jax import cli
from ovsgg_jax.evaluation import Evaluator, FrequencyBaseline
from ovsgg_jax.graphs import read_graphs, write_graphs
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.main import main
from ovsgg_jax.models.ovsgtr import init_ovsgtr_params
from ovsgg_jax.weights.folder import save_model
from ovsgg_jax.weights.hub import resolve_model
from tests.tiny_model import build_random_model
from tests.training.runs import (
    build_arguments,
    build_short_run_arguments,
    have_equal_weights,
    read_losses,
    read_metrics,
    run_main,
    run_main_subprocess,
    write_shapes,
)

SHAPE_PREDICATES = ("above", "below", "left of", "right of")


class ShortRun(NamedTuple):
    workdir: Path
    overrides: tuple[str, ...]
    stdout: str


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The input directory of `build_short_run_arguments`, with a random model and a few scenes."""
    directory = tmp_path_factory.mktemp("inputs")
    # "shapes" is the synthetic dataset.
    write_shapes(directory / "shapes", train=24, validation=4, test=8)
    model = dataclasses.replace(build_random_model(), trained_predicates=SHAPE_PREDICATES)
    save_model(model, directory / "pretraining")
    return directory


@pytest.fixture(scope="module")
def short_run(inputs, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("short_run")
    splits = (
        f"data.{split_name}={inputs}/shapes/{split_name}.jsonl" for split_name in ("validation", "test")
    )
    overrides = *splits, "checkpoint_every=3"
    return ShortRun(workdir, overrides, run_main(*build_short_run_arguments(inputs, workdir, *overrides)))


def copy_workdir(workdir, destination, *ignored_names):
    return shutil.copytree(workdir, destination, ignore=shutil.ignore_patterns(*ignored_names))


def assert_workdir_has_distilled_run(workdir, teacher_directory):
    assert json.loads((workdir / "config.json").read_text())["batch_size"] == 16
    (event_file,) = (workdir / "events").iterdir()
    # "retain" is the distillation loss, and "agreement" compares the student's predictions with the
    # teacher's.
    for tag in (b"train/retain", b"train/agreement", b"validation/R_50", b"parameters/text_summary"):
        assert tag in event_file.read_bytes()
    teacher, student = resolve_model(teacher_directory), resolve_model(workdir)
    unchanged_modules = {
        name for name in student.params if have_equal_weights(student.params[name], teacher.params[name])
    }
    assert unchanged_modules == {"swin", "bert", "label_embedding"}
    assert set(student.novel) == {"white square", "purple hexagon", "below"}
    checkpoint_metadata = next((workdir / "checkpoints/steps").rglob("_METADATA")).read_text()
    assert "edge_head" in checkpoint_metadata
    assert "swin" not in checkpoint_metadata


@pytest.mark.slow
def test_main_trains_only_unfrozen_modules_and_writes_workdir(inputs, short_run):
    assert_workdir_has_distilled_run(short_run.workdir, inputs / "pretraining")
    assert len(read_losses(short_run.stdout)) == 6
    assert "Trainable parameters: " in short_run.stdout


@pytest.mark.slow
def test_main_resumes_without_initial_weights(inputs, short_run, tmp_path):
    workdir = copy_workdir(short_run.workdir, tmp_path / "run", "model", "best.json")
    shutil.rmtree(workdir / "checkpoints/steps/6")
    record = json.loads((workdir / "config.json").read_text())
    # `start` is the initial checkpoint, and `compare_every` the interval of teacher comparisons.
    (workdir / "config.json").write_text(json.dumps(record | {"start": "deleted"}))
    overrides = *short_run.overrides, "start=deleted", "data.test=", "compare_every=0"
    stdout = run_main(*build_short_run_arguments(inputs, workdir, *overrides))
    assert read_losses(stdout) == read_losses(short_run.stdout)[3:]
    assert have_equal_weights(resolve_model(workdir).params, resolve_model(short_run.workdir).params)


@pytest.mark.slow
def test_eval_mode_reproduces_final_metrics(short_run, tmp_path):
    workdir = copy_workdir(short_run.workdir, tmp_path / "run", "metrics.json")
    expected = read_metrics(short_run.workdir)
    run_main(*build_arguments("ovdr:tiny", workdir), "--mode=eval")
    assert read_metrics(workdir) == expected
    assert expected["predcls/R@50"] > 0

    run_main(*build_arguments("ovdr:tiny", workdir, "evaluation.tasks=predcls"), "--mode=eval")
    assert read_metrics(workdir)["task"] == "predcls"
    assert json.loads((workdir / "metrics.1.json").read_text()) == expected


def run_with_unreadable_test_image(inputs, workdir, *overrides):
    """Tests on two images, the first of which is unreadable. Returns the exit status."""
    test_file = workdir.with_name("test.jsonl")
    graphs = [graph for graph in read_graphs(inputs / "shapes/test.jsonl") if graph.relations][:2]
    write_graphs(test_file, [dataclasses.replace(graphs[0], image=str(test_file)), graphs[1]])
    return main(build_short_run_arguments(inputs, workdir, *overrides, f"data.test={test_file}"))


@pytest.mark.slow
def test_main_skips_unreadable_test_image_and_exits_with_status_1(inputs, short_run, tmp_path, capsys):
    workdir = copy_workdir(short_run.workdir, tmp_path / "run")
    assert run_with_unreadable_test_image(inputs, workdir, *short_run.overrides) == 1
    assert "Skipped" in capsys.readouterr().err
    assert read_metrics(workdir)["images"] == 2
    assert read_metrics(workdir)["predcls/R@50"] <= 0.5


@pytest.mark.slow
def test_main_counts_relations_of_unreadable_test_image_as_missed(tiny_workdir, tmp_path):
    assert run_with_unreadable_test_image(tiny_workdir, tmp_path / "run") == 1
    assert read_metrics(tmp_path / "run")["images"] == 2
    assert 0 < read_metrics(tmp_path / "run")["R@50"] <= 0.5


@pytest.mark.slow
def test_tiny_preset_outperforms_untrained_model_and_frequency_baseline(tiny_workdir):
    model = resolve_model(tiny_workdir)
    random_params = jax.jit(init_ovsgtr_params, static_argnums=0)(model.config, jax.random.key(0))
    test_graphs = list(read_graphs(tiny_workdir / "shapes/test.jsonl"))
    untrained_predictions = Predictor(dataclasses.replace(model, params=random_params)).predict_many(
        test_graphs
    )
    baseline = FrequencyBaseline(read_graphs(tiny_workdir / "shapes/train.jsonl"))
    baseline_evaluator, untrained_evaluator = Evaluator(), Evaluator()
    for ground_truth, prediction in zip(test_graphs, untrained_predictions, strict=True):
        untrained_evaluator.add(ground_truth, prediction)
        baseline_evaluator.add(ground_truth, baseline.predict(ground_truth))

    metrics = read_metrics(tiny_workdir)
    assert min(metrics["R@20"], metrics["novel_relation/R@20"], metrics["novel_object/R@20"]) > 0.8
    # The baseline receives the ground-truth boxes and classes, and the model does not.
    assert max(untrained_evaluator.result()["R@20"], baseline_evaluator.result()["R@20"]) < 0.4


@pytest.mark.slow
def test_tiny_preset_distills_its_pretraining_run(tiny_workdir):
    assert_workdir_has_distilled_run(tiny_workdir, tiny_workdir / "pretraining")


@pytest.mark.slow
def test_predict_and_evaluate_commands_reproduce_run_metrics(tiny_workdir, tmp_path, capsys):
    test_file = tiny_workdir / "shapes/test.jsonl"
    options = f"--model={tiny_workdir}", "--top-k=100", "--min-score=0", "--no-draw", f"--out={tmp_path}"
    assert cli.main(["predict", str(test_file), *options]) == 0
    capsys.readouterr()
    options = f"--truth={test_file}", f"--predictions={tmp_path / 'graphs.jsonl'}", "--json", "--box-ap"
    assert cli.main(["evaluate", *options]) == 0
    report, expected = json.loads(capsys.readouterr().out), read_metrics(tiny_workdir)
    for key in ("R@20", "R@100", "mR@50", "AP"):
        assert report[key] == pytest.approx(expected[key], abs=1e-9)


@pytest.mark.slow
def test_eval_mode_evaluates_trained_model_on_another_task(tiny_workdir, tmp_path):
    workdir = copy_workdir(tiny_workdir, tmp_path / "run", "metrics.json")
    run_main(*build_arguments("ovdr:tiny", workdir), "--mode=eval")
    assert read_metrics(workdir) == read_metrics(tiny_workdir)
    run_main(*build_arguments("ovdr:tiny", workdir, "evaluation.tasks=sgcls"), "--mode=eval")
    assert read_metrics(workdir)["task"] == "sgcls"
    assert read_metrics(workdir)["R@20"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "--config=closed:tiny",
        "--config=ovd:tiny",
        "--config=ovr:tiny",
        "--config=ovr:tiny --config.loss.distillation=labels --config.protocol=published",
        "--config=ovdr:tiny --config.model.dtype=bfloat16 --config.model.relation_queries=2",
    ],
)
def test_tiny_preset_of_each_config_learns(arguments, tmp_path):
    run_main_subprocess(*arguments.split(), f"--workdir={tmp_path}")
    # `ovd` has no pre-training, so it cannot learn its novel objects.
    assert read_metrics(tmp_path)["base_object/R@50" if "ovd:" in arguments else "R@50"] > 0.6


@pytest.mark.slow
def test_main_reduces_loss_on_real_images_with_augmentation_and_denoising(real_data, tmp_path):
    workdir, test_file = tmp_path / "run", tmp_path / "test.jsonl"
    write_graphs(test_file, list(read_graphs(real_data / "vrd/graphs_test.jsonl"))[:4])
    overrides = [f"data.train={real_data / 'vrd/graphs_train.jsonl'}", f"data.test={test_file}"]
    overrides += ["steps=60", "batch_size=4", "log_every=20"]
    overrides += ["data.flip=True", "data.crop=True", "evaluation.tasks=predcls"]
    losses = read_losses(run_main_subprocess(*build_arguments("closed:tiny", workdir, *overrides)))
    assert losses == sorted(losses, reverse=True)
    assert read_metrics(workdir)["images"] == 4


def test_main_reports_all_missing_inputs_together(tmp_path, monkeypatch, capsys):
    def fail_download(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    monkeypatch.chdir(tmp_path)
    assert main(["--config=ovdr"]) == 2
    stderr = capsys.readouterr().err
    for expected in ("data.train", "data.test", "vg_data.tar.gz", "vg-pretrain-coco-swinb.pth", "ovdr:tiny"):
        assert expected in stderr
    assert "ovsgg prepare vg150 DIR --out data/vg150" in stderr
    assert not list(tmp_path.iterdir())


def test_main_rejects_teacher_without_trained_edge_head(inputs, tmp_path, capsys):
    save_model(build_random_model(kind="classifier"), tmp_path / "classifier")
    assert (
        main(build_short_run_arguments(inputs, tmp_path / "run", f"teacher={tmp_path / 'classifier'}")) == 2
    )
    assert main(build_short_run_arguments(inputs, tmp_path / "run", "start=", "pretraining_steps=0")) == 2
    assert capsys.readouterr().err.count("has no trained edge head") == 2


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--config=ovdr:huge", "unknown preset 'huge'"),
        ("--config=configs/absent.py", "neither a file nor"),
        ("--config=ovdr:tiny --config.step=3", "'step'. Did you mean --config.steps or"),
        ("--config=ovdr:tiny --config.data.trian=x", "trian"),
        ("--config=ovdr:tiny --config.steps=many", "many"),
        ("--config=ovdr:tiny --config.steps=-1", "at least 0"),
        ("--config=ovdr:tiny --steps=3", "steps"),
        ("--config=ovdr:tiny --config.batch-size=8", "_ and not -"),
        ("--config=ovdr:tiny --config.data.flip False", "KEY=VALUE"),
        ("--config=ovdr:tiny --config.optimizer.decay_after=11", "at most 1"),
        ("--config=ovdr:tiny --config.microbatches=3", "must be a multiple"),
        ("--config=ovdr:tiny --processes=2", "pass all of"),
        ("--config=ovdr:tiny --config.protocol=clean", "standard, published"),
        ("--config=ovdr:swint --config.data.short_side=100", "too small"),
    ],
)
def test_main_rejects_invalid_arguments(arguments, expected_message, tmp_path, capsys):
    assert main([*arguments.split(), f"--workdir={tmp_path}"]) == 2
    assert expected_message in capsys.readouterr().err.strip().splitlines()[0]


def test_main_rejects_novel_class_missing_from_data(inputs, tmp_path, capsys):
    assert main(build_short_run_arguments(inputs, tmp_path, "data.novel_predicates=bellow")) == 2
    assert "not in the data: bellow" in capsys.readouterr().err


def test_main_does_not_modify_unrelated_directory(tmp_path):
    (tmp_path / "config.json").write_text('{"unrelated": 1}')
    assert main(build_arguments("ovdr:tiny", tmp_path)) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"unrelated": 1}']


def test_main_rejects_unknown_key_before_connecting_to_other_processes(monkeypatch, capsys):
    monkeypatch.setattr(
        "ovsgg_jax.training.multihost.initialize_distributed", lambda *_: pytest.fail("connected")
    )
    assert main(["--config=ovdr:tiny", "--config.stpes=1", "--distributed"]) == 2
    assert "stpes" in capsys.readouterr().err
