"""Tests data_prep/layout.py, which converts the annotations of VRD, V-COCO and FACTUAL (text-only triplets).

They train the layout scorer, which predicts relations from class names and boxes.
"""

import hashlib
import json

import PIL.Image
import pytest

from data_prep import layout
from data_prep.downloads import RemoteFile
from ovsgg_jax.datasets.triplet_counts import read_triplet_counts
from ovsgg_jax.graphs import Node, Relation, read_graphs

COCO_NAME = "COCO_train2014_000000000165.jpg"
PERSON, HORSE = {"category": 0, "bbox": [10, 90, 20, 50]}, {"category": 1, "bbox": [40, 99, 5, 80]}
SOURCE_FILE_CONTENTS = {
    "vrd": {
        "a.jpg": [
            {"subject": PERSON, "predicate": 0, "object": HORSE},
            {"subject": HORSE, "predicate": 1, "object": PERSON},
        ],
        "empty.jpg": [],
    },
    "vrd_sizes": {"a.jpg": {"width": 120, "height": 100}},
    "vrd_objects": ["person", "horse"],
    "vrd_predicates": ["ride", "under"],
    "vcoco": {
        "classes": ["hold obj", "sit instr"],
        "objects": ["background", "chair"],
        "annotations": [
            {
                "file_name": COCO_NAME,
                "boxes_h": [[0, 0, 100, 600]] * 2,
                "boxes_o": [[0, 300, 200, 620]] * 2,
                "actions": [0, 1],
                "objects": [1, 1],
            }
        ],
    },
    "factual": 'caption,scene_graph\nmen,"( man , near , man:1 ) , ( man , is , tall ) , ( dog )"\n',
}


@pytest.fixture
def remote_directory(tmp_path, monkeypatch):
    """A directory of small files in the source formats, which the script downloads from file: URLs."""
    directory, remote_files = tmp_path / "remote", {}
    directory.mkdir()
    for name, content in SOURCE_FILE_CONTENTS.items():
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
        remote_files[name] = RemoteFile(
            (directory / name).as_uri(), hashlib.sha256((directory / name).read_bytes()).hexdigest()
        )
    monkeypatch.setattr(layout, "REMOTE_FILES", remote_files)
    return directory


def test_layout_script_writes_graphs_and_triplet_counts(remote_directory, tmp_path):
    output_directory = tmp_path / "out"
    assert layout.main(["--out", str(output_directory)]) == 0
    (vrd,), (vcoco,) = (read_graphs(output_directory / name) for name in ("vrd.jsonl", "vcoco.jsonl"))
    assert (vrd.image, vrd.id, vrd.width, vrd.height) == (None, "a.jpg", 120, 100)
    assert vrd.objects == (Node("person", (20, 10, 50, 90)), Node("horse", (5, 40, 80, 99)))
    assert vrd.relations == (Relation(0, "ride", 1), Relation(1, "under", 0))
    assert [
        *read_graphs(output_directory / "vrd_fit.jsonl"),
        *read_graphs(output_directory / "vrd_validation.jsonl"),
    ] == [vrd]
    assert (vcoco.width, vcoco.height) == (480, 640)
    assert vcoco.relations == (Relation(0, "hold", 1), Relation(0, "sit on", 1))
    assert read_triplet_counts(output_directory / "factual.csv") == {("man", "near", "man"): 1}


def test_layout_script_reuses_downloads_and_local_copies(remote_directory, tmp_path, capsys):
    layout.main(["--out", str(tmp_path / "first")])
    copies = remote_directory.rename(tmp_path / "copies")
    assert layout.main(["--out", str(tmp_path / "first")]) == 0
    assert layout.main(["--out", str(tmp_path / "second"), "--source", str(copies)]) == 0
    assert layout.main(["--out", str(tmp_path / "third")]) == 2
    assert "cannot download" in capsys.readouterr().err


def test_layout_script_rejects_wrong_checksum(remote_directory, tmp_path, capsys):
    (remote_directory / "vrd_objects").write_text('["horse", "person"]')
    assert layout.main(["--out", str(tmp_path / "out"), "--source", str(remote_directory)]) == 2
    assert "vrd_objects: expected SHA-256" in capsys.readouterr().err
    assert not (tmp_path / "out" / "vrd.jsonl").exists()


def write_image(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.new("RGB", size).save(path)
    return str(path)


@pytest.mark.parametrize("coco_name", [COCO_NAME, "000000000165.jpg"])
def test_layout_script_finds_images(coco_name, remote_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    vrd_path = write_image(tmp_path / "first/train/a.jpg", (60, 50))
    write_image(tmp_path / "second/a.jpg", (60, 50))
    coco_path = write_image(tmp_path / "second" / coco_name, (427, 620))
    assert layout.main(["--out=out", "--images=first", "--images=second"]) == 0
    (vrd,), (vcoco,) = read_graphs("out/vrd.jsonl"), read_graphs("out/vcoco.jsonl")
    assert (vrd.image, vrd.id, vrd.width, vrd.height) == (vrd_path, "a.jpg", 120, 100)
    assert (vcoco.image, vcoco.id, vcoco.width, vcoco.height) == (coco_path, COCO_NAME, 427, 620)
    assert "VRD: found 1 of 1 images\nV-COCO: found 1 of 1 images" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("size", "message"), [((256, 256), "its boxes exceed 256x256"), (None, "not a readable image")]
)
def test_layout_script_keeps_graphs_without_usable_image(size, message, remote_directory, tmp_path, capsys):
    path = tmp_path / "images" / COCO_NAME
    write_image(path, size or (1, 1))
    if size is None:
        path.write_text("corrupt")
    layout.main(["--out", str(tmp_path / "expected")])
    assert "found" not in capsys.readouterr().out
    assert layout.main(["--out", str(tmp_path / "actual"), "--images", str(path.parent)]) == 0
    output = capsys.readouterr()
    assert "VRD: found 0 of 1 images\nV-COCO: found 0 of 1 images" in output.out
    assert message in output.err
    for name in ("vrd.jsonl", "vcoco.jsonl"):
        assert (tmp_path / "actual" / name).read_text() == (tmp_path / "expected" / name).read_text()


def test_layout_script_rejects_missing_image_directory(remote_directory, tmp_path, capsys):
    assert layout.main(["--out", str(tmp_path / "out"), "--images", str(tmp_path / "missing")]) == 2
    assert "missing is not a directory" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
