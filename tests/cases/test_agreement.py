"""Tests that predict, prepare, evaluate and the trainer accept, repair and reject the same records.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import contextlib
import json
import random
import re
from pathlib import Path

import pytest

from ovsgg_jax.datasets.reader import read_split
from ovsgg_jax.graphs import read_graphs
from ovsgg_jax.graphs.validation import MAX_OBJECTS
from tests.cases.commands import (
    PERSON,
    make_record,
    run_command,
    run_evaluate,
    run_prepare,
    run_trainer,
    start_training,
    write_random_image,
    write_records,
)


def rename_key(fields, old, new):
    return {new if key == old else key: value for key, value in fields.items()}


def update_first_item(record, key, **fields):
    return record | {key: [record[key][0] | fields, *record[key][1:]]}


def scale_boxes(record, scale):
    return record | {
        "objects": [node | {"box": [x * scale for x in node["box"]]} for node in record["objects"]]
    }


def add_out_of_bounds_box(record):
    box = {"name": "bird", "box": [-90, 5, -10, 50]}
    relation = {"subject": 0, "predicate": "near", "object": len(record["objects"])}
    return record | {"objects": [*record["objects"], box], "relations": [*record["relations"], relation]}


VALID_MUTATIONS = [
    lambda record: record,
    lambda record: "\ufeff" + json.dumps(record) + "\r",
    lambda record: rename_key(record, "relations", "Relationships"),
    lambda record: rename_key(record, "image", "file_name"),
    lambda record: record | {"captions": None, "width": "640", "camera": {"iso": 100}},
    lambda record: record | {"image": ".\\" + record["image"]},
    lambda record: update_first_item(record, "objects", id="a", track_id=3, score=0.5, color="red"),
    lambda record: update_first_item(record, "objects", box=[-20, -20, 700, 500]),
    add_out_of_bounds_box,
]
INVALID_MUTATIONS = [
    lambda record: json.dumps(record)[:-9],
    lambda record: json.dumps(record).replace("near", "n\udce9ar"),
    lambda record: json.dumps([record]),
    lambda record: scale_boxes(record, 1 / 640),
    lambda record: scale_boxes(record, 1 / 450),
    lambda record: rename_key(record, "relations", "relatoins"),
    lambda record: rename_key(record, "relations", "gt_triplets"),
    lambda record: rename_key(record, "objects", "boxes"),
    lambda record: record | {"height": 0},
    lambda record: record | {"width": 10**12},
    lambda record: record | {"objects": [PERSON] * (MAX_OBJECTS + 1)},
    lambda record: record | {"objects": [node | {"box": [700, 500, 800, 600]} for node in record["objects"]]},
    lambda record: update_first_item(record, "objects", box=[0, 0, 1e300, 1e300]),
    lambda record: update_first_item(record, "objects", box=[0.1, 0.1, 0.5, 0.5]),
    lambda record: update_first_item(record, "objects", box=[50, 50, 10, 90]),
    lambda record: update_first_item(record, "objects", box=[0, 0, float("nan"), 9]),
    lambda record: update_first_item(record, "objects", name=" "),
    lambda record: update_first_item(record, "relations", object=99),
    lambda record: update_first_item(record, "relations", socre=0.5),
]


def make_random_record(generator, image_id):
    top_left_corners = [
        (generator.randrange(20, 400), generator.randrange(20, 300)) for _ in range(generator.randint(2, 4))
    ]
    objects = [
        {"name": generator.choice(["cup", "tea_pot"]), "box": [x, y, x + 99, y + 99]}
        for x, y in top_left_corners
    ]
    return make_record(
        id=image_id, objects=objects, relations=[{"subject": 0, "predicate": "near", "object": 1}]
    )


def parse_rejected_line_numbers(stderr):
    return {int(line_number) for line_number in re.findall(r"graphs\.jsonl, line (\d+)", stderr)}


def count_boxes_by_id(graphs):
    return {graph.id: len(graph.objects) for graph in graphs}


@pytest.fixture(scope="module")
def layout_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("layout")
    with contextlib.chdir(directory):
        write_records("train.jsonl", make_record())
        splits = "data.train=train.jsonl", "data.validation=", "data.test="
        assert run_trainer(*splits, "steps=2", "batch_size=16").status == 0
    return directory / "run"


def run_predict(model, source):
    options = "--given-objects", "--min-score=0", "--no-draw", "--out=results"
    return run_command("predict", source, f"--model={model}", *options)


@pytest.mark.parametrize("seed", range(3))
def test_commands_agree_on_every_record(layout_model, seed):
    generator = random.Random(seed)
    mutations = generator.sample(
        VALID_MUTATIONS * 2 + INVALID_MUTATIONS, 2 * len(VALID_MUTATIONS) + len(INVALID_MUTATIONS)
    )
    records = {
        line_number: make_random_record(generator, line_number)
        for line_number in range(1, len(mutations) + 1)
    }
    write_records(
        "graphs.jsonl", *(mutate(record) for mutate, record in zip(mutations, records.values(), strict=True))
    )
    write_random_image("a.jpg", seed)
    invalid_lines = {
        line_number
        for line_number, mutation in enumerate(mutations, start=1)
        if mutation in INVALID_MUTATIONS
    }
    box_counts = {
        line_number: len(record["objects"])
        for line_number, record in records.items()
        if line_number not in invalid_lines
    }

    predict_result, prepare_result = run_predict(layout_model, "graphs.jsonl"), run_prepare("graphs.jsonl")
    evaluate_result = run_evaluate(ground_truth="graphs.jsonl", predictions="results/graphs.jsonl")
    # `recipe` holds the data that training would use.
    train_result, recipe = start_training("data.train=graphs.jsonl")

    assert predict_result.status == prepare_result.status == evaluate_result.status == 1
    for error_text in (
        predict_result.stderr,
        evaluate_result.stderr,
        train_result.stderr,
        Path("prepared/invalid_records.txt").read_text(),
    ):
        assert parse_rejected_line_numbers(error_text) == invalid_lines
    for graphs in (
        read_graphs("results/graphs.jsonl"),
        read_split("prepared", "train"),
        recipe.training_graphs,
    ):
        assert count_boxes_by_id(graphs) == box_counts
    assert evaluate_result.report["images"] == len(box_counts)
    for output in (
        predict_result.stdout + predict_result.stderr,
        prepare_result.stdout,
        evaluate_result.stderr,
        recipe.dataset.validation_log.format_dropped(),
    ):
        assert "2 boxes outside their image" in output


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(scale_boxes(make_record(), 1 / 640)).encode(),
        json.dumps(make_record(), indent=1).encode(),
        json.dumps([make_record()]).encode(),
        json.dumps(make_record()).encode("utf-16"),
        b'{"image-name": "a.jpg", "width": 640, "height": 480, "boxes_1024": [[9, 9, 4, 4]], "labels": [1]}',
    ],
    ids=["fractions", "indented", "list", "utf-16", "other format"],
)
def test_commands_reject_invalid_file_with_same_message(layout_model, content):
    Path("graphs.jsonl").write_bytes(content)
    results = [
        run_predict(layout_model, "graphs.jsonl"),
        run_evaluate(ground_truth="graphs.jsonl", predictions="graphs.jsonl"),
        run_prepare("graphs.jsonl"),
        start_training("data.train=graphs.jsonl")[0],
    ]
    assert [result.status for result in results] == [2] * len(results)
    assert len({result.stderr.rpartition("graphs.jsonl")[2] for result in results}) == 1
