"""Prediction with a trained DPA-SGG model. conftest.py defines the fixtures.

The name branch compares each box with the predicate's name, and is not in the paper. The edge head is
OvSGTR's relation classifier. `model.towers` names the image and text encoders.
"""

import dataclasses
import itertools
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import ovsgg_jax
from ovsgg_jax import cli
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import read_graphs
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.main import main
from ovsgg_jax.methods.dpa.region_encoder import RegionEncoder
from ovsgg_jax.weights.dual_encoder import build_image_module
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from ovsgg_jax.weights.folder import save_model
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.variants import get_grounding_dino_shapes
from tests.methods.dpa.reference import DpaReference
from tests.methods.dpa.runs import build_arguments
from tests.tiny_model import build_random_model


@pytest.mark.parametrize("name_weight", [None, 0.3])
def test_predict_matches_equation_6_with_name_branch(baseline_run, sample_graph, tmp_path, name_weight):
    model, encoder = resolve_model(baseline_run.workdir), load_dual_encoder("random-clip")
    fusion = dataclasses.replace(model.fusion, global_temperature=0.05, name_weight=name_weight)
    model = dataclasses.replace(model, fusion=fusion)
    save_model(model, tmp_path / "model")
    predicates = ["above", "never seen", "on"]
    boxes = [node.box for node in sample_graph.objects]
    names = [*(node.name for node in sample_graph.objects[1:]), "kite"]
    options = {"boxes": boxes, "names": names, "top_k": 100, "min_score": 0, "predicates_per_pair": 3}
    graph = ovsgg_jax.load(tmp_path / "model").predict(sample_graph.image, None, predicates, **options)

    image = Image.open(sample_graph.image)
    crops = [crop.resize((64, 64), Image.Resampling.BICUBIC) for crop in (image, *map(image.crop, boxes))]
    global_embedding, *embeddings = (
        build_image_module(encoder.config).apply({"params": encoder.image_params}, np.array(crop))
        for crop in crops
    )
    reference = DpaReference(encoder, model.params["prefixes"], predicates, 0.05)
    expected = {}
    for subject, object_ in itertools.permutations(range(len(names)), 2):
        scores = reference.compute_fused_scores(
            global_embedding, embeddings[subject], names[subject], embeddings[object_], names[object_], 0.8
        )
        scores /= 2**0.8  # The implementation halves p_l.
        if name_weight:
            name_scores = reference.compute_name_scores(
                embeddings[subject], embeddings[object_], model.params["mean_embedding"]
            )
            scores = scores ** (1 - name_weight) * name_scores**name_weight
        for predicate, score in zip(predicates, scores, strict=True):
            expected[subject, predicate, object_] = score
    actual = {(edge.subject, edge.predicate, edge.object): edge.score for edge in graph.relations}
    assert actual == pytest.approx(expected, abs=1e-5)


def test_predict_is_independent_of_batch_size(baseline_run, data_directory):
    graphs = list(read_graphs(data_directory / "small-test.jsonl"))
    unbatched, batched = (
        list(ovsgg_jax.load(baseline_run.workdir, batch_size=size).predict_many(graphs, given="objects"))
        for size in (1, 4)
    )
    assert unbatched == batched
    assert all(graph.relations for graph in unbatched)


def build_grounding_dino_without_edge_head():
    model = build_random_model(relation_queries=0)
    params = {name: model.params[name] for name in get_grounding_dino_shapes(model.config)}
    return dataclasses.replace(model, params=params)


def predict_with_detector(detector, workdir, image, output_directory):
    """Runs `ovsgg predict --detector` with `detector`, checks the relations, and returns the graph."""
    arguments = ["predict", image, f"--model={workdir}", "--detector=dino", f"--out={output_directory}"]
    arguments += ["--objects=dog,cat", "--predicates=under,feeding", "--min-score=0", "--no-draw"]
    with mock.patch("ovsgg_jax.weights.hub.resolve_ovsgtr_weights", return_value=detector):
        assert cli.main(arguments) == 0
    (graph,) = read_graphs(output_directory / "graphs.jsonl")
    assert len(graph.relations) == 20
    assert {relation.predicate for relation in graph.relations} <= {"under", "feeding"}
    return graph


def test_predict_accepts_grounding_dino_detector(baseline_run, sample_graph, tmp_path):
    predict_with_detector(
        build_grounding_dino_without_edge_head(), baseline_run.workdir, sample_graph.image, tmp_path
    )


@pytest.mark.slow
def test_predict_with_ovsgtr_detector_uses_its_detections(baseline_run, sample_graph, tmp_path):
    detector = build_random_model()
    nodes = predict_with_detector(detector, baseline_run.workdir, sample_graph.image, tmp_path).objects
    expected = Predictor(detector).predict(sample_graph.image, ["dog", "cat"], min_score=0).objects
    assert [node.name for node in nodes] == [node.name for node in expected]
    np.testing.assert_allclose([node.box for node in nodes], [node.box for node in expected], atol=0.01)


def test_owlvit_encoder_detects_its_own_boxes(data_directory, sample_graph, tmp_path):
    overrides = "model.towers=random", "data.augmentation=", "data.test="
    assert main(build_arguments(data_directory, tmp_path, *overrides)) == 0
    model = ovsgg_jax.load(tmp_path)
    predicted_graph = model.predict(sample_graph.image, ["red circle"], top_k=5, min_score=0)
    assert len(predicted_graph.relations) == 5

    # As input boxes, the top pair gets the same predicate and score, apart from the two detection scores.
    top_relation = predicted_graph.relations[0]
    subject, object_ = (
        predicted_graph.objects[top_relation.subject],
        predicted_graph.objects[top_relation.object],
    )
    graph = model.predict(
        sample_graph.image, boxes=[subject.box, object_.box], names=["red circle"] * 2, min_score=0
    )
    (relation,) = (relation for relation in graph.relations if relation.subject == 0)
    assert relation.predicate == top_relation.predicate
    assert top_relation.score**3 == pytest.approx(relation.score * subject.score * object_.score, rel=1e-4)


def test_predict_rejects_invalid_requests(baseline_run, sample_graph):
    with pytest.raises(InputError, match=r"'x{120}' and 'right of' is too long"):
        ovsgg_jax.load(baseline_run.workdir).predict(sample_graph.image, ["x" * 120])
    with pytest.raises(InputError, match="only the visual scorer and DPA-SGG take another detector"):
        ovsgg_jax.load("layout", detector="random")
    with pytest.raises(InputError, match="differ from those that this model was trained with"):
        dataclasses.replace(resolve_model(baseline_run.workdir), encoder_source="random").load_encoder()


def test_feature_cache_is_keyed_by_pixels_and_boxes(baseline_run, sample_graph, tmp_path):
    Image.open(sample_graph.image).rotate(90).save(tmp_path / "edited.png")
    moved_graph = dataclasses.replace(
        sample_graph, image=str(shutil.copy(sample_graph.image, tmp_path / "moved.png"))
    )
    edited_graph = dataclasses.replace(sample_graph, image=str(tmp_path / "edited.png"))
    predictor = Predictor(resolve_model(baseline_run.workdir).with_feature_cache())
    compute_embeddings = RegionEncoder._compute_embeddings
    for graph, expected_call_count in ((moved_graph, 0), (edited_graph, 1), (sample_graph.keep([1, 0]), 1)):
        with mock.patch.object(
            RegionEncoder, "_compute_embeddings", autospec=True, side_effect=compute_embeddings
        ) as spy:
            list(predictor.predict_many([graph], given="objects"))
        assert spy.call_count == expected_call_count
