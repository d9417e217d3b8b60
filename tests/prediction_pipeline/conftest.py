import functools
from pathlib import Path

import pytest
from PIL import Image

import ovsgg_jax
from ovsgg_jax import InputError, Node, Relation, SceneGraph
from ovsgg_jax.datasets.images import DecodedImage, load_graph_image, open_image
from ovsgg_jax.ops.precision import resolve_precision
from tests.cli.runner import run_cli


class FakePredictor:
    """Predicts two objects and one relation. The first object's score is the red value of pixel (0, 0)."""

    def __init__(self):
        self.fingerprint = "first"
        self.prediction_count = 0
        self.interrupt_after = None  # the `prediction_count` at which to raise KeyboardInterrupt

    def load_model(self, *_, dtype, **__):
        self.precision = resolve_precision(dtype, supports_bfloat16=False)
        return self

    def resolve_vocabulary(self, objects, predicates):
        return objects or ("cup",), predicates or ("on",)

    def needs_images(self, annotation_kind):
        return annotation_kind != "objects"  # With "objects", the input supplies the boxes and classes.

    def is_novel(self, name):
        return name != "cup"

    def predict_stream(self, sources, objects, predicates, annotation_kind, options, on_error, on_empty):
        for source in _prefetch_one(sources):
            if self.prediction_count == self.interrupt_after:
                raise KeyboardInterrupt
            try:
                graph = (
                    source
                    if annotation_kind == "objects"
                    else _build_graph(source, objects[0], predicates[0])
                )
            except InputError as error:
                on_error(error)
            else:
                self.prediction_count += 1
                yield graph


def _prefetch_one(sources):
    """Consumes `sources` one element ahead, like the real predictor."""
    buffer = []
    for source in sources:
        yield from buffer
        buffer = [source]
    yield from buffer


def _build_graph(source, object_name, predicate):
    if isinstance(source, Path):
        source = SceneGraph(str(source), *open_image(source).size)
    graph, image = source if isinstance(source, DecodedImage) else (source, load_graph_image(source))
    nodes = (Node(object_name, (1, 1, 9, 9), image.getpixel((0, 0))[0]), Node("table", (0, 8, 20, 16)))
    relations = (Relation(0, predicate, 1, 0.5),)
    return SceneGraph(
        graph.image, *image.size, nodes, relations, frame=graph.frame, timestamp=graph.timestamp
    )


@pytest.fixture
def predictor(monkeypatch):
    fake = FakePredictor()
    monkeypatch.setattr(ovsgg_jax, "load", fake.load_model)
    return fake


@pytest.fixture
def fake_drawing(monkeypatch):
    """Skips rendering, which dominates the run time, in tests that do not inspect a drawing's pixels."""
    monkeypatch.setattr(SceneGraph, "draw", lambda *_, **__: Image.new("RGB", (8, 8)))


@pytest.fixture
def run_predict(predictor, tmp_path, monkeypatch, capsys):
    """Runs `ovsgg predict` in a directory with images/0.png to images/2.png, whose red values are 0 to 2."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for red in range(3):
        Image.new("RGB", (32, 24), (red, 0, 0)).save(f"images/{red}.png")
    return functools.partial(run_cli, capsys, "predict")
