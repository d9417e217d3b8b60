"""`ovsgg prepare vg150`, on small files in VG150's format.

The "unseen" test images are those that are absent from the pre-training data of the Grounding DINO detector.
The HDF5 array `split_GLIPunseen` marks them; without it, they are computed from GLIP's list of that data.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from ovsgg_jax.datasets.formats import vg150 as vg150_format
from ovsgg_jax.datasets.reader import SPLIT_NAMES, read_split
from ovsgg_jax.tables.dpa import PAPER as DPA_PAPER
from ovsgg_jax.tables.ovsgtr import PAPER as OVSGTR_PAPER

OPTIONS = "--out", "out", "--validation-images", 1


def read_split_ids():
    return [[graph.id for graph in read_split("out", split)] for split in SPLIT_NAMES]


def read_report(run_cli):
    return json.loads(
        run_cli("evaluate", "--truth", "out", "--predictions", "out/test.jsonl", "--json").stdout
    )


def test_vg150_reader_reproduces_published_splits_and_boxes(run_cli, write_vg150):
    status, stdout, _ = run_cli("prepare", "vg150", write_vg150(), *OPTIONS)
    assert status == 0
    assert read_split_ids() == [[1594, 4618], [3], [1595]]
    two_object_graph, five_object_graph = read_split("out", "train")
    # 101 - 25.5 is truncated to 75, and the image's width is half of 1024.
    assert two_object_graph.objects[0].box == (75 / 2, 79 / 2, 126 / 2, 120 / 2)
    assert five_object_graph.objects[4].box == (375, 0, 525, 50.5)
    # `triplet` returns a relation's three names.
    assert [five_object_graph.triplet(edge) for edge in five_object_graph.relations[1:4]] == [
        ("bird", "on", "boat"),
        *[("bird", "near", "boat")] * 2,
    ]
    assert "2 images with no box or no relation" in stdout
    assert "1 test images that Grounding DINO saw" in stdout
    assert read_report(run_cli)["data"].endswith(
        OVSGTR_PAPER.split_descriptions["test"].removeprefix("VG150")
    )


def test_vg150_reader_does_not_truncate_float_boxes(run_cli, write_vg150):
    run_cli("prepare", "vg150", write_vg150(boxes_1024=np.float32), *OPTIONS)
    assert next(read_split("out", "train")).objects[0].box[0] == 75.5 / 2


def test_vg150_reader_computes_unseen_split_from_glip_file(run_cli, write_vg150):
    images = [("1593.jpg", "vg"), ("1595.jpg", "coco"), ("1594.jpg", "vg")]
    content = {"images": [{"file_name": name, "data_source": source} for name, source in images]}
    Path(vg150_format.GLIP_FILE).write_text(json.dumps(content))
    run_cli("prepare", "vg150", write_vg150(split_GLIPunseen=None), vg150_format.GLIP_FILE, *OPTIONS)
    assert read_split_ids() == [[1594, 4618], [3], [1595]]


def test_vg150_reader_labels_full_test_split_in_reports(run_cli, write_vg150):
    assert (
        vg150_format.GLIP_FILE
        in run_cli("prepare", "vg150", write_vg150(split_GLIPunseen=None), *OPTIONS).stderr
    )
    assert read_split_ids()[2] == [1593, 1595]
    note = "with the images that Grounding DINO saw"
    assert read_report(run_cli)["data"].endswith(DPA_PAPER.split_descriptions["test"].removeprefix("VG150"))
    assert note in run_cli("evaluate", "--truth", "out/test.jsonl", "--predictions", "out/test.jsonl").stdout


def test_vg150_reader_compares_image_counts_with_published(run_cli, write_vg150, monkeypatch):
    source = write_vg150()
    assert "1 unseen test instead of 17,985" in run_cli("prepare", "vg150", source, *OPTIONS).stderr
    assert "not the published" in read_report(run_cli)["data"]
    monkeypatch.setattr(
        vg150_format, "PUBLISHED_COUNTS", dict(zip(vg150_format.PUBLISHED_COUNTS, (7, 5, 2, 1), strict=True))
    )
    _, stdout, stderr = run_cli("prepare", "vg150", source, "--out", "other", "--validation-images", 1)
    assert "not the published" not in stdout + stderr


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ({"labels": lambda labels: labels * 0}, "row 2: labels: 0 is not in the dictionaries"),
        (
            {"relationships": lambda pairs: pairs * 0},
            "row 0: relationships: [0, 0] is outside its image's boxes",
        ),
        ({"boxes_1024": np.negative}, "row 2: boxes_1024: [-200, -200, -200, -200] is not"),
        ({"boxes_1024": lambda boxes: boxes[:, :3]}, "boxes_1024 has shape (21, 3), not (21, 4)"),
        ({"img_to_last_box": lambda rows: rows + 99}, "row 2: img_to_last_box"),
        ({"predicates": None}, "is missing predicates"),
        ({"split": np.ones_like, "split_GLIPunseen": None}, "contains no images"),
    ],
)
def test_vg150_reader_rejects_invalid_array_and_writes_nothing(run_cli, write_vg150, transforms, message):
    status, _, stderr = run_cli("prepare", "vg150", write_vg150(**transforms), *OPTIONS)
    assert status == 2 and message in stderr
    assert [path.name for path in Path().iterdir()] == ["source"]


def test_vg_reader_holds_out_vg150_validation_and_test_images(run_cli, write_vg150):
    regions = [{"id": image, "regions": [{"phrase": "a boat"}]} for image in (1593, 1, 3, 1595, 4618)]
    Path("region_descriptions.json").write_text(json.dumps(regions))
    assert run_cli("prepare", "vg", write_vg150(), "region_descriptions.json", *OPTIONS).status == 0
    assert read_split_ids() == [[1, 4618], [3], [1593, 1595]]
