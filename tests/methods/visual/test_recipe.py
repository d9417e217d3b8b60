"""Training runs of the visual scorer, and prediction with their models.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
Actions are the predicates that have a binary classifier, such as "holding".
"""

import dataclasses

import numpy as np
import PIL.Image
import pytest

import ovsgg_jax
from ovsgg_jax.cli import main as cli_main
from ovsgg_jax.graphs import Node, Relation, SceneGraph, read_graphs, write_graphs
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.main import main
from ovsgg_jax.weights.hub import resolve_model
from tests.training.runs import (
    build_arguments,
    disable_encoder_downloads,
    have_equal_weights,
    interrupt_after_checkpoint,
    read_metrics,
    run_main,
)

# The layout scorer was trained on neither "overheating" nor the passive "cooled by".
COLORS = {"overheating": (220, 30, 30), "cooled by": (30, 30, 220), "holding": (30, 220, 30)}
NODES = Node("robot", (4, 8, 32, 40)), Node("widget", (32, 8, 60, 40))


def write_color_graphs(directory, split_name, graph_count):
    """Writes graphs with identical names and boxes, in which the widget's color determines the predicate."""
    rng, graphs = np.random.default_rng(list(split_name.encode())), []
    for index in range(graph_count):
        predicate = list(COLORS)[index % len(COLORS)]
        pixels = rng.integers(96, 160, size=(48, 64, 3), dtype=np.uint8)
        pixels[8:40, 32:60] = COLORS[predicate] + rng.integers(-30, 30, size=3)
        PIL.Image.fromarray(pixels).save(path := directory / f"{split_name}-{index}.png")
        graphs.append(SceneGraph(str(path), 64, 48, NODES, (Relation(0, predicate, 1),)))
    write_graphs(directory / f"{split_name}.jsonl", graphs)
    return graphs


def build_tiny_arguments(workdir, train_path, *overrides):
    data = f"data.train={train_path}", "data.validation=", "data.test="
    return build_arguments("visual:tiny", workdir, *data, *overrides)


def predict_top_triplets(model_source, graphs):
    predictions = ovsgg_jax.load(model_source).predict_many(graphs, given="objects", top_k=1)
    return [(edge.subject, edge.predicate, edge.object) for graph in predictions for edge in graph.relations]


def list_triplets(graphs):
    return [(edge.subject, edge.predicate, edge.object) for graph in graphs for edge in graph.relations]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("colors")
    write_color_graphs(directory, "train", 18)
    write_color_graphs(directory, "test", 6)
    return directory


@pytest.fixture(scope="module")
def color_workdir(data_directory):
    """The workdir of the tiny preset, trained on `write_color_graphs` data with downloads disabled."""
    workdir = data_directory / "run"
    with disable_encoder_downloads():
        run_main(*build_tiny_arguments(workdir, data_directory / "train.jsonl", "steps=150"))
    return workdir


def test_training_learns_predicates_from_pixels_alone(color_workdir, data_directory):
    graphs = list(read_graphs(data_directory / "test.jsonl"))
    assert predict_top_triplets(color_workdir, graphs) == list_triplets(graphs)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mix.actions=0.9", "mix must sum to at most 0.9"),
        ("noise.features=1.0", "noise.features is 1.0, and must be less than 1"),
        ("model.action_weight=0.0", "model.action_weight is 0.0, and must be above 0"),
        ("batch_size=8", "batch_size is 8, and must be at least 32"),
        ("data.actions=missing.jsonl", "data.actions: missing.jsonl does not exist"),
        ("model.image_encoder=dino", "model.image_encoder: 'dino' is neither a directory"),
        ("model.sentence_encoder=minilm", "model.sentence_encoder: 'minilm' is neither a directory"),
        ("model.detector=./missing", "model.detector: "),
        ("start=./missing", "start: "),
        ("start=visual", "To fine-tune a visual scorer, use --config=finetune"),
    ],
)
def test_training_rejects_invalid_config(override, message, data_directory, tmp_path, capsys):
    assert main(build_tiny_arguments(tmp_path, data_directory / "train.jsonl", override)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("visual", "python -m ovsgg_jax.data_prep.layout --images DIR"),
        ("visual:huge", "unknown preset 'huge'"),
    ],
)
def test_training_rejects_preset_without_data(config, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([f"--config={config}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("train_image", "action_image", "message"),
    [
        (None, "train-1.png", "without images, use --config=layout"),
        ("train-0.png", None, 'data.actions has no graph with an "image"'),
        ("missing.png", "absent.png", "no training image can be read"),
        ("missing.png", "train-1.png", "data.train has no readable image"),
        ("train-0.png", "missing.png", "data.actions has no readable image"),
    ],
)
def test_training_rejects_data_without_images(train_image, action_image, message, tmp_path, capsys):
    graph, _ = write_color_graphs(tmp_path, "train", 2)
    for name, image in (("train", train_image), ("actions", action_image)):
        image_path = image and str(tmp_path / image)
        write_graphs(tmp_path / f"{name}.jsonl", [dataclasses.replace(graph, image=image_path, id=name)])
    override = f"data.actions={tmp_path / 'actions.jsonl'}"
    assert main(build_tiny_arguments(tmp_path / "run", tmp_path / "train.jsonl", override)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_tiny_preset_learns_shapes(tmp_path, monkeypatch):
    monkeypatch.setattr("ovsgg_jax.datasets.shapes.SPLIT_SIZES", {"train": 200, "validation": 3, "test": 20})
    run_main("--config=visual:tiny", f"--workdir={tmp_path}")
    assert read_metrics(tmp_path)["R@20"] > 0.9


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(data_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    action_graphs = write_color_graphs(tmp_path, "actions", 6)
    arguments = data_directory / "train.jsonl", "data.actions=actions.jsonl", "steps=6", "checkpoint_every=3"
    run_main(*build_tiny_arguments("uninterrupted", *arguments))
    with interrupt_after_checkpoint():
        assert main(build_tiny_arguments("resumed", *arguments)) == 130
    write_graphs("actions.jsonl", action_graphs[:3])
    assert main(build_tiny_arguments("resumed", *arguments)) == 2
    assert "data.actions has changed" in capsys.readouterr().err
    write_graphs("actions.jsonl", action_graphs)
    assert "Resuming from step 3" in run_main(*build_tiny_arguments("resumed", *arguments))
    assert have_equal_weights(resolve_model("uninterrupted").params, resolve_model("resumed").params)


@pytest.mark.slow
@pytest.mark.parametrize("detector", ["default", "owlv2", "grounding-dino"])
def test_predict_command_uses_detector(detector, color_workdir, data_directory, tmp_path):
    from tests.weights.transformers_models import build_grounding_dino, save_owlv2  # It imports PyTorch.

    if detector == "owlv2":
        save_owlv2(tmp_path / detector)
    elif detector == "grounding-dino":
        build_grounding_dino().save_pretrained(tmp_path / detector)
    options = [] if detector == "default" else [f"--detector={tmp_path / detector}"]
    options += f"--model={color_workdir}", "--objects=cat,ox", "--min-score=0", "--top-k=5"
    assert (
        cli_main(["predict", str(data_directory / "test-0.png"), *options, f"--out={tmp_path / 'out'}"]) == 0
    )
    (graph,) = read_graphs(tmp_path / "out/graphs.jsonl")
    assert {node.name for node in graph.objects} <= {"cat", "ox"}
    assert len(graph.relations) == 5
    assert all(edge.predicate in COLORS and 0 < edge.score <= 1 for edge in graph.relations)


@pytest.mark.slow
def test_calibration_matches_detection_scores_to_annotated_fraction(data_directory, tmp_path):
    """The detector has random weights, so few of its boxes match an annotated box."""
    overrides = "steps=2", "calibration_images=6"
    run_main(*build_tiny_arguments(tmp_path, data_directory / "train.jsonl", *overrides))
    model, image = resolve_model(tmp_path), data_directory / "test-0.png"
    uncalibrated_model = dataclasses.replace(
        model, config=dataclasses.replace(model.config, calibration_dim=0, verified_classes=())
    )
    calibrated_score, uncalibrated_score = (
        np.mean([node.score for node in Predictor(source).predict(image, min_score=0).objects])
        for source in (model, uncalibrated_model)
    )
    assert calibrated_score < 0.1 < uncalibrated_score
