"""The default model with its pretrained weights. The first run downloads OWL-ViT and DINOv2.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
"""

import dataclasses
import itertools
import json
import re

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image

import ovsgg_jax
from ovsgg_jax import Node, SceneGraph, cli
from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.datasets.photos import sample_photo
from ovsgg_jax.evaluation import Evaluator
from ovsgg_jax.graphs import read_graphs, write_graphs
from ovsgg_jax.graphs.box_iou import compute_same_class_iou_matrix
from tests.inference.graph_assertions import assert_is_thresholded, list_relations

RIDER_GRAPH = SceneGraph(
    "absent.jpg", 640, 480, (Node("man", (250, 40, 380, 330)), Node("horse", (120, 170, 540, 460)))
)


@pytest.fixture(scope="module")
def predictor():
    return ovsgg_jax.load()


@pytest.fixture(scope="module")
def sample_graph(predictor):
    return predictor.predict(sample_photo())


def list_triplets(graph):
    # `triplet` returns a relation's three names.
    return [graph.triplet(relation) for relation in graph.relations]


def test_predict_command_runs_on_sample_image(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["predict", "--sample"]) == 0
    assert "cup - on - plate" in capsys.readouterr().out
    assert len(list(tmp_path.glob("graphs/1/drawings/*.jpg"))) == 1


def test_layout_scorer_needs_no_image_for_given_objects(tmp_path):
    write_graphs(tmp_path / "boxes.jsonl", [RIDER_GRAPH])
    options = ["--given-objects", "--predicates", "feeding,riding,under", "--out", str(tmp_path / "out")]
    assert cli.main(["predict", str(tmp_path / "boxes.jsonl"), "--model", "layout", *options]) == 0
    assert list_triplets(next(read_graphs(tmp_path / "out/graphs.jsonl"))) == [("man", "riding", "horse")]


def test_predict_command_skips_only_graphs_whose_image_is_missing(sample_graph, tmp_path, capsys):
    graphs = [dataclasses.replace(RIDER_GRAPH, image=None), RIDER_GRAPH, sample_graph]
    write_graphs(tmp_path / "boxes.jsonl", graphs)
    command = ["predict", str(tmp_path / "boxes.jsonl"), "--given-objects", f"--out={tmp_path / 'out'}"]
    for expected_summary in ("Wrote 2 graphs", "kept 2 from earlier runs"):
        assert cli.main(command) == 1
        stderr = capsys.readouterr().err
        assert re.search(r"absent\.jpg.*use --model layout", stderr)
        assert expected_summary in stderr
    without_image, with_image = read_graphs(tmp_path / "out/graphs.jsonl")
    assert (without_image.image, with_image.image) == (None, sample_graph.image)
    assert without_image.relations
    assert ("cup", "on", "plate") in list_triplets(with_image)


def test_empty_graph_explanation_states_threshold_of_top_relation(predictor):
    explanations, source = [], dataclasses.replace(RIDER_GRAPH, image=None)
    (graph,) = predictor.predict_many(
        [source], predicates=["drinking from"], given="objects", on_empty=explanations.append
    )
    assert not graph.relations
    threshold = predictor._method.get_thresholds(None, "objects").top_relation
    assert explanations[0].cause.endswith(f"below the threshold {threshold:g}")


def test_predict_classifies_input_boxes(predictor, sample_graph):
    graph = predictor.predict(sample_photo(), boxes=[node.box for node in sample_graph.objects])
    assert [node.name for node in graph.objects] == [node.name for node in sample_graph.objects]


@pytest.mark.parametrize("intensity", [0, 128, 255])
def test_predict_explains_empty_graph_of_uniform_image(predictor, intensity, caplog):
    assert predictor.predict(np.full((480, 640, 3), intensity, np.uint8)) == SceneGraph(None, 640, 480)
    if intensity == 0:
        assert "Nothing was detected" in caplog.text
        assert "other object names" in caplog.text


@pytest.mark.usefixtures("sample_graph")  # It compiles the programs.
def test_predict_does_not_recompile_for_new_vocabulary(predictor):
    objects, predicates = ["Saucer", "espresso cup"], ["resting on"]
    predictor.resolve_vocabulary(objects, predicates)  # The text encoder may not have been compiled yet.
    with jax.no_tracing():
        graph = predictor.predict(sample_photo(), objects, predicates, top_k=1, min_score=0)
    assert list_triplets(graph) == [("espresso cup", "resting on", "Saucer")]


def test_predict_applies_exif_orientation(predictor, sample_graph, tmp_path):
    exif, path = Image.Exif(), tmp_path / "café 1.WEBP"
    exif[ExifTags.Base.Orientation] = 6  # Rotate clockwise for display.
    open_image(sample_photo()).rotate(90, expand=True).save(path, lossless=True, exif=exif)
    assert dataclasses.replace(predictor.predict(path), image=sample_graph.image) == sample_graph


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_predict_detects_objects_throughout_panorama(predictor, axis):
    image = np.asarray(open_image(sample_photo()))
    graph = predictor.predict(np.concatenate([image] * 4, axis), ["cup", "plate"], ["on"])
    cup_boxes = np.array([node.box for node in graph.objects if node.name == "cup"])
    centers = (cup_boxes[:, 1 - axis] + cup_boxes[:, 3 - axis]) / 2
    assert set(centers // image.shape[axis]) == {0, 1, 2, 3}
    assert list_triplets(graph).count(("cup", "on", "plate")) >= 4


@pytest.mark.parametrize(
    ("model_name", "image_range"),
    [
        pytest.param("visual", slice(0, 2), id="visual-0-1"),
        pytest.param("visual", slice(2, 5), id="visual-2-4", marks=pytest.mark.slow),
        pytest.param("layout", slice(0, 1), id="layout-0"),
        pytest.param("layout", slice(1, 5), id="layout-1-4", marks=pytest.mark.slow),
    ],
)
def test_default_output_is_sparse_and_has_no_duplicate_boxes(predictor, model_name, image_range, real_data):
    if model_name != ovsgg_jax.DEFAULT_MODEL:
        predictor = ovsgg_jax.load(model_name)
    paths = sorted((real_data / "vrd/sg_train_images").iterdir())[image_range]
    for graph in predictor.predict_many(paths):
        boxes = np.array([node.box for node in graph.objects])
        assert (boxes >= 0).all()
        assert (boxes <= (graph.width, graph.height) * 2).all()
        nodes = [Node("thing", node.box) for node in graph.objects]
        iou = compute_same_class_iou_matrix(nodes, nodes, inclusive=False)
        for first, second in itertools.combinations(range(len(nodes)), 2):
            min_score = min(graph.objects[first].score, graph.objects[second].score)
            assert iou[first, second] <= (0.9 if model_name == "visual" and min_score > 0.5 else 0.7)
        assert 0 < len(graph.relations) < len(graph.objects)
        # The visual scorer has a lower threshold for the best relation only.
        best_score, *other_scores = (relation.score for relation in graph.relations)
        best_threshold, threshold = {"visual": (0.2, 0.22), "layout": (0.25, 0.25)}[model_name]
        assert best_threshold <= best_score <= 1
        assert all(threshold <= score <= 1 for score in other_scores)


def test_default_output_is_subset_of_full_ranking(predictor, sample_graph):
    full_graph = predictor.predict(sample_photo(), min_score=0, top_k=200)
    assert set() < set(list_relations(sample_graph)) < set(list_relations(full_graph))


def test_distinct_drops_only_duplicate_detections(predictor):
    full_graph = predictor.predict(sample_photo(), min_score=0.1)
    graph = predictor.predict(sample_photo(), min_score=0.1, distinct=True)
    assert len({node.box for node in full_graph.objects}) < len(full_graph.objects)
    assert len({node.box for node in graph.objects}) == len(graph.objects)
    expected = [row for row in list_relations(full_graph) if {row[0], row[2]} <= set(graph.objects)]
    assert list_relations(graph)[: len(expected)] == expected != []


def test_min_score_keeps_relation_with_full_image_box(real_data, tmp_path):
    path, graphs = real_data / "coco_captions/val2017/000000007784.jpg", {}
    for min_score in (0.1, 0.25):
        options = ["--objects=kite,sky", "--predicates=flying in", f"--min-score={min_score}", "--no-draw"]
        assert cli.main(["predict", str(path), *options, f"--out={tmp_path}/{min_score}"]) == 0
        (graphs[min_score],) = read_graphs(tmp_path / f"{min_score}/graphs.jsonl")
    assert list_triplets(graphs[0.25])[0] == ("kite", "flying in", "sky")
    assert_is_thresholded(graphs[0.25], graphs[0.1], 0.25)


@pytest.mark.slow
def test_bfloat16_changes_layout_scorer_recall_by_under_one_point(real_data):
    ground_truth = list(read_graphs(real_data / "vrd/graphs_test.jsonl"))
    names = [json.loads((real_data / f"vrd/{kind}.json").read_text()) for kind in ("objects", "predicates")]

    def compute_recall(dtype):
        predictor = ovsgg_jax.load("layout", dtype=dtype)
        predictions = predictor.predict_many(ground_truth, *names, top_k=100, min_score=0)
        evaluator = Evaluator()
        for expected, predicted in zip(ground_truth, predictions, strict=True):
            evaluator.add(expected, predicted)
        return evaluator.result()["R@50"]

    float32_recall, bfloat16_recall = compute_recall("float32"), compute_recall("bfloat16")
    print(f"R@50: {float32_recall:.2%} in float32, {bfloat16_recall:.2%} in bfloat16")
    assert float32_recall > 0.3
    assert bfloat16_recall == pytest.approx(float32_recall, abs=0.01)


def test_predict_outputs_predicate_that_action_entails(predictor, real_data):
    graphs = read_graphs(real_data / "vcoco/graphs_train.jsonl")
    graph = next(graph for graph in graphs if ("person", "work on", "laptop") in list_triplets(graph))
    (prediction,) = predictor.predict_many(
        [graph], predicates=["working on", "using"], given="objects", min_score=0, predicates_per_pair=2
    )
    scores = {prediction.triplet(relation): relation.score for relation in reversed(prediction.relations)}
    assert 0.2 < scores["person", "using", "laptop"] / scores["person", "working on", "laptop"] < 1
