"""The public interface of `Predictor`, with small random models.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import dataclasses
import io
from pathlib import Path

import numpy as np
import pytest
import supervision
from PIL import Image

import ovsgg_jax
from ovsgg_jax import InputError, Mask, Node, SceneGraph
from ovsgg_jax.datasets.images import DecodedImage
from ovsgg_jax.detectors.grounding_dino import run_grounding_dino
from ovsgg_jax.graphs import read_graphs, write_graphs
from ovsgg_jax.inference.postprocessing import OutputOptions
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.weights.folder import save_model
from tests.cli.runner import run_cli
from tests.random_models import build_dpa_model, build_layout_model, build_random_image
from tests.tiny_model import OBJECTS, PREDICATES, build_random_model

BOXES = [[0, 0, 30, 30], [2, 1, 31, 30], [40, 20, 60, 64]]
IMAGE = build_random_image()


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_model(build_random_model(), directory)
    return ovsgg_jax.load(directory)


def list_scores(graph):
    return [relation.score for relation in graph.relations]


def build_input_graph(boxes):
    return SceneGraph(None, 64, 64, tuple(Node("dog", tuple(box)) for box in boxes))


def test_predict_preserves_spelling_of_names(predictor):
    objects = ["T-Shirt ", "St. Bernard", "t-shirt", "who?"]
    graph = predictor.predict(IMAGE, objects, ["next to"], min_score=0)
    assert {node.name for node in graph.objects} == {"T-Shirt", "St. Bernard", "who?"}
    assert {relation.predicate for relation in graph.relations} == {"next to"}


def test_output_options_select_from_one_ranking(predictor):
    full_graph = predictor.predict(IMAGE, top_k=10_000, min_score=0, predicates_per_pair=2)
    all_scores = list_scores(full_graph)
    assert all_scores == sorted(all_scores, reverse=True)
    score_by_pair = {(edge.subject, edge.object): edge.score for edge in reversed(full_graph.relations)}
    assert len(all_scores) == 2 * len(score_by_pair)
    constrained_scores = sorted(score_by_pair.values(), reverse=True)

    top_graph = predictor.predict(IMAGE, top_k=3)
    assert list_scores(top_graph) == constrained_scores[:3]
    related_indices = {index for edge in top_graph.relations for index in (edge.subject, edge.object)}
    assert related_indices == set(range(len(top_graph.objects)))
    assert list_scores(predictor.predict(IMAGE, min_score=constrained_scores[6])) == constrained_scores[:7]
    assert list_scores(predictor.predict(IMAGE, predicates_per_pair=2)) == all_scores[:20]

    # `fills_both_lists` outputs the top k both with and without the graph constraint.
    options = OutputOptions(top_k=100, min_score=0, predicates_per_pair=2, fills_both_lists=True)
    (graph,) = predictor.predict_stream([IMAGE], None, None, annotation_kind="nothing", options=options)
    assert set(list_scores(graph)) == {*all_scores[:100], *constrained_scores[:100]}


def test_predict_returns_boxes_in_original_pixels(predictor):
    small, large = (predictor.predict(np.full((side, side, 3), 90, np.uint8)) for side in (64, 640))
    assert (large.width, large.height) == (640, 640)
    expected_boxes = [np.multiply(node.box, 10) for node in small.objects]
    np.testing.assert_allclose([node.box for node in large.objects], expected_boxes, rtol=1e-5)


def test_predict_keeps_all_input_objects(predictor):
    graph = predictor.predict(IMAGE, boxes=BOXES, names=["dog", "DOG", "zebra"])
    assert graph.objects == (
        Node("dog", (0, 0, 30, 30), 1),
        Node("DOG", (2, 1, 31, 30), 1),
        Node("zebra", (40, 20, 60, 64), 1),
    )
    assert len(graph.relations) == 6
    assert predictor.predict(IMAGE, boxes=[], names=[]) == SceneGraph(None, 64, 64)


def test_predict_returns_scores_and_masks_without_changing_relations(predictor):
    names, masks = ["dog", "dog", "zebra"], np.random.default_rng(0).random((3, 64, 64)) < 0.5
    graph = predictor.predict(IMAGE, boxes=BOXES, names=names, scores=[0.5, 0, 0.25], masks=masks)
    assert [node.score for node in graph.objects] == [0.5, 0, 0.25]
    np.testing.assert_array_equal([node.mask.to_array() for node in graph.objects], masks)
    assert graph.relations == predictor.predict(IMAGE, boxes=BOXES, names=names).relations

    detections = supervision.Detections(
        np.array(BOXES), masks, np.array([0.5, 0, 0.25]), np.zeros(3, int), np.array([7, -1, 0])
    )
    detections["class_name"] = names
    expected_nodes = tuple(
        dataclasses.replace(node, track_id=track_id)
        for node, track_id in zip(graph.objects, (7, None, 0), strict=True)
    )
    assert predictor.predict(IMAGE, detections=detections) == dataclasses.replace(
        graph, objects=expected_nodes
    )
    assert predictor.predict(IMAGE, detections=supervision.Detections.empty()) == SceneGraph(None, 64, 64)


def test_predict_accepts_encoded_images(predictor):
    file = io.BytesIO()
    Image.fromarray(np.asarray(IMAGE)).save(file, "PNG")
    expected = predictor.predict(IMAGE)
    assert predictor.predict(file) == expected
    assert list(predictor.predict_many([file.getvalue(), file])) == [expected] * 2


def test_predict_command_keeps_ids_scores_and_masks(predictor, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ovsgg_jax, "load", lambda *_, **__: predictor)
    Image.fromarray(np.asarray(IMAGE)).save(tmp_path / "image.png")
    mask = Mask.from_array(np.eye(64))
    nodes = tuple(Node("dog", tuple(box), 0.5, f"00{index}", index, mask) for index, box in enumerate(BOXES))
    write_graphs(
        tmp_path / "boxes.jsonl", [SceneGraph(str(tmp_path / "image.png"), 64, 64, nodes, timestamp=1.5)]
    )
    arguments = tmp_path / "boxes.jsonl", "--given-objects", "--no-draw", "--out", tmp_path / "out"
    assert run_cli(capsys, "predict", *arguments).status == 0
    (graph,) = read_graphs(tmp_path / "out/graphs.jsonl")
    assert (graph.objects, graph.timestamp, len(graph.relations)) == (nodes, 1.5, 6)


def test_predict_classifies_input_boxes(predictor):
    graph = predictor.predict(IMAGE, boxes=BOXES)
    assert [list(node.box) for node in graph.objects] == BOXES
    assert all(node.name in OBJECTS and 0 < node.score < 1 for node in graph.objects)


@pytest.mark.slow
def test_predict_many_matches_predict_and_compiles_once_per_size_bucket(predictor):
    sizes = (64, 64), (60, 80), (70, 70), (61, 80), (200, 260), (90, 90)
    images, errors = [build_random_image(*size) for size in sizes], []
    program_count = run_grounding_dino.jitted_function._cache_size()
    batched_predictor = Predictor(build_random_model(), batch_size=2)
    sources = [*images[:2], "absent.jpg", *images[2:]]
    graphs = list(batched_predictor.predict_many(sources, on_error=errors.append))
    assert run_grounding_dino.jitted_function._cache_size() - program_count == 2
    assert [str(error) for error in errors] == ["absent.jpg: No such file or directory"]
    for graph, image in zip(graphs, images, strict=True):
        np.testing.assert_allclose(list_scores(graph), list_scores(predictor.predict(image)), atol=1e-5)


@pytest.mark.parametrize(
    "build_model", [build_layout_model, pytest.param(build_dpa_model, marks=pytest.mark.slow)]
)
def test_predict_many_separates_examples_that_share_an_image(build_model):
    image = Image.fromarray(IMAGE)
    sources = [DecodedImage(build_input_graph(boxes), image) for boxes in (BOXES, BOXES[1:], BOXES[::-1])]
    batched, unbatched = (
        Predictor(build_model(), batch_size=size).predict_many(sources, given="objects", min_score=0)
        for size in (2, 1)
    )
    for actual, expected in zip(batched, unbatched, strict=True):
        assert actual.objects == expected.objects
        assert actual.relations
        np.testing.assert_allclose(list_scores(actual), list_scores(expected), atol=1e-5)


@pytest.mark.slow
def test_predict_handles_image_with_fewer_tokens_than_queries(predictor):
    assert np.isfinite(list_scores(predictor.predict(build_random_image(3, 900)))).sum() == 20


def test_predict_many_yields_results_before_raising(predictor):
    graphs = predictor.predict_many([IMAGE, "absent.jpg"])
    assert next(graphs).width == 64
    with pytest.raises(InputError, match="absent"):
        next(graphs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objects": []}, "objects is empty"),
        ({"predicates": "on"}, "not one string"),
        ({"objects": [f"name {index}" for index in range(2000)]}, "limit is 4,096"),
        ({"objects": ["\N{PILE OF POO}"]}, "no token in the model's vocabulary"),
        ({"boxes": [[5, 5, 1, 9]]}, "inverted"),
        ({"boxes": [[1, 2, 3]]}, "four finite numbers"),
        ({"boxes": BOXES, "names": ["dog"]}, "one non-blank name"),
        ({"names": ["dog"]}, "use `objects`"),
        ({"boxes": BOXES * 6}, "limit is 16"),
        ({"top_k": 0}, "top-k must be an integer of at least 1, not 0"),
        ({"top_k": 5.0}, "top-k must be an integer"),
        ({"objects": [1, 2]}, "objects must be strings"),
        ({"boxes": BOXES, "names": np.arange(3)}, "names must be strings"),
        ({"boxes": [[70, 5, 90, 9]]}, "outside the 64x64 image"),
        ({"boxes": [[0.1, 0.2, 0.5, 0.9]]}, "in pixels"),
    ],
)
def test_predict_rejects_invalid_arguments(predictor, arguments, message):
    with pytest.raises(InputError, match=message):
        predictor.predict(IMAGE, **arguments)


@pytest.mark.parametrize("image", [IMAGE, "image.jpg", Path("image.jpg"), b"jpeg", io.BytesIO()])
def test_predict_many_rejects_single_image(predictor, image):
    with pytest.raises(InputError, match="use predict for one"):
        predictor.predict_many(image)


def test_predictor_rejects_detector_unless_method_accepts_one():
    with pytest.raises(InputError, match="this model has its own"):
        Predictor(build_random_model(), detector="random")


@pytest.mark.slow
def test_classifier_head_looks_up_predicates_by_name():
    predictor = Predictor(build_random_model(kind="classifier"))
    options = {"boxes": BOXES, "names": OBJECTS, "predicates_per_pair": 2}
    full_graph = predictor.predict(IMAGE, **options)
    graph = predictor.predict(IMAGE, predicates=PREDICATES[1:], **options)
    assert list(graph.relations) == [edge for edge in full_graph.relations if edge.predicate == PREDICATES[1]]


def test_classifier_head_rejects_untrained_predicate():
    with pytest.raises(InputError, match="fixed list of 2 predicates, which does not include riding"):
        Predictor(build_random_model(kind="classifier")).predict(IMAGE, predicates=["riding"])


def test_fingerprint_depends_on_weights(predictor):
    assert predictor.fingerprint == Predictor(build_random_model()).fingerprint
    assert predictor.fingerprint != Predictor(build_random_model(seed=1)).fingerprint


def test_is_novel_covers_held_out_and_unknown_names():
    predictor = Predictor(dataclasses.replace(build_random_model(), novel=("on",)))
    assert [predictor.is_novel(name) for name in ("Dog", "on", "zebra")] == [False, True, True]
