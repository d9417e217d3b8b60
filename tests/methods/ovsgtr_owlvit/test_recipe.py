"""End-to-end tests of the edge head on frozen OWL-ViT.

The edge head is OvSGTR's relation classifier.
"""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

import ovsgg_jax
from ovsgg_jax import cli
from ovsgg_jax.datasets import shapes
from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.detectors import owlvit
from ovsgg_jax.detectors.feature_cache import compute_content_key, get_feature_cache_directory
from ovsgg_jax.graphs import Node, Relation, read_graphs, write_graphs
from ovsgg_jax.main import main
from ovsgg_jax.training.checkpoints import CheckpointStore
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.owlvit import load_owlvit
from tests.training.runs import have_equal_weights, read_metrics

CONFIG_FLAG = f"--config={Path(__file__).parents[3] / 'configs' / 'ovsgtr_owlvit.py'}:tiny"
SPLIT_SIZES = {"train": 150, "validation": 5, "test": 20}


def relabel_by_color(graph):
    """Returns `graph` with predicates that depend only on the subject's color, which its class omits."""
    is_warm = [node.name.startswith(("red", "yellow", "white")) for node in graph.objects]
    relations = tuple(
        Relation(subject, "Warming" if is_warm[subject] else "cooling", object_)
        for subject, object_ in itertools.permutations(range(len(is_warm)), 2)
    )
    nodes = tuple(Node("shape", node.box) for node in graph.objects)
    return dataclasses.replace(graph, objects=nodes, relations=relations)


def run_training(data_directory, workdir, *overrides, file_prefix="color-"):
    defaults = [f"data.{name}={data_directory}/{file_prefix}{name}.jsonl" for name in SPLIT_SIZES]
    defaults += ["steps=200", "checkpoint_every=100", "validate_every=200"]
    flags = [f"--config.{override}" for override in (*defaults, *overrides)]
    return main([CONFIG_FLAG, f"--workdir={workdir}", *flags])


def run_predict(*arguments, output_directory):
    assert cli.main(["predict", *map(str, arguments), "--no-draw", f"--out={output_directory}"]) == 0
    return list(read_graphs(output_directory / "graphs.jsonl"))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    with mock.patch.object(shapes, "SPLIT_SIZES", SPLIT_SIZES):
        for name in SPLIT_SIZES:
            graphs = read_graphs(shapes.shapes_file(directory, name))
            write_graphs(directory / f"color-{name}.jsonl", map(relabel_by_color, graphs))
    return directory


@pytest.fixture(scope="module")
def trained_workdir(data_directory, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("trained")
    assert run_training(data_directory, workdir) == 0
    return workdir


@pytest.fixture
def image_encoder_spy():
    with mock.patch.object(owlvit, "run_owlvit", wraps=owlvit.run_owlvit) as spy:
        yield spy


def test_training_learns_color_from_image_features(trained_workdir):
    assert read_metrics(trained_workdir)["R@20"] > 0.85


@pytest.mark.slow
def test_training_cannot_learn_color_without_image_features(data_directory, tmp_path):
    assert run_training(data_directory, tmp_path, "model.image_features=False") == 0
    assert read_metrics(tmp_path)["R@20"] < 0.65


@pytest.mark.slow
def test_training_learns_geometry_without_image_encoder(data_directory, tmp_path, image_encoder_spy):
    overrides = "model.image_features=False", "data.novel_predicates=below"
    assert run_training(data_directory, tmp_path, *overrides, file_prefix="") == 0
    # ngR is recall without the graph constraint. It is needed because a random text encoder embeds the novel
    # "below" close to "above".
    assert read_metrics(tmp_path)["base_relation/ngR@20"] > 0.95
    assert json.loads((tmp_path / "best.json").read_text())["R@50"] > 0.95
    assert resolve_model(tmp_path).predicates == ("above", "left of", "right of")
    image_encoder_spy.assert_not_called()


def test_predict_matches_run_metrics_without_caching_features(
    data_directory, trained_workdir, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("OVSGG_CACHE", str(tmp_path / "cache"))
    ground_truth, output_directory = data_directory / "color-test.jsonl", tmp_path / "out"
    options = f"--model={trained_workdir}", "--given-objects", "--top-k=100", "--min-score=0"
    graphs = run_predict(ground_truth, *options, output_directory=output_directory)
    assert {edge.predicate for graph in graphs for edge in graph.relations} == {"Warming", "cooling"}
    capsys.readouterr()
    predictions = output_directory / "graphs.jsonl"
    assert cli.main(["evaluate", f"--truth={ground_truth}", f"--predictions={predictions}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["R@20"] == pytest.approx(read_metrics(trained_workdir)["R@20"])
    assert not get_feature_cache_directory().exists()


def test_predict_detects_boxes_with_unseen_vocabulary(data_directory, trained_workdir, tmp_path):
    options = (
        f"--model={trained_workdir}",
        "--objects=disc,tile",
        "--predicates=heating,chilling",
        "--min-score=0",
    )
    (graph,) = run_predict(data_directory / "test/0.png", *options, output_directory=tmp_path)
    assert len(graph.relations) == 20
    assert {node.name for node in graph.objects} <= {"disc", "tile"}
    assert {edge.predicate for edge in graph.relations} <= {"heating", "chilling"}


def test_score_depends_only_on_its_pair_and_predicate(data_directory, trained_workdir):
    model, image = ovsgg_jax.load(trained_workdir), data_directory / "test/0.png"
    boxes = [(2, 2, 20, 20), (40, 41, 41, 42), (30, 30, 30, 30)]  # The last two have areas of 1 and 0 pixels.

    def get_score(box_count, predicates):
        """Returns the score of the last of `predicates` for the first two boxes."""
        inputs = {"boxes": boxes[:box_count], "names": ["shape"] * box_count}
        graph = model.predict(image, predicates=predicates, min_score=0, predicates_per_pair=2, **inputs)
        scores = {(edge.subject, edge.predicate, edge.object): edge.score for edge in graph.relations}
        return scores[0, predicates[-1], 1]

    assert get_score(2, ["cooling"]) == pytest.approx(get_score(3, ["near", "cooling"]), rel=1e-4)
    assert get_score(2, ["cooling"]) == get_score(2, ["cools"]) != get_score(2, ["chilling"])
    classified = model.predict(image, boxes=boxes, min_score=0)
    assert [(node.name, node.box) for node in classified.objects] == [("shape", box) for box in boxes]


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run_and_recomputes_only_corrupt_features(
    data_directory, trained_workdir, tmp_path, image_encoder_spy
):
    moved_directory, workdir = shutil.copytree(data_directory, tmp_path / "moved"), tmp_path / "run"
    encoder = load_owlvit("random")
    pixels = encoder.resize_image(load_graph_image(next(read_graphs(data_directory / "color-train.jsonl"))))
    cache_directory = get_feature_cache_directory() / f"v1-{encoder.image_checksum}-float32"
    cache_file = cache_directory / f"{compute_content_key(pixels.tobytes())}.npz"
    cache_file.write_bytes(cache_file.read_bytes()[:100])
    original_save = CheckpointStore.save

    def save_and_crash(*arguments):
        original_save(*arguments)
        raise RuntimeError("simulated crash")

    with (
        mock.patch.object(CheckpointStore, "save", save_and_crash),
        pytest.raises(RuntimeError, match="simulated"),
    ):
        run_training(moved_directory, workdir)
    assert run_training(moved_directory, workdir) == 0
    assert have_equal_weights(resolve_model(workdir).params, resolve_model(trained_workdir).params)
    image_encoder_spy.assert_called_once()


def test_evaluation_encodes_edited_image_once_for_all_tasks(
    data_directory, trained_workdir, tmp_path, image_encoder_spy
):
    workdir = shutil.copytree(trained_workdir, tmp_path / "run")
    graph = next(read_graphs(data_directory / "color-test.jsonl"))
    Image.open(graph.image).rotate(90).save(tmp_path / "rotated.png")
    write_graphs(
        tmp_path / "test.jsonl", [graph, dataclasses.replace(graph, image=str(tmp_path / "rotated.png"))]
    )
    flags = f"--config.data.test={tmp_path / 'test.jsonl'}", "--config.evaluation.tasks=predcls,sgcls"
    assert main([CONFIG_FLAG, f"--workdir={workdir}", "--mode=eval", *flags]) == 0
    image_encoder_spy.assert_called_once()


@pytest.mark.slow
def test_training_skips_unreadable_image_and_keeps_features_aligned(data_directory, tmp_path, capsys):
    directory = shutil.copytree(data_directory, tmp_path / "data")
    (directory / "train/0.png").write_bytes(b"invalid")
    assert run_training(directory, tmp_path / "run") == 1
    assert "train/0.png: not an image" in capsys.readouterr().err
    assert read_metrics(tmp_path / "run")["R@20"] > 0.85


def test_predict_rejects_detector_with_different_checksum(data_directory, trained_workdir, tmp_path, capsys):
    model_directory = shutil.copytree(trained_workdir / "model", tmp_path / "model")
    metadata = json.loads((model_directory / "ovsgg.json").read_text())
    assert metadata["detector"] == "random"
    (model_directory / "ovsgg.json").write_text(json.dumps(metadata | {"detector_checksum": "0"}))
    image = str(data_directory / "test/0.png")
    assert cli.main(["predict", image, f"--model={model_directory}", f"--out={tmp_path / 'out'}"]) == 2
    assert "differ from those that this model was trained with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=", "data.train: "),
        ("model.detector=nowhere", "model.detector: 'nowhere' is neither a directory"),
        ("model.dropout=1", "less than 1"),
        (f"data.predicates=warming,cooling,{'x' * 200}", "too long"),
    ],
)
def test_training_rejects_invalid_config(data_directory, tmp_path, capsys, override, message):
    assert run_training(data_directory, tmp_path, override) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "checkpoints").exists()
