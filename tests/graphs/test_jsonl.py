import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Node, Relation, SceneGraph, read_graphs, write_graphs

RECORD = {
    "image": "images/1.jpg",
    "width": 640,
    "height": 480,
    "objects": [
        {"name": "Señor", "box": [470, 30, 600, 400], "score": 0.9},
        {"name": "horse", "box": [90, 110.5, 630, 470]},
    ],
    "relations": [{"subject": 0, "predicate": "riding", "object": 1}],
}
LINE = json.dumps(RECORD, ensure_ascii=False)


def read_graphs_from_text(directory, text):
    (directory / "graphs.jsonl").write_bytes(text.encode())
    return list(read_graphs(directory / "graphs.jsonl"))


def test_read_graphs_returns_absolute_image_path(tmp_path):
    objects = (Node("Señor", (470, 30, 600, 400), 0.9), Node("horse", (90, 110.5, 630, 470)))
    expected = SceneGraph(str(tmp_path / "images/1.jpg"), 640, 480, objects, (Relation(0, "riding", 1),))
    assert read_graphs_from_text(tmp_path, LINE) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{LINE}\n",
        f"{LINE}\r\n",
        f"\n \n{LINE}\n\n",
        json.dumps(RECORD, sort_keys=True),
        json.dumps({**RECORD, "source": "camera", "width": 640.0}),
    ],
)
def test_read_graphs_ignores_formatting_differences(tmp_path, text):
    assert read_graphs_from_text(tmp_path, text) == read_graphs_from_text(tmp_path, LINE)


def test_read_graphs_requires_only_image_size(tmp_path):
    assert read_graphs_from_text(tmp_path, '{"width": 4, "height": 3}') == [SceneGraph(None, 4, 3)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("600, 400", "130, 370", r"objects\[0\].box: .* is inverted"),
        ("600, 400", "NaN, 400", r"objects\[0\].box\[2\]: .*finite"),
        ("600, 400", "600", r"objects\[0\].box\[3\]: Field required"),
        ("0.9", "Infinity", r"objects\[0\].score: .*finite"),
        ('"horse"', '" "', r"objects\[1\].name: A name cannot be blank"),
        ('"object": 1', '"object": 2', r"relations\[0\].object: 2 is out of range"),
        ('"subject": 0', '"subject": -1', r"relations\[0\].subject: .*found -1"),
        ('"width": 640,', "", "width: Field required"),
        ("}]}", "}]", "Invalid JSON"),
    ],
)
def test_read_graphs_error_names_file_line_and_field(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"graphs.jsonl, line 3: {message}"):
        read_graphs_from_text(tmp_path, f"{LINE}\n\n{LINE.replace(old, new)}\n")


def test_read_graphs_rejects_utf16(tmp_path):
    (tmp_path / "graphs.jsonl").write_text(LINE, encoding="utf-16")
    with pytest.raises(InputError, match="not UTF-8"):
        list(read_graphs(tmp_path / "graphs.jsonl"))


def test_write_graphs_reproduces_record_in_same_directory(tmp_path):
    write_graphs(tmp_path / "copy.jsonl", read_graphs_from_text(tmp_path, LINE))
    assert json.loads((tmp_path / "copy.jsonl").read_bytes()) == RECORD


def test_write_graphs_preserves_graphs_in_other_directory(tmp_path):
    graphs = [replace(read_graphs_from_text(tmp_path, LINE)[0], id="007", captions=("A rider.",), frame=0)]
    write_graphs(tmp_path / "new/directory/copy.jsonl", graphs)
    assert list(read_graphs(tmp_path / "new/directory/copy.jsonl")) == graphs


def test_write_graphs_resolves_image_against_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graphs("out/graphs.jsonl", [SceneGraph("1.jpg", 4, 3)])
    assert next(read_graphs("out/graphs.jsonl")).image == str(tmp_path / "1.jpg")


def test_write_graphs_accepts_numpy_values(tmp_path):
    node = Node("cup", np.array([0, 1, 2, 3], np.float32), np.float32(0.5))
    graph = SceneGraph(None, np.int64(4), 3, [node], [Relation(np.int32(0), "on", np.int32(0))])
    write_graphs(tmp_path / "graphs.jsonl", [graph])
    expected = SceneGraph(None, 4, 3, (Node("cup", (0, 1, 2, 3), 0.5),), (Relation(0, "on", 0),))
    assert list(read_graphs(tmp_path / "graphs.jsonl")) == [expected]


def test_write_graphs_flushes_each_line(tmp_path):
    path = tmp_path / "graphs.jsonl"

    def generate_graphs():
        for written_count in range(3):
            assert len(list(read_graphs(path))) == written_count
            yield SceneGraph(None, 4, 3)

    write_graphs(path, generate_graphs())


def test_read_graphs_resolves_images_of_real_annotations(real_data):
    graphs = list(read_graphs(real_data / "vrd/graphs_test.jsonl"))
    assert len(graphs) == 47
    assert all(Path(graph.image).is_file() for graph in graphs)
