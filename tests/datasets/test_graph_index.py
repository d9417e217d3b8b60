"""Tests the index of a JSON Lines graph file: a cached .npz copy that loads without parsing."""

import os
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from ovsgg_jax.datasets import graph_index
from ovsgg_jax.datasets.graph_index import read_graph_table
from ovsgg_jax.datasets.reader import read_split
from ovsgg_jax.graphs import Node, Relation, SceneGraph, ValidationLog, write_graphs

NODES = Node("cat", (0.1, 10, 40, 40)), Node("mat", (20, 5.123456789, 30, 15))


@pytest.fixture(autouse=True)
def graph_file(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("OVSGG_CACHE", str(tmp_path / "cache"))
    Image.new("RGB", (64, 48)).save("café.png")
    write_graphs("my_train.jsonl", [SceneGraph("café.png", 64, 48, NODES, (Relation(0, "on", 1),), id=3)])


def read_table(path, log=None):
    return list(read_graph_table(path, "train", log or ValidationLog()))


def forbid_parsing(monkeypatch):
    monkeypatch.setattr(graph_index, "read_graph_file", lambda *_: pytest.fail("the graph file was parsed"))


def test_prepared_dataset_loads_from_its_index_after_move(run_cli, monkeypatch):
    assert run_cli("prepare", "graphs", "my_train.jsonl", "--out", "out").status == 0
    Path("out").rename("moved")
    forbid_parsing(monkeypatch)
    assert read_table("moved") == list(read_split("moved", "train"))


@pytest.mark.parametrize("change", ["missing", "truncated", "stale"])
def test_prepared_dataset_with_unusable_index_is_indexed_in_cache(run_cli, monkeypatch, change):
    run_cli("prepare", "graphs", "my_train.jsonl", "--out", "out")
    index_path, graph_path = Path("out/train.index.npz"), Path("out/train.jsonl")
    if change == "missing":  # As in release 0.1.0.
        index_path.unlink()
    elif change == "truncated":
        os.truncate(index_path, index_path.stat().st_size // 2)
    else:  # The size and the modification time stay the same.
        file_stat = graph_path.stat()
        graph_path.write_bytes(graph_path.read_bytes().replace(b'"cat"', b'"dog"'))
        os.utime(graph_path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    expected = list(read_split("out", "train"))
    assert read_table("out") == expected
    forbid_parsing(monkeypatch)
    assert read_table("out") == expected


def test_cached_index_reports_same_errors_and_dropped_boxes(monkeypatch):
    graph = SceneGraph(None, 64, 48, (*NODES, Node("bird", (70, 0, 80, 10))), (Relation(0, "near", 2),))
    write_graphs("my_train.jsonl", [graph])
    with Path("my_train.jsonl").open("a") as file:
        file.write("{broken\n")
    expected_log, first_log, second_log = ValidationLog(), ValidationLog(), ValidationLog()
    expected = list(read_split("my_train.jsonl", "train", expected_log))
    assert read_table("my_train.jsonl", first_log) == expected
    forbid_parsing(monkeypatch)
    assert read_table("my_train.jsonl", second_log) == expected
    assert len(expected_log.errors) == 1 and expected_log.dropped.total() == 2
    for log in (first_log, second_log):
        assert (log.errors, log.dropped) == (expected_log.errors, expected_log.dropped)


def test_cached_index_finds_image_in_another_unicode_form():
    read_table("my_train.jsonl")
    Path("café.png").rename(unicodedata.normalize("NFD", "café.png"))
    assert Path(read_table("my_train.jsonl")[0].image).is_file()
