"""Tests the readers of PSG, Open Images, HICO-DET and GQA200 through `convert-graphs` and data_prep.

PSG is the Panoptic Scene Graph dataset. The scripts in data_prep/ download and prepare these datasets.
"""

import importlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_prep.archives import run_script
from data_prep.downloads import RemoteFile
from ovsgg_jax.cli import main
from ovsgg_jax.datasets.formats import psg
from ovsgg_jax.datasets.formats.published_counts import PublishedCounts
from ovsgg_jax.datasets.reader import read_split
from ovsgg_jax.graphs import read_graphs

OBJECTS, PREDICATES = ["person", "horse", "dining_table"], ["ride", "sit_at", "no_interaction"]
WIDTH, HEIGHT = 40, 20
CSV_HEADER = "ImageID,LabelName1,LabelName2,XMin1,XMax1,YMin1,YMax1,XMin2,XMax2,YMin2,YMax2,RelationshipLabel"


def build_scenes(seed, count=3, first_id=1):
    """Returns (id, boxes, object classes, [subject, object, predicate]) of images. Box 0 is a person."""
    generator, scenes = random.Random(seed), []
    for image_id in range(first_id, first_id + count):
        x1_values = generator.sample(range(20), generator.randint(2, 5))
        boxes = [
            [x, generator.randint(0, 9), generator.randint(21, 40), generator.randint(10, 20)]
            for x in x1_values
        ]
        classes = [0, *(generator.randrange(3) for _ in x1_values[1:])]
        scenes.append(
            (
                image_id,
                boxes,
                classes,
                [[0, index, generator.randrange(3)] for index in range(1, len(x1_values))],
            )
        )
    return scenes


def write_json(path, content):
    Path("source", path).write_text(json.dumps(content))


def write_psg(splits):
    records = [
        {
            "file_name": f"images/{image_id}.jpg",
            "height": HEIGHT,
            "width": WIDTH,
            "image_id": str(image_id),
            "segments_info": [
                {"id": 900 + index, "category_id": label} for index, label in enumerate(classes)
            ],
            "relations": triplets,
            "annotations": [
                {"bbox": box, "bbox_mode": 0, "category_id": label}
                for box, label in zip(boxes, classes, strict=True)
            ],
        }
        for scenes in splits.values()
        for image_id, boxes, classes, triplets in scenes
    ]
    names = {"thing_classes": OBJECTS[:2], "stuff_classes": OBJECTS[2:], "predicate_classes": PREDICATES}
    write_json(
        "psg.json", {"data": records, **names, "test_image_ids": [str(scene[0]) for scene in splits["test"]]}
    )


def write_hicodet(splits):
    for split, scenes in splits.items():
        annotations = []
        for _, boxes, classes, triplets in scenes:
            pixel_boxes = [[x1 + 1, y1 + 1, x2, y2] for x1, y1, x2, y2 in boxes]
            annotations.append(
                {
                    "boxes_h": [pixel_boxes[subject] for subject, _, _ in triplets],
                    "boxes_o": [pixel_boxes[index] for _, index, _ in triplets],
                    "object": [classes[index] for _, index, _ in triplets],
                    "verb": [verb for _, _, verb in triplets],
                }
            )
        columns = {
            "filenames": [f"{scene[0]}.jpg" for scene in scenes],
            "size": [[WIDTH, HEIGHT]] * len(scenes),
        }
        write_json(
            f"instances_{split}2015.json",
            {"annotation": annotations, "objects": OBJECTS, "verbs": PREDICATES, **columns},
        )


def write_gqa200(splits):
    names = {"ind_to_classes": OBJECTS, "ind_to_predicates": PREDICATES}
    write_json("GQA_200_ID_Info.json", {key: ["__background__", *value] for key, value in names.items()})
    for split, scenes in splits.items():
        image_ids, boxes, classes, triplets = zip(*scenes, strict=True)
        columns = {
            "filenames_all": [f"{image_id}.jpg" for image_id in image_ids],
            "img_info_all": [{"width": WIDTH, "height": HEIGHT}] * len(scenes),
            "gt_boxes_all": boxes,
            "gt_classes_all": [[label + 1 for label in labels] for labels in classes],
            "relationships_all": [[[*pair, label + 1] for *pair, label in rows] for rows in triplets],
        }
        write_json(f"GQA_200_{split.title()}.json", columns)


def write_openimages_json(splits):
    write_json("categories_dict.json", {"obj": OBJECTS, "rel": PREDICATES})
    for split, scenes in splits.items():
        records = [
            {
                "bbox": boxes,
                "det_labels": classes,
                "rel": triplets,
                "img_size": [WIDTH, HEIGHT],
                "img_fn": str(image_id),
            }
            for image_id, boxes, classes, triplets in scenes
        ]
        write_json(f"vrd-{split}-anno.json", records)


def write_openimages_csv(splits):
    descriptions = "".join(f"/m/{index},{name.replace('_', ' ')}\n" for index, name in enumerate(OBJECTS))
    Path("source/class-descriptions-boxable.csv").write_text(descriptions)
    for split, scenes in splits.items():
        rows = []
        for image_id, boxes, classes, triplets in scenes:
            cells = [f"{x1 / WIDTH},{x2 / WIDTH},{y1 / HEIGHT},{y2 / HEIGHT}" for x1, y1, x2, y2 in boxes]
            rows.append((0, f"{image_id},/m/0,/m/wooden,{cells[0]},{cells[0]},is"))
            rows += [
                (index, f"{image_id},/m/0,/m/{classes[index]},{cells[0]},{cells[index]},{PREDICATES[label]}")
                for _, index, label in triplets
            ]
        lines = [CSV_HEADER, *(line for _, line in sorted(rows))]  # Interleaves the rows of the images.
        Path(f"source/oidv6-{split}-annotations-vrd.csv").write_text("\n".join(lines))


WRITERS = [
    ("psg", write_psg),
    ("hicodet", write_hicodet),
    ("gqa200", write_gqa200),
    ("openimages", write_openimages_json),
    ("openimages", write_openimages_csv),
]


@pytest.fixture
def splits(tmp_path, monkeypatch):
    """Scenes by split. Their images are in the directory `source`."""
    monkeypatch.chdir(tmp_path)
    Path("source/images").mkdir(parents=True)
    for image_id in range(1, 7):
        pixels = np.random.default_rng(image_id).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"source/images/{image_id}.jpg")
    return {"train": build_scenes(0), "test": build_scenes(1, first_id=4)}


def convert_source(format_name, output="out"):
    return main(["convert-graphs", "source", f"--from={format_name}", f"--out={output}"])


def read_image_ids(split):
    return [graph.id for graph in read_graphs(f"out/{split}.jsonl")]


def edit_json(file_name, update):
    update(content := json.loads(Path("source", file_name).read_text()))
    write_json(file_name, content)


def assert_graphs_equal_scenes(graphs, scenes):
    for graph, (image_id, boxes, classes, triplets) in zip(graphs, scenes, strict=True):
        assert (graph.id, graph.width, graph.height) == (str(image_id), WIDTH, HEIGHT)
        assert [list(node.box) for node in graph.objects] == boxes
        assert [node.name for node in graph.objects] == [
            OBJECTS[label].replace("_", " ") for label in classes
        ]
        assert [(edge.subject, edge.object, edge.predicate) for edge in graph.relations] == [
            (*pair, PREDICATES[label].replace("_", " ")) for *pair, label in triplets
        ]


@pytest.mark.parametrize(("format_name", "write_source"), WRITERS)
def test_reader_preserves_random_scenes(splits, format_name, write_source):
    for seed in range(3):
        splits = {"train": build_scenes(seed), "test": build_scenes(seed + 10, first_id=4)}
        write_source(splits)
        assert convert_source(format_name, f"out{seed}") == 0
        for split, scenes in splits.items():
            assert_graphs_equal_scenes(graphs := list(read_graphs(f"out{seed}/{split}.jsonl")), scenes)
            assert Path(graphs[0].image).samefile(f"source/images/{scenes[0][0]}.jpg")


@pytest.mark.parametrize(("format_name", "write_source"), WRITERS)
def test_evaluate_prints_conversion_command(splits, capsys, format_name, write_source):
    write_source(splits)
    path = max(Path("source").glob("*.*"), key=lambda path: path.stat().st_size)
    assert main(["evaluate", f"--truth={path}", f"--predictions={path}"]) == 2
    assert f"ovsgg convert-graphs source --from {format_name}" in capsys.readouterr().err


@pytest.mark.parametrize(("format_name", "write_source"), [WRITERS[0], *WRITERS[2:4]])
@pytest.mark.parametrize(
    ("triplet", "expected_message"),
    [
        ([0, -1, 0], "refers to a missing box"),
        ([0, 1, -1], "is not in the range"),
        ([0, 1, 0.5], "valid integer"),
    ],
)
def test_reader_skips_image_with_invalid_index(
    splits, capsys, format_name, write_source, triplet, expected_message
):
    splits["train"][1][3].append(triplet)
    write_source(splits)
    assert convert_source(format_name) == 1
    assert expected_message in capsys.readouterr().err
    assert_graphs_equal_scenes(read_graphs("out/train.jsonl"), splits["train"][::2])


def test_psg_matches_reference_loader_and_checks_published_counts(splits, capsys, monkeypatch):
    monkeypatch.setattr(psg, "PUBLISHED_COUNTS", PublishedCounts(3, 56, {"train": 3, "test": 3}))
    splits["train"][0][3].append(splits["train"][0][3][0])
    splits["test"][0][3].clear()
    write_psg(splits)
    assert convert_source("psg") == 0
    assert read_image_ids("test") == ["5", "6"]
    graph = next(read_graphs("out/train.jsonl"))
    assert len(graph.relations) == len(splits["train"][0][3]) - 1
    assert [node.id for node in graph.objects[:2]] == [900, 901]
    assert capsys.readouterr().err.splitlines() == [
        "Warning: the files list 3 predicates, but PSG has 56",
        "Warning: PSG's test split has 2 images with relations instead of the published 3",
    ]


def test_psg_rejects_xywh_boxes(splits, capsys):
    write_psg(splits)
    edit_json("psg.json", lambda content: content["data"][0]["annotations"][0].update(bbox_mode=1))
    assert convert_source("psg") == 1
    assert "record 1: annotations[0].bbox_mode" in capsys.readouterr().err


def test_hicodet_keeps_empty_images_and_repeated_pairs(splits):
    splits["test"][0][3].clear()
    splits["test"][1][3].append(splits["test"][1][3][0])
    write_hicodet(splits)
    assert convert_source("hicodet") == 0
    relation_counts = [len(graph.relations) for graph in read_graphs("out/test.jsonl")]
    assert relation_counts == [len(scene[3]) for scene in splits["test"]]


def test_hicodet_invalid_entry_does_not_shift_columns(splits):
    write_hicodet(splits)
    edit_json("instances_test2015.json", lambda content: content["annotation"][0]["verb"].pop())
    assert convert_source("hicodet") == 1
    assert_graphs_equal_scenes(read_graphs("out/test.jsonl"), splits["test"][1:])


def test_hicodet_rejects_columns_of_unequal_length(splits, capsys):
    write_hicodet(splits)
    edit_json("instances_test2015.json", lambda content: content["filenames"].pop(0))
    assert convert_source("hicodet") == 2
    assert "filenames has only 2 entries" in capsys.readouterr().err
    assert not list(Path().glob("out/*"))


def test_gqa200_excludes_test_record_that_reference_loader_skips(splits):
    empty_scenes = [(image_id, [], [], []) for image_id in range(100, 100 + 5_578)]
    write_gqa200(splits | {"test": empty_scenes + splits["test"]})
    assert convert_source("gqa200") == 0
    assert read_image_ids("test") == ["4", "6"]


def test_openimages_reads_csv_with_semicolons_and_decimal_commas(splits):
    write_openimages_csv(splits)
    for path in Path("source").glob("*.csv"):
        text = path.read_text().replace(",", ";").replace(".", ",")
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert convert_source("openimages") == 0
    assert_graphs_equal_scenes(read_graphs("out/test.jsonl"), splits["test"])


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ("5,/m/0,/m/1,0,20,0,1,0,1,0,1,on", "XMax1: expected a fraction of the image, from 0 to 1, not '20'"),
        ("5,/m/0,/m/9,0,1,0,1,0,1,0,1,on", "LabelName2: the class descriptions have no '/m/9'"),
        ("5,/m/0,/m/1,0,1,0,1,0,1,0,1", "RelationshipLabel: the cell is empty"),
        ("5,/m/0,/m/1,0,0,1,0,1,0,1,0,1,on", "more cells than the header"),
    ],
)
def test_openimages_skips_image_with_invalid_row(splits, capsys, row, expected_message):
    write_openimages_csv(splits)
    with Path("source/oidv6-test-annotations-vrd.csv").open("a") as file:
        file.write(f"\n{row}")
    assert convert_source("openimages") == 1
    assert expected_message in capsys.readouterr().err
    assert read_image_ids("test") == ["4", "6"]


def test_openimages_rejects_csv_without_rows(splits, capsys):
    write_openimages_csv(splits | {"test": []})
    assert convert_source("openimages") == 2
    assert "has no relation between two objects" in capsys.readouterr().err


@pytest.mark.parametrize("format_name", ["psg", "hicodet", "gqa200", "openimages"])
def test_script_reports_required_manual_download_before_any_request(splits, capsys, monkeypatch, format_name):
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: pytest.fail("nothing may be downloaded"))
    archives = importlib.import_module(f"data_prep.{format_name}").ARCHIVES
    assert run_script(format_name, archives, "", ["--source=source"]) == 2
    assert "Download and unpack" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("format_name", "write_source"), WRITERS[:4])
def test_script_prepares_standard_splits(splits, monkeypatch, format_name, write_source):
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: pytest.fail("nothing may be downloaded"))
    write_source(splits)
    Image.new("RGB", (1, 1)).save("source/HICO_test2015_00000001.jpg")
    archives = dict(importlib.import_module(f"data_prep.{format_name}").ARCHIVES)
    for key, archive in archives.items():
        if isinstance(archive, RemoteFile):
            archives[key] = archive._replace(sha256=None)
            if archive.url.endswith(".zip"):  # Marks the image archive as unpacked.
                Path("data/downloads", key, "files").mkdir(parents=True)
    assert run_script(format_name, archives, "", ["--source=source"]) == 0
    for split, scenes in splits.items():
        assert_graphs_equal_scenes(read_split(f"data/{format_name}", split), scenes)
