"""The readers of JSON sources, through `ovsgg prepare`."""

import json
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from ovsgg_jax.datasets.reader import read_image_bytes, read_split
from ovsgg_jax.graphs import read_graphs

BOX = {"x": 1, "y": 2, "w": 3, "h": 4}
CUP, TABLE = {"category": 0, "bbox": [2, 6, 1, 4]}, {"category": 1, "bbox": [5, 9, 0, 8]}
SOURCES = {
    "vrd": {
        "annotations_train.json": {"7.jpg": [{"subject": CUP, "predicate": 0, "object": TABLE}]},
        "objects.json": ["cup", "table"],
        "predicates.json": ["on"],
    },
    "gqa": {
        "train_sceneGraphs.json": {
            "7": {
                "width": 16,
                "height": 12,
                "objects": {
                    "5": {"name": "cup", **BOX, "relations": [{"name": "on", "object": "6"}]},
                    "6": {"name": "table", **BOX, "relations": []},
                },
            }
        }
    },
    "vg": {
        "image_data.json": [{"image_id": 7, "width": 16, "height": 12}],
        "objects.json": [
            {
                "image_id": 7,
                "objects": [
                    {"object_id": 1, "names": ["cup", "mug"], "merged_object_ids": [9], **BOX},
                    {"object_id": 2, "names": [], **BOX},
                ],
            }
        ],
        "relationships.json": [
            {
                "image_id": 7,
                "relationships": [
                    {
                        "subject": {"object_id": 9, "name": "mug", **BOX},
                        "predicate": predicate,
                        "object": {"object_id": 3, "name": "table", **BOX},
                    }
                    for predicate in ("on", " ")
                ],
            }
        ],
    },
    "coco": {
        "captions_train2017.json": {
            "annotations": [{"image_id": 7, "caption": "A cup.\n"}],
            "images": [{"id": 7, "file_name": "7.jpg", "width": 16, "height": 12}],
        }
    },
}


def prepare_source(run_cli, format_name, old="", new=""):
    """Runs `ovsgg prepare` on `SOURCES[format_name]`, with the text `old` replaced by `new`."""
    Path("source").mkdir()
    Image.new("RGB", (16, 12)).save("source/7.jpg")
    for name, content in SOURCES[format_name].items():
        text = json.dumps(content).replace(old, new, 1)
        Path("source", name).write_text(text + "\r\n", encoding="utf-8-sig")
    return run_cli("prepare", format_name, "source", "--out", "out")


def count_triplets(graph):
    """Returns the triplet counts of `graph`, without self-loops, which the test data's graph files omit."""
    edges = (edge for edge in graph.relations if edge.subject != edge.object)
    return Counter(
        (graph.objects[edge.subject], edge.predicate, graph.objects[edge.object]) for edge in edges
    )


def write_blank_images(sizes):
    Path("images").mkdir()
    for image_id, (width, height) in sizes.items():
        Image.new("RGB", (width, height)).save(f"images/{image_id}.jpg")


@pytest.mark.parametrize("format_name", ["vrd", "gqa", "vg"])
def test_prepare_reads_same_graph_from_each_format(run_cli, format_name):
    status, stdout, _ = prepare_source(run_cli, format_name)
    (graph,) = read_split("out", "train")
    assert (status, graph.width, graph.height, str(graph)) == (0, 16, 12, "cup - on - table")
    assert graph.objects[0].box == (1, 2, 4, 6)
    if format_name == "vg":
        for message in ("1 additional names", "1 boxes with no name", "1 relations with a blank name"):
            assert message in stdout


@pytest.mark.parametrize(
    ("format_name", "old", "new", "message"),
    [
        (
            "vrd",
            '"predicate": 0',
            '"predicate": -1',
            "train.json, record '7.jpg': [0].predicate: -1 is out of",
        ),
        (
            "vrd",
            "[2, 6, 1, 4]",
            "[2, 1, 6, 4]",
            "record '7.jpg': [0].subject.bbox: [2.0, 1.0, 6.0, 4.0] is inv",
        ),
        ("gqa", '"w": 3', '"w": NaN', '"w": NaN'),
        ("vrd", "}]}", "}", "annotations_train.json: not valid JSON"),
        (
            "gqa",
            '"object": "6"',
            '"object": "8"',
            "record '7': objects.5.relations[0].object: there is no 8",
        ),
        ("gqa", '"w": 3', '"w": -3', "train_sceneGraphs.json, record '7': objects.5.w: Input should be"),
        (
            "vg",
            '"h": 4',
            '"h": "tall"',
            "objects.json, record 1: objects[0].h: Input should be a valid number",
        ),
        (
            "vg",
            '7, "relationships"',
            '8, "relationships"',
            "relationships.json, record 1: image_id: 8 is not",
        ),
        (
            "coco",
            '"image_id": 7',
            '"image_id": 8',
            "annotations record 1: image_id: 8 is not an id in the 'images' list",
        ),
        ("coco", '"images"', '"other"', "expected a list of records under 'images'"),
    ],
)
def test_prepare_error_names_file_record_and_field(run_cli, format_name, old, new, message):
    status, _, stderr = prepare_source(run_cli, format_name, old, new)
    assert status == 2 and message in stderr and len(stderr.splitlines()) == 1
    assert not Path("out").exists()


def test_prepare_rejects_different_images_with_same_name(run_cli):
    Path("extra_images").mkdir()
    Path("extra_images/7.jpg").touch()
    prepare_source(run_cli, "coco")
    assert run_cli("prepare", "coco", "extra_images", "source", "--out", "empty_file_output").status == 0
    Image.new("RGB", (16, 12), "red").save("extra_images/7.jpg")
    result = run_cli("prepare", "coco", "extra_images", "source", "--out", "conflict_output")
    assert "7.jpg could be" in result.stderr


def test_prepare_matches_graph_files_of_real_vrd(run_cli, real_data):
    assert run_cli("prepare", "vrd", real_data / "vrd", "--out", "out").status == 0
    for split in ("train", "test"):
        expected = {
            Path(graph.image).name: graph for graph in read_graphs(real_data / f"vrd/graphs_{split}.jsonl")
        }
        actual = {graph.id: graph for graph in read_split("out", split)}
        assert actual.keys() == expected.keys()
        for name, graph in actual.items():
            assert (graph.width, count_triplets(graph)) == (
                expected[name].width,
                count_triplets(expected[name]),
            )
            assert read_image_bytes(graph.image) == Path(expected[name].image).read_bytes()


@pytest.mark.slow
def test_prepare_reads_real_coco_captions(run_cli, real_data):
    assert run_cli("prepare", "coco", real_data / "coco_captions", "--out", "out").status == 0
    for split, counts in (("train", (130, 650)), ("validation", (300, 1501))):
        graphs = list(read_split("out", split))
        assert (len(graphs), sum(len(graph.captions) for graph in graphs)) == counts


def test_prepare_reads_real_gqa_annotations(run_cli, real_data):
    source = real_data / "format_samples/gqa/sceneGraphs.json"
    scenes = json.loads(source.read_text())
    write_blank_images({image_id: (scene["width"], scene["height"]) for image_id, scene in scenes.items()})
    assert run_cli("prepare", "gqa", source, "images", "--out", "out").status == 0
    graphs = list(read_split("out", "train"))
    assert [sum(len(getattr(graph, field)) for graph in graphs) for field in ("objects", "relations")] == [
        59,
        178,
    ]


def test_prepare_reads_real_visual_genome_annotations(run_cli, real_data):
    source = real_data / "format_samples/vg_raw"
    write_blank_images(dict.fromkeys(range(1, 50), (40, 40)))
    images = [{"image_id": image_id, "width": 1280, "height": 1280} for image_id in range(49, 0, -1)]
    Path("image_data.json").write_text(json.dumps(images))
    status, _, stderr = run_cli("prepare", "vg", source, "image_data.json", "images", "--out", "out")
    assert status == 0 and "even VG150's test images" in stderr
    graphs = {graph.id: graph for graph in read_split("out", "train")}
    assert sum(len(graph.relations) for graph in graphs.values()) == 1606
    # `triplet` returns a relation's three names.
    assert graphs[1].triplet(graphs[1].relations[0]) == ("shade", "ON", "sidewalk")
    assert graphs[1].captions[0] == "the clock is green in colour"
