"""Tests that training, `ovsgg prepare` and the result tables exclude validation and test images.

`start_training` returns the command's result and its recipe, the object that holds the training data.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from ovsgg_jax import tables
from ovsgg_jax.datasets.reader import read_split
from ovsgg_jax.methods.layout import recipe as layout_recipe
from tests.cases.commands import (
    HORSE,
    PERSON,
    make_record,
    run_command,
    run_prepare,
    start_training,
    write_random_image,
    write_records,
)

SPLIT_SETTINGS = "data.train=train.jsonl", "data.validation=validation.jsonl", "data.test=test.jsonl"
RETAINED_IMAGES = ["train_only.jpg", "changed.jpg"]


def get_file_names(graphs):
    return [Path(graph.image).name for graph in graphs]


def make_distinct_record(index, **fields):
    return make_record(objects=[PERSON | {"box": [index, 30, 600, 400]}, HORSE], **fields)


@pytest.fixture
def overlapping_splits():
    """Writes 7 training images, of which 5 match a held-out image: 2 by path, 1 by id and 2 by content."""
    for seed, name in enumerate(
        ["held_out/validation.jpg", "held_out/test.jpg", "train_only.jpg", "same_id.jpg"]
    ):
        write_random_image(name, seed)
    Path("link").symlink_to("held_out")
    shutil.copy("held_out/validation.jpg", "copy.jpg")
    with Image.open("held_out/test.jpg") as image:
        image.resize((200, 150)).save("resized.png")
        # An image that differs in one small region is not a duplicate.
        ImageDraw.Draw(image).rectangle((100, 100, 112, 112), "white")
        image.save("changed.jpg")
    write_records("validation.jsonl", make_record("held_out/validation.jpg"))
    write_records("test.jsonl", make_record("held_out/test.jpg", id=77))
    leaks = [
        make_record(image)
        for image in ("held_out/test.jpg", "link\\validation.jpg", "copy.jpg", "resized.png")
    ]
    write_records(
        "train.jsonl", *leaks, make_record("same_id.jpg", id="77"), *map(make_record, RETAINED_IMAGES)
    )


@pytest.mark.parametrize(
    "config", ["layout:tiny", "finetune:tiny", "dpa:tiny", "closed:tiny", "pretrain:tiny"]
)
def test_training_excludes_held_out_images(overlapping_splits, config):
    _, recipe = start_training(*SPLIT_SETTINGS, "data.novel_predicates=", config=config)
    assert get_file_names(recipe.training_graphs) == RETAINED_IMAGES
    assert sorted(recipe.dataset.leak_counts.values()) == [1, 2, 2]


def test_training_detects_replaced_image(overlapping_splits):
    start_training(*SPLIT_SETTINGS)
    shutil.copy("held_out/test.jpg", "train_only.jpg")
    assert get_file_names(start_training(*SPLIT_SETTINGS)[1].training_graphs) == ["changed.jpg"]


def test_training_rejects_test_file_as_training_file(overlapping_splits):
    result, _ = start_training("data.train=test.jsonl", "data.test=test.jsonl")
    assert result.status == 2 and "no training image is left" in result.stderr


def test_training_excludes_held_out_images_from_extra_data(overlapping_splits, monkeypatch):
    write_records("train_only.jsonl", make_record("train_only.jpg"))
    _, recipe = start_training(*SPLIT_SETTINGS, "data.train=train_only.jsonl", "data.extra=train.jsonl")
    monkeypatch.setattr(layout_recipe, "build_training_data", lambda train, extra, *_: extra)
    assert get_file_names(recipe.training_data) == RETAINED_IMAGES


def test_training_matches_graphs_without_path_or_id_by_boxes():
    records = [make_distinct_record(index, image=None) for index in range(3)]
    write_records("train.jsonl", *records)
    write_records("test.jsonl", records[1])
    _, recipe = start_training("data.train=train.jsonl", "data.test=test.jsonl")
    assert [graph.objects[0].box[0] for graph in recipe.training_graphs] == [0, 2]


def test_training_and_prepare_keep_images_that_share_only_row_numbers():
    for offset, split in ((0, "train"), (10, "test")):
        records = [
            make_distinct_record(offset + index, image=f"{split}/{index}.jpg", id=index) for index in range(3)
        ]
        write_records(f"{split}.jsonl", *records)
        for index, record in enumerate(records):
            write_random_image(record["image"], offset + index)
    assert len(start_training("data.train=train.jsonl", "data.test=test.jsonl")[1].training_graphs) == 3
    assert "Dropped nothing" in run_prepare("train.jsonl", "test.jsonl").stdout


def test_prepare_excludes_and_counts_held_out_images(overlapping_splits):
    status, stdout, _ = run_prepare("train.jsonl", "validation.jsonl", "test.jsonl")
    assert status == 0
    for count, reason in ((2, "path"), (1, "id"), (2, "content")):
        assert f"{count} training images with the {reason} of a validation or test image" in stdout
    assert get_file_names(read_split("prepared", "train")) == RETAINED_IMAGES


def test_prepare_rejects_test_file_as_training_file(overlapping_splits):
    status, _, stderr = run_prepare("train=test.jsonl", "test.jsonl")
    assert status == 2 and "no image of the train split is left" in stderr


def test_training_finds_test_images_inside_prepared_data(overlapping_splits):
    run_prepare("train.jsonl")
    assert (
        get_file_names(start_training(*SPLIT_SETTINGS, "data.train=prepared")[1].training_graphs)
        == RETAINED_IMAGES
    )


def test_tables_exclude_held_out_images(overlapping_splits, monkeypatch):
    # Counting parameters would trace the models, which is slow.
    monkeypatch.setattr("ovsgg_jax.tables.statistics._PUBLISHED_PARAMETER_COUNTS", {})
    stdout = run_command(
        "statistics", "--data=.", "--config.protocol=standard", entry_point=tables.main
    ).stdout
    rows = {
        cells[1].strip(): cells[2].strip()
        for line in stdout.splitlines()
        if len(cells := line.split("|")) > 2
    }
    assert rows["Training images excluded as validation or test images"] == "5"


@pytest.mark.parametrize("has_checksums", [True, False])
def test_tables_mark_results_of_changed_test_file_as_stale(overlapping_splits, has_checksums):
    def run_tables(*options):
        # Table 3 of the OvSGTR paper, computed from its released checkpoints.
        return run_command("ovsgtr-3", "--released", "--data=.", *options, entry_point=tables.main)

    for argument in run_tables("--list").stdout.split():
        if argument.startswith("--workdir="):
            (directory := Path(argument.removeprefix("--workdir="))).mkdir(parents=True)
            (directory / "metrics.json").write_text(json.dumps({"R@50": 0.5}))
    if has_checksums:
        assert run_tables().status == 0
    assert "STALE" not in run_tables("--show").stdout
    write_records("test.jsonl", make_record("train_only.jpg"))
    if not has_checksums:
        newer_mtime = Path("test.jsonl").stat().st_mtime + 10
        os.utime("test.jsonl", (newer_mtime, newer_mtime))
    for option in ("--show", "--list"):
        status, stdout, _ = run_tables(option)
        assert status == 1 and "STALE" in stdout
