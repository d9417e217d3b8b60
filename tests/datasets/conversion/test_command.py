"""`ovsgg convert-graphs`: outputs, splits, image lookup, and the hint that other commands print."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ovsgg_jax.datasets.reader import read_split
from ovsgg_jax.graphs import read_graphs
from ovsgg_jax.graphs.format_detection import detect_format
from tests.datasets import test_formats
from tests.datasets.conversion.sources import convert_sources, list_boxes, write_image, write_text
from tests.datasets.conversion.test_readers import CUP, SOURCES, TABLE, write_source

HEADER = "image,width,height,name,x1,y1,x2,y2\n"
ROW = "{},200,100,cup,10,20,50,60\n"


def test_convert_graphs_does_not_import_jax(run_cli):
    write_source("coco")
    code = "import sys, ovsgg_jax.cli as cli; sys.exit(cli.main(sys.argv[1:]) or 'jax' in sys.modules)"
    arguments = ["convert-graphs", "source", "--from=coco", "--to=label-studio", "--out=a.json"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)


def test_convert_graphs_skips_invalid_image_and_keeps_missing_one(run_cli):
    write_image("rotated.jpg", orientation=6)
    write_text("a.csv", HEADER + ROW.format("rotated.jpg") + ROW.format("absent.jpg"))
    result, (graph,) = convert_sources(run_cli, "csv", "a.csv")
    assert (result.status, Path(graph.image).name) == (1, "absent.jpg")
    assert "rotated.jpg is 100x200 when upright" in result.stderr
    assert "1 images were not found" in result.stderr


def test_convert_graphs_rejects_two_references_to_one_image(run_cli):
    write_image("images/1.jpg")
    write_text("a.csv", HEADER + ROW.format("/old/cats/1.jpg") + ROW.format("/old/dogs/1.jpg"))
    result, _ = convert_sources(run_cli, "csv", "a.csv", "images")
    assert (result.status, "both match" in result.stderr) == (1, True)


@pytest.mark.parametrize("table_directory", [".", "test/tables"])
def test_convert_graphs_never_uses_image_of_another_source_directory(run_cli, table_directory):
    write_image("train/1.jpg")
    write_image("test/1.jpg", color="white")
    write_text(table := f"{table_directory}/a.csv", HEADER + ROW.format("1.jpg"))
    result, graphs = convert_sources(run_cli, "csv", table, "train", "test")
    if table_directory == ".":
        assert (result.status, "1.jpg could be" in result.stderr) == (2, True)
    else:
        assert [graph.image for graph in graphs] == [str(Path("test/1.jpg").resolve())]


def test_convert_graphs_keeps_order_if_splits_share_all_images(run_cli):
    for name in "abc":
        write_image(f"images/{name}.jpg")
        write_text(f"labels/{name}.txt", "0 0.15 0.4 0.2 0.4")
    write_text("data.yaml", "train: images\nval: images\nnames: [cup]\n")
    result, graphs = convert_sources(run_cli, "yolo", "data.yaml")
    assert [Path(graph.image).stem for graph in graphs] == ["a", "b", "c"]
    assert "validation" not in result.stdout


def test_convert_graphs_prefers_split_in_file_name_to_split_of_directory(run_cli):
    write_text("source/test.csv", HEADER + ROW.format("/a.jpg"))
    run_cli("convert-graphs", "train=source", "source/test.csv", "--from=csv", "--out=out")
    assert [path.name for path in Path("out").iterdir()] == ["test.jsonl"]


def test_convert_graphs_separates_splits_only_for_directory_output(run_cli):
    write_text("source/train/boxes.csv", HEADER + ROW.format("/a.jpg") + ROW.format("/b.jpg"))
    write_text("source/valid/boxes.csv", HEADER + ROW.format("/b.jpg"))
    assert run_cli("convert-graphs", "source", "--from=csv", "--out=out").status == 0
    assert {path.name: len(list(read_graphs(path))) for path in Path("out").iterdir()} == {
        "train.jsonl": 2,
        "validation.jsonl": 1,
    }
    result, graphs = convert_sources(run_cli, "csv", "source")
    assert [graph.image for graph in graphs] == ["/a.jpg", "/b.jpg"]
    assert "contains all splits" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--to=csv", "--out=a.csv"], "a.csv exists"),
        (["--to=label-studio", "--out=config.json"], "config.xml exists"),
        (["--out=b.csv"], "add --to csv"),
        (["--out=b.jsonl", "--predicates=on,"], "--predicates applies only to"),
    ],
)
def test_convert_graphs_rejects_output_options_and_writes_nothing(run_cli, options, message):
    write_text("a.csv", HEADER + ROW.format("a.jpg"))
    Path("config.xml").write_text("existing")
    result = run_cli("convert-graphs", "a.csv", "--from=csv", *options)
    assert (result.status, message in result.stderr) == (2, True)
    assert sorted(path.name for path in Path().iterdir()) == ["a.csv", "config.xml"]
    assert Path("config.xml").read_text() == "existing"


@pytest.mark.parametrize(("format_name", "expected_status"), [("gqa", 0), ("vg", 0), ("vrd", 2)])
def test_convert_graphs_needs_images_only_for_their_size(run_cli, format_name, expected_status):
    for name, content in test_formats.SOURCES[format_name].items():
        write_text(Path("source", name), content)
    result, graphs = convert_sources(run_cli, format_name, "source")
    assert result.status == expected_status
    assert "as a SOURCE" in result.stderr
    assert list(map(str, graphs or [])) == ["cup - on - table"] * (expected_status == 0)


def test_prepare_accepts_label_studio_export(run_cli):
    write_source("label-studio")
    assert run_cli("prepare", "label-studio", "source", "--out", "out").status == 0
    (graph,) = read_split("out", "train")
    assert (list_boxes(graph), str(graph)) == ([CUP, TABLE], "cup - on - table")


@pytest.mark.parametrize(
    ("format_name", "path"),
    [
        *((format_name, f"source/{next(iter(files))}") for format_name, files in SOURCES.items()),
        *(("yolo", "source/labels/a.txt"), ("yolo", "source"), ("voc", "source")),
    ],
)
def test_evaluate_prints_command_that_converts_other_format(run_cli, format_name, path):
    write_source(format_name)
    result = run_cli("evaluate", "--truth", path, "--predictions", path)
    program, *arguments = shlex.split(result.stderr.splitlines()[1])
    assert (result.status, program, arguments[-3]) == (2, "ovsgg", format_name)
    assert run_cli(*arguments).status == 0
    assert list(map(list_boxes, read_graphs(arguments[-1]))) == [[CUP, TABLE]]


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "it's $a.csv"],
        ["predict", "source", "--given-objects"],
        ["prepare", "graphs", "it's $a.csv"],
        ["convert-graphs", "it's $a.csv", "--from=graphs"],
        ["convert-graphs", "it's $a.csv", "--from=coco"],
    ],
)
def test_other_commands_print_conversion_command(run_cli, arguments):
    write_source("csv")
    write_text("it's $a.csv", HEADER)
    result = run_cli(*arguments, "--out=out")
    assert result.status == 2
    assert shlex.split(result.stderr.splitlines()[1])[2:5] in ([path, "--from", "csv"] for path in arguments)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[{"image_id": 1, "category_id": 1, "bbox": [1, 2', "coco"),
        ('{"7": {"objects": {"5": {"name": "cup"', "gqa"),
        ('{"a.jpg": [{"predicate": 0, "object": {"category": 1', "vrd"),
        ('[{"image_id": 7, "objects": [{"object_id": 1', "vg"),
        ("ImageID,LabelName1,LabelName2,XMin1\n", "openimages"),
        ('{"categories": [{"id": 1}], "width": 9, "height": 9, "objects": [{"name": "cup"}]}', None),
        ('{"boxes_1024": []}\n{"width": 9, "height": 9}\n', None),
        ('a corrupt line, left\n{"width": 9, "height": 9}\n', None),
    ],
)
def test_detect_format_reads_start_of_file(tmp_path, text, expected):
    (path := tmp_path / "file").write_text(text)
    assert detect_format(path) == expected
