"""Properties of writing graphs in another format and reading them back."""

import csv
import json
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from faster_coco_eval import COCO
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ovsgg_jax.graphs import Mask, Node, Relation, SceneGraph, read_graphs, write_graphs
from ovsgg_jax.storage.csv_cells import escape_text, unescape_text
from tests.datasets.conversion.sources import convert_sources, write_image

# Text that a spreadsheet would convert to a formula, a number, a date or a boolean.
AUTO_CONVERTED_TEXTS = ["=1+1", "+a", "-a", "@SUM(A1)", "'=a", "007", "1e5", "1/2", "MARCH1", "TRUE"]
NAMES = st.sampled_from([*AUTO_CONVERTED_TEXTS, "'tis", 'a "b", c;', "a\nb", "<a&b>", "人", "on", "On"])
IDENTIFIERS = st.none() | st.integers(0, 5) | st.sampled_from(["3", "007", "a"])
SCORES = st.none() | st.floats(0, 1)
MASK = Mask.from_array(np.eye(30, 40))
OUTPUT_NAMES = {"coco": "a.json", "csv": "a.csv", "label-studio": "a.json", "vg": "vg"}
GRAPH = SceneGraph(
    "a.jpg",
    200,
    100,
    (Node("cup", (10, 20, 50, 60), 0.9, id=7), Node("table", (0, 50, 200, 100))),
    (Relation(0, "on", 1, 0.5), Relation(0, "above", 1)),
    id=42,
)


@st.composite
def generate_graphs(draw):
    coordinates = st.lists(st.integers(2_000, 30_000), min_size=4, max_size=4)
    boxes = coordinates.map(lambda values: tuple(value / 1000 for value in sorted(values)))
    node = st.builds(Node, NAMES, boxes, SCORES, IDENTIFIERS, IDENTIFIERS, st.sampled_from([None, MASK]))
    nodes = draw(st.lists(node, max_size=4))
    nodes += nodes[: draw(st.integers(0, 1))]  # Equal objects must stay distinct.
    indices = st.integers(0, max(len(nodes) - 1, 0))
    relations = draw(st.lists(st.builds(Relation, indices, NAMES, indices, SCORES), max_size=5 * bool(nodes)))
    image = draw(st.sampled_from([None, "1.jpg", "=a b+c%.jpg", "day 2/人.png"]))
    return SceneGraph(image, 40, 30, tuple(nodes), tuple(relations), draw(IDENTIFIERS))


def remove_unsupported_fields(graph, format_name):
    """Returns `graph` with only the fields that `format_name` is documented to store."""
    node_fields = {
        "coco": (),
        "csv": ("mask",),
        "label-studio": ("mask", "id", "track_id"),
        "vg": ("mask", "id", "track_id", "score"),
    }[format_name]
    nodes = tuple(
        replace(node, box=tuple(round(value, 9) for value in node.box), **dict.fromkeys(node_fields))
        for node in graph.objects
    )
    edges = graph.relations
    if format_name in ("label-studio", "vg"):
        edges = tuple(replace(edge, score=None) for edge in edges)
    if format_name == "vg":
        graph = replace(graph, id=None, image=None)
    return replace(graph, objects=nodes, relations=Counter(edges) if format_name == "label-studio" else edges)


@pytest.mark.parametrize("format_name", OUTPUT_NAMES)
@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(graphs=st.lists(generate_graphs(), min_size=1, max_size=4))
def test_round_trip_preserves_graphs(run_cli, monkeypatch, tmp_path, format_name, graphs):
    monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
    write_graphs("in.jsonl", graphs)
    output = OUTPUT_NAMES[format_name]
    assert (
        run_cli("convert-graphs", "in.jsonl", "--from=graphs", "--to", format_name, "--out", output).status
        == 0
    )
    result, converted_graphs = convert_sources(run_cli, format_name, output)
    assert result.status == 0
    assert [remove_unsupported_fields(graph, format_name) for graph in converted_graphs] == [
        remove_unsupported_fields(graph, format_name) for graph in read_graphs("in.jsonl")
    ]


@given(st.text("'=+-@ 01.ea"))
def test_escape_text_is_reversible_and_starts_no_formula(text):
    assert unescape_text(escape_text(text)) == text
    assert not escape_text(text).startswith(("=", "+", "-", "@", " "))


def write_output(run_cli, format_name, *options, graphs=(GRAPH,)):
    write_image("a.jpg")
    write_graphs("in.jsonl", graphs)
    output = OUTPUT_NAMES[format_name]
    return run_cli(
        "convert-graphs", "in.jsonl", "--from=graphs", "--to", format_name, "--out", output, *options
    )


def test_csv_writer_escapes_text_that_spreadsheets_evaluate(run_cli):
    nodes = tuple(Node(name, (-1, 2, 30, 40), id=10**15) for name in [*AUTO_CONVERTED_TEXTS, "t-shirt"])
    write_output(run_cli, "csv", graphs=[replace(GRAPH, objects=nodes, relations=())])
    with Path("a.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["subject"] for row in rows] == [*(f"'{text}" for text in AUTO_CONVERTED_TEXTS), "t-shirt"]
    assert (rows[0]["subject_x1"], rows[0]["subject_id"]) == ("-1.0", "'1000000000000000")


@pytest.mark.parametrize("format_name", ["coco", "csv"])
def test_round_trip_preserves_video_frames(run_cli, format_name):
    frames = [replace(GRAPH, image="a.mp4", frame=frame, timestamp=frame / 8) for frame in (0, 9)]
    write_output(run_cli, format_name, graphs=frames)
    assert convert_sources(run_cli, format_name, OUTPUT_NAMES[format_name])[1] == list(
        read_graphs("in.jsonl")
    )


def test_coco_writer_output_opens_in_coco_api(run_cli):
    write_output(run_cli, "coco", "--objects", "table,chair")
    dataset = COCO("a.json")
    cup, table = dataset.loadAnns(dataset.getAnnIds(imgIds=[42]))
    assert (cup["id"], cup["bbox"], cup["area"], cup["category_id"]) == (7, [10, 20, 40, 40], 1600, 3)
    assert [category["name"] for category in dataset.loadCats([1, 2, 3])] == ["table", "chair", "cup"]
    assert dataset.dataset["rel_categories"] == [{"id": 1, "name": "on"}, {"id": 2, "name": "above"}]
    assert dataset.dataset["rel_annotations"][1] == {
        "id": 2,
        "image_id": 42,
        "subject_id": 7,
        "predicate_id": 2,
        "object_id": table["id"],
    }


def test_coco_writer_uses_same_categories_in_all_splits(run_cli):
    write_graphs("train.jsonl", [GRAPH.keep([0])])  # `keep` selects objects by index.
    write_graphs("test.jsonl", [GRAPH.keep([1])])
    run_cli("convert-graphs", "train.jsonl", "test.jsonl", "--from=graphs", "--to=coco", "--out=out")
    train, test = (json.loads(Path("out", name).read_text()) for name in ("train.json", "test.json"))
    assert train["categories"] == test["categories"] == [{"id": 1, "name": "cup"}, {"id": 2, "name": "table"}]
    assert test["annotations"][0]["category_id"] == 2


def test_label_studio_writer_writes_tasks_and_matching_config(run_cli):
    result = write_output(run_cli, "label-studio", "--predicates", 'near,a<&"b')
    (task,) = json.loads(Path("a.json").read_text())
    cup, table, relation = task["predictions"][0]["result"]
    assert task["data"]["image"] == "/data/local-files/?d=a.jpg"
    assert cup["value"] == {
        "x": 5,
        "y": 20,
        "width": 20,
        "height": 40,
        "rotation": 0,
        "rectanglelabels": ["cup"],
    }
    assert (relation["from_id"], relation["labels"], relation["to_id"]) == (
        cup["id"],
        ["on", "above"],
        table["id"],
    )
    config = ElementTree.parse("a.xml")
    assert config.find("RectangleLabels").get("name") == cup["from_name"]
    assert [tag.get("value") for tag in config.iter("Relation")] == ["near", 'a<&"b', "on", "above"]
    assert "1 relation scores, which the output format does not store" in result.stdout


def test_label_studio_writer_rejects_image_outside_document_root(run_cli):
    result = write_output(run_cli, "label-studio", "--image-root", "images")
    assert (result.status, "Set --image-root" in result.stderr) == (2, True)
    assert sorted(path.name for path in Path().iterdir()) == ["a.jpg", "in.jsonl"]
