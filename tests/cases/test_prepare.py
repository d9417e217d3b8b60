"""`ovsgg prepare` on custom datasets, invalid records, wrong image sizes and a full disk."""

import json
import resource
from pathlib import Path

import pytest

from ovsgg_jax.datasets.reader import read_image_bytes, read_split
from tests.cases.commands import (
    HORSE,
    PERSON,
    RIDING,
    make_record,
    run_command,
    run_prepare,
    write_random_image,
    write_records,
)


def run_prepare_hdf5():
    return run_command("prepare", "vg150", ".", "--validation-images=0", "--out=prepared")


def write_images(names, size=(320, 240)):
    for seed, name in enumerate(names):
        write_random_image(name, seed, size)


def edit_image_data(**fields):
    first, *others = json.loads(Path("image_data.json").read_text())
    Path("image_data.json").write_text(json.dumps([first | fields, *others]))


def read_stored_graphs():
    return [graph for path in sorted(Path("prepared").glob("*.jsonl")) for graph in read_split(path, "train")]


def test_prepare_rejects_normalized_boxes(copy_input_files):
    copy_input_files("fraction-boxes")
    write_random_image("a.jpg", seed=0)
    status, _, stderr = run_prepare("truth.jsonl")
    assert status == 2 and "the boxes look like fractions" in stderr
    assert not list(Path().glob("prepared*"))


def test_prepare_reads_relationships_as_relations(copy_input_files):
    copy_input_files("misspelled-key")
    write_images(["a.jpg", "b.jpg"])
    assert run_prepare("truth.jsonl").status == 0
    assert [len(graph.relations) for graph in read_stored_graphs()] == [1, 1]


def test_prepare_keeps_object_identifiers_and_scores(copy_input_files):
    copy_input_files("user-detections")
    write_random_image("a.jpg", seed=0)
    assert run_prepare("graphs.jsonl").status == 0
    (graph,) = read_stored_graphs()
    assert [(node.score, node.id, node.track_id) for node in graph.objects] == [
        (0.9, "p7", 4),
        (0.02, "h1", None),
    ]


def test_prepare_finds_images_by_windows_and_decomposed_paths():
    write_images(["images/a.jpg", "caf\u00e9.jpg"])
    write_records("train.jsonl", make_record("images\\a.jpg"), make_record("cafe\u0301.jpg"))
    assert run_prepare("train.jsonl").status == 0
    assert len(read_stored_graphs()) == 2


def test_prepare_drops_and_counts_box_outside_image():
    write_random_image("a.jpg", seed=0)
    objects = [{"name": "bird", "box": [700, 10, 750, 40]}, PERSON, HORSE]
    write_records(
        "train.jsonl", make_record(objects=objects, relations=[RIDING, RIDING | {"subject": 1, "object": 2}])
    )
    status, stdout, _ = run_prepare("train.jsonl")
    assert status == 0
    assert "1 boxes outside their image" in stdout and "1 relations of boxes outside" in stdout
    assert list(map(str, read_stored_graphs())) == ["person - riding - horse"]


def test_prepare_skips_invalid_gqa_record():
    write_images(["1.jpg", "2.jpg", "3.jpg", "4.jpg"])
    box = {"name": "cup", "x": 1, "y": 2, "w": 30, "h": 40, "relations": []}
    changes = [
        {"w": -3},
        {},
        {"relations": [{"name": "on", "object": "9"}]},
        {"x": 0.1, "y": 0.1, "w": 0.5, "h": 0.5},
    ]
    scenes = {
        str(number): {"width": 320, "height": 240, "objects": {"1": box | change}}
        for number, change in enumerate(changes, start=1)
    }
    Path("train_sceneGraphs.json").write_text(json.dumps(scenes))
    status, stdout, stderr = run_command("prepare", "gqa", ".", "--out=prepared")
    assert status == 1 and "3 invalid records" in stdout
    assert all(
        cause in stderr for cause in ("record '1'", "record '3'", "4.jpg: the boxes look like fractions")
    )
    assert [graph.id for graph in read_stored_graphs()] == ["2"]


def test_prepare_hdf5_keeps_ids_that_are_corrupt_in_visual_genome(copy_input_files):
    copy_input_files("h5-custom-ids")
    write_images(["1591.jpg", "1592.jpg", "1593.jpg"])
    status, stdout, stderr = run_prepare_hdf5()
    assert status == 0 and "VG150" not in stdout and not stderr
    assert sorted(graph.id for graph in read_stored_graphs()) == [1591, 1592, 1593]


def test_prepare_hdf5_uses_file_name(copy_input_files):
    copy_input_files("h5-file-name")
    write_images(["000001.jpg", "000002.jpg", "000003.jpg", "1.jpg", "2.jpg", "3.jpg"])
    assert run_prepare_hdf5().status == 0
    images = {graph.id: read_image_bytes(graph.image) for graph in read_stored_graphs()}
    assert images == {index: Path(f"{index + 1:06}.jpg").read_bytes() for index in range(3)}


def test_prepare_hdf5_ignores_same_file_name_in_other_directory(copy_input_files):
    copy_input_files("h5-file-name")
    write_images(["day1/other.jpg", "day2/1.jpg", "000002.jpg", "000003.jpg"])
    edit_image_data(file_name="day1\\1.jpg")
    status, _, stderr = run_prepare_hdf5()
    assert status == 1 and "day1/1.jpg: No such file" in stderr


@pytest.mark.parametrize(("width", "height"), [(768, 1024), (500, 500)])
def test_prepare_hdf5_corrects_image_size(copy_input_files, width, height):
    copy_input_files("h5-custom-ids")
    write_images(["1591.jpg", "1592.jpg", "1593.jpg"], size=(1024, 768))
    edit_image_data(width=width, height=height)
    status, stdout, _ = run_prepare_hdf5()
    assert status == 0 and "1 image sizes that differed from the image file" in stdout
    corrected, other, _ = sorted(read_stored_graphs(), key=lambda graph: graph.id)
    assert (corrected.width, corrected.height) == (1024, 768)
    assert [node.box for node in corrected.objects] == [pytest.approx(node.box) for node in other.objects]


def test_prepare_reports_file_size_of_mismatched_image():
    write_images(["a.jpg", "b.jpg"], size=(1024, 768))
    write_records("train.jsonl", make_record("a.jpg", height=640), make_record("b.jpg"))
    assert "a.jpg is 1024x768" in run_prepare("train.jsonl").stderr


@pytest.mark.parametrize("max_bytes", [100, 8000])
def test_prepare_reports_failed_write_in_one_line(max_bytes):
    """A limit on the size of files makes writes fail as a full disk does."""
    write_random_image("a.jpg", seed=0)
    write_records("train.jsonl", make_record())
    assert run_command("prepare", "graphs", "train.jsonl", "--out=complete").status == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        status, _, stderr = run_prepare("train.jsonl")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, stderr.count("\n")) == (2, 1) and "cannot write" in stderr
    assert not list(Path().glob("prepared*"))
