"""Pre-training on caption labels, and training from the result, through `python -m ovsgg_jax.main`.

The layout scorer predicts relations from class names and boxes, without pixels. The edge head is OvSGTR's
relation classifier. Caption labels are pseudo labels parsed from image captions.
"""

import dataclasses
import itertools
from unittest import mock

import pytest

import ovsgg_jax
from ovsgg_jax.graphs import Node, Relation, read_graphs, write_graphs
from ovsgg_jax.main import main
from ovsgg_jax.training import trainer
from ovsgg_jax.weights.hub import resolve_model
from tests.training.runs import (
    build_arguments,
    have_equal_weights,
    read_losses,
    read_metrics,
    run_main,
    write_shapes,
)

RANDOM_DETECTOR = "model.detector=random"
SMALL_HEAD = RANDOM_DETECTOR, "model.name_width=32", "model.image_features=False"


def add_rare_classes(graph, index):
    """Adds two objects and a relation whose classes occur in no other image, as in caption labels."""
    nodes = Node(f"thing {index}", (0, 0, 9, 9)), Node(f"item {index}", (5, 5, 20, 20))
    relation = Relation(len(graph.objects), f"verb {index}", len(graph.objects) + 1)
    return dataclasses.replace(graph, objects=graph.objects + nodes, relations=(*graph.relations, relation))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("captions")
    files = write_shapes(directory, pretraining=100, train=30, test=10)
    graphs = list(map(add_rare_classes, read_graphs(files["pretraining"]), itertools.count()))
    write_graphs(directory / "a.jsonl", graphs[:60])
    write_graphs(directory / "b.jsonl", graphs[60:])
    write_graphs(directory / "b, copy.jsonl", graphs[60:])
    return directory


@pytest.fixture(scope="module")
def caption_overrides(data_directory):
    return (
        f"data.train={data_directory}/a.jsonl, {data_directory}/b.jsonl",
        f"data.test={data_directory}/test.jsonl",
        "evaluation.tasks=predcls",
    )


@pytest.fixture(scope="module")
def head_workdir(caption_overrides, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("head")
    run_main(*build_arguments("pretrain:owlvit", workdir, *caption_overrides, *SMALL_HEAD, "steps=100"))
    return workdir


@pytest.mark.slow
def test_pretraining_learns_edge_head_from_two_caption_datasets(head_workdir):
    model, metrics = resolve_model(head_workdir), read_metrics(head_workdir)
    assert (len(model.objects), len(model.predicates), len(model.trained_predicates)) == (150, 50, 104)
    assert set(model.trained_predicates[:4]) == {"above", "below", "left of", "right of"}
    assert "verb 99" in model.trained_predicates
    assert metrics["predicates"] == 4  # Only the classes of the test split are evaluated.
    assert metrics["R@20"] > 0.8


@pytest.mark.slow
def test_training_starts_from_pretrained_edge_head(data_directory, head_workdir, tmp_path, capsys):
    # `start` is the config key of the initial checkpoint.
    paths = f"start={head_workdir}", f"data.train={data_directory}/train.jsonl"
    overrides = *paths, "steps=2", "optimizer.learning_rate=0"
    assert main(build_arguments("ovsgtr_owlvit", tmp_path, *overrides, RANDOM_DETECTOR)) == 2
    assert "add --config.model.name_width=32 --config.model.image_features=False" in capsys.readouterr().err

    stdout = run_main(
        *build_arguments("ovsgtr_owlvit", tmp_path, *overrides, *SMALL_HEAD, "data.novel_predicates=below")
    )
    student, teacher = resolve_model(tmp_path), resolve_model(head_workdir)
    assert "agreement with the teacher 100%" in stdout
    assert have_equal_weights(student.params, teacher.params)
    assert set(student.trained_predicates) == set(teacher.trained_predicates)


@pytest.mark.slow
def test_ovsgtr_pretraining_and_ovdr_each_compile_one_train_step(
    data_directory, caption_overrides, tmp_path, monkeypatch
):
    run_training_loop = mock.Mock(wraps=trainer.run_training_loop)
    monkeypatch.setattr(trainer, "run_training_loop", run_training_loop)
    teacher_workdir, student_workdir = tmp_path / "teacher", tmp_path / "student"
    schedule = "steps=30", "batch_size=4", "log_every=10"
    losses = read_losses(
        run_main(*build_arguments("pretrain:tiny", teacher_workdir, *caption_overrides, *schedule))
    )
    assert losses == sorted(losses, reverse=True)
    assert ovsgg_jax.load(teacher_workdir).predict(data_directory / "test/0.png", min_score=0).relations

    splits = f"data.train={data_directory}/train.jsonl", f"data.test={data_directory}/test.jsonl"
    run_main(*build_arguments("ovdr:tiny", student_workdir, f"start={teacher_workdir}", *splits, *schedule))
    tasks = [call.args[0] for call in run_training_loop.call_args_list]
    assert [task.train_step.func._cache_size() for task in tasks] == [1, 1]
    assert "novel_relation/mR@50" in read_metrics(student_workdir)
    assert b"train/retain" in next((student_workdir / "events").iterdir()).read_bytes()


@pytest.mark.parametrize(
    ("config", "overrides", "expected_message"),
    [
        ("pretrain:huge", [], "swint, swinb, tiny, owlvit"),
        ("pretrain:owlvit", [], "data.train: no data; set it to a graph file"),
        ("pretrain:owlvit", ["data.train={0}/a.jsonl,{0}/c.jsonl"], "c.jsonl"),
        ("pretrain:tiny", ["model.head=classifier"], "needs model.head=text"),
        (
            "ovsgtr_owlvit:tiny",
            ["data.train={0}/b, copy.jsonl", "start=layout"],
            "start: layout is a layout scorer; use an edge head",
        ),
    ],
)
def test_pretraining_rejects_invalid_config(
    data_directory, tmp_path, capsys, config, overrides, expected_message
):
    overrides = [override.format(data_directory) for override in overrides]
    assert main(build_arguments(config, tmp_path, *overrides)) == 2
    assert expected_message in capsys.readouterr().err
