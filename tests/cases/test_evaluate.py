"""Tests `ovsgg evaluate` on inputs that could silently produce incorrect metrics."""

import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest

from ovsgg_jax.graphs.validation import MAX_OBJECTS, MAX_RELATIONS
from tests.cases.commands import (
    HORSE,
    PERSON,
    RIDING,
    make_record,
    run_command,
    run_evaluate,
    write_random_image,
    write_records,
)

WRONG_RELATIONS = [RIDING | {"predicate": "on"}]


def evaluate_records(ground_truth, predictions, *options):
    write_records("truth.jsonl", *ground_truth)
    write_records("predictions.jsonl", *predictions)
    return run_evaluate(*options)


def test_evaluate_rejects_normalized_boxes(copy_input_files):
    copy_input_files("fraction-boxes")
    status, stdout, stderr = run_evaluate()
    assert (status, stdout) == (2, "")
    assert "truth.jsonl, line 1: the boxes look like fractions" in stderr


def test_evaluate_uses_continuous_iou_for_1x1_images(copy_input_files):
    copy_input_files("fraction-boxes")
    for path in Path().glob("*.jsonl"):
        write_records(path, json.loads(path.read_text()) | {"width": 1, "height": 1})
    assert run_evaluate().report["R@50"] == 0
    assert run_evaluate(predictions="truth.jsonl").report["R@50"] == 1


def test_evaluate_reads_relationships_as_relations(copy_input_files):
    copy_input_files("misspelled-key")
    result = run_evaluate()
    assert (result.status, result.report["R@50"]) == (0, 0.5)


def test_evaluate_ranks_by_confidence_key():
    relations = [WRONG_RELATIONS[0] | {"confidence": 0.1}, RIDING | {"confidence": 0.9}]
    assert evaluate_records([make_record()], [make_record(relations=relations)]).report["R@50"] == 1


def test_evaluate_normalizes_underscores_and_reports_unpredicted_classes(copy_input_files):
    copy_input_files("name-mismatch")
    result = run_evaluate()
    assert result.report["R@50"] == pytest.approx(2 / 3)
    assert (
        "Ground-truth predicates that no prediction uses (33.3% of those in relations): ride."
        in result.stderr
    )
    assert "traffic" not in result.stderr


def test_evaluate_does_not_pair_same_basename(copy_input_files):
    copy_input_files("same-basename")
    status, _, stderr = run_evaluate()
    assert status == 2 and "No image is in both files" in stderr


@pytest.mark.parametrize("is_reversed", [False, True])
def test_evaluate_prefers_exact_path(is_reversed):
    predictions = [make_record("day1/1.jpg"), make_record("/copy/day1/1.jpg", relations=WRONG_RELATIONS)]
    if is_reversed:
        predictions.reverse()
    result = evaluate_records([make_record("day1/1.jpg")], predictions)
    assert (result.status, result.report["R@50"]) == (0, 1)
    assert "were ignored: /copy/day1/1.jpg" in result.stderr


def test_evaluate_ignores_extra_prediction_with_same_basename(copy_input_files):
    copy_input_files("same-basename")
    result = run_evaluate(predictions="surplus.jsonl")
    assert (result.status, result.report["R@50"]) == (0, 1)
    assert "day2/1.jpg" in result.stderr


@pytest.mark.parametrize(
    ("ground_truth", "prediction", "is_paired"),
    [
        (make_record("day1/1.jpg"), make_record("day2/1.jpg"), False),
        (make_record("day1/left/1.jpg"), make_record("day2/left/1.jpg"), False),
        (make_record("/data/day1/1.jpg"), make_record("/data/day2/1.jpg"), False),
        (make_record("/home/a/1.jpg", id=1), make_record("/mnt/a/1.jpg", id=2), False),
        (make_record("a.jpg", id=1), make_record("b.jpg", id=1), False),
        (make_record("clip.mp4", frame=1), make_record("clip.mp4", frame=2), False),
        (make_record("/home/images/1.jpg"), make_record("/mnt/data/1.jpg"), True),
        (make_record("1.jpg"), make_record("images/1.jpg"), True),
        (make_record("C:\\Users\\me\\images\\1.JPG"), make_record("images/1.jpg"), True),
        (make_record("caf\u00e9/\u00e9.jpg"), make_record("cafe\u0301/e\u0301.jpg"), True),
        (make_record("a.jpg", id=7), make_record(None, id="7"), True),
    ],
)
def test_evaluate_pairs_only_the_same_image(ground_truth, prediction, is_paired):
    assert evaluate_records([ground_truth], [prediction]).status == (0 if is_paired else 2)


def test_evaluate_compares_content_of_existing_images():
    write_random_image("day1/1.jpg", seed=1)
    write_random_image("copy/day1/1.jpg", seed=2)
    assert evaluate_records([make_record("day1/1.jpg")], [make_record("copy/day1/1.jpg")]).status == 2
    shutil.copytree("day1", "day2")
    assert evaluate_records([make_record("day1/1.jpg")], [make_record("day2/1.jpg")]).status == 0


@pytest.mark.parametrize("case", ["windows-path", "joined-files"])
def test_evaluate_reads_files_from_windows(copy_input_files, case):
    copy_input_files(case)
    result = run_evaluate()
    assert (result.status, result.report["R@50"], result.stderr) == (0, 1, "")


@pytest.mark.parametrize("separator", ["", "\ufeff"])
def test_evaluate_reads_files_concatenated_without_line_break(separator):
    records = [make_record("a}{.jpg"), make_record("b.jpg"), make_record("c.jpg")]
    result = evaluate_records([separator.join(map(json.dumps, records))], records)
    assert (result.status, result.report["images"]) == (0, 3)


def test_report_accepts_symbolic_link_without_warning():
    write_random_image("images/a.jpg", seed=0)
    Path("link").symlink_to("images")
    result = evaluate_records(
        [make_record("link/a.jpg")], [make_record("images/a.jpg")], "--report=report.html"
    )
    assert result.status == 0
    assert "different image paths" not in result.stderr + Path("report.html").read_text()


@pytest.mark.parametrize("has_image_paths", [True, False])
def test_evaluate_skips_only_invalid_records(has_image_paths):
    records = [make_record(f"{index}.jpg" if has_image_paths else None) for index in range(4)]
    ground_truth = [records[0] | {"width": 0}, *records[1:]]
    predictions = [*records[:2], records[2] | {"objects": []}, records[3]]
    result = evaluate_records(ground_truth, predictions)
    assert (result.status, result.report["images"], result.report["invalid_records"]) == (1, 3, 2)
    assert result.report["R@50"] == pytest.approx(2 / 3)
    assert "truth.jsonl, line 1: width" in result.stderr
    assert "predictions.jsonl, line 3: relations[0]" in result.stderr


def test_evaluate_reads_predictions_from_pipe():
    write_records("truth.jsonl", make_record("/home/a.jpg"))
    read_end, write_end = os.pipe()
    os.write(write_end, json.dumps(make_record("/mnt/other/a.jpg")).encode())
    os.close(write_end)
    result = run_evaluate(predictions=f"/dev/fd/{read_end}")
    os.close(read_end)
    assert result.report["R@50"] == 1


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"objects": [PERSON] * 20_000, "relations": [RIDING] * 20_000}, MAX_OBJECTS),
        ({"relations": [{}] * (MAX_RELATIONS + 1)}, MAX_RELATIONS),
    ],
)
def test_evaluate_rejects_oversized_graph(fields, limit):
    write_records("truth.jsonl", make_record(**fields))
    status, _, stderr = run_evaluate(predictions="truth.jsonl")
    assert status == 2 and f"the limit is {limit:,}" in stderr


def test_evaluate_accepts_graph_at_object_limit():
    record = make_record(objects=[PERSON, HORSE] * (MAX_OBJECTS // 2))
    assert evaluate_records([record], [record]).report["R@50"] == 1


def test_evaluate_memory_grows_linearly():
    def measure_peak_memory(image_count):
        write_records("truth.jsonl", *(make_record(f"/a/{index}/1.jpg") for index in range(image_count)))
        write_records(
            "predictions.jsonl", *(make_record(f"/b/{index}/1.jpg") for index in range(image_count))
        )
        tracemalloc.start()
        assert run_evaluate().report["images"] == image_count
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    measure_peak_memory(1)  # Warm-up, so that imports are not measured.
    assert measure_peak_memory(1000) < 5 * measure_peak_memory(250)


def test_evaluate_escapes_terminal_sequences():
    escape = "\x1b[2J\x07"
    ground_truth = [
        make_record(f"{escape}{index}.jpg", relations=[RIDING | {"predicate": escape}]) for index in (0, 1)
    ]
    write_records("truth.jsonl", *ground_truth, make_record(width=escape))
    write_records(
        "predictions.jsonl", make_record(f"/moved/{escape}0.jpg"), make_record(f"{escape}extra.jpg")
    )
    _, stdout, stderr = run_command(
        "evaluate", "--truth=truth.jsonl", "--predictions=predictions.jsonl", "--per-predicate"
    )
    assert "\\x1b[2" in stdout and stderr.count("\\x1b[2") >= 5
    assert not set(stdout + stderr) & {"\x1b", "\x07"}
