"""Tests how the trainer reports excluded records, and resumes a run that trained on its test images."""

import json
from pathlib import Path

from tests.cases.commands import make_record, run_trainer, write_records

CONFIG_OVERRIDES = "data.train=train.jsonl", "data.validation=", "steps=2", "batch_size=16"


def test_trainer_reports_excluded_record_counts():
    write_records("train.jsonl", make_record("a.jpg"), make_record("b.jpg"), make_record("c.jpg", width=0))
    write_records("test.jsonl", make_record("b.jpg"))
    status, stdout, stderr = run_trainer(*CONFIG_OVERRIDES, "data.test=test.jsonl")
    assert status == 1 and "train.jsonl, line 3: width" in stderr
    assert (
        "Excluded: 1 training images with the path of a validation or test image, 1 invalid records" in stdout
    )


def test_trainer_excludes_training_images_from_evaluation():
    write_records("train.jsonl", make_record("a.jpg"), make_record("b.jpg"))
    write_records("test.jsonl", make_record("b.jpg"), make_record("c.jpg"))
    assert run_trainer(*CONFIG_OVERRIDES, "data.test=").status == 0
    for mode in ("train", "eval"):
        status, stdout, _ = run_trainer(*CONFIG_OVERRIDES, "data.test=test.jsonl", options=[f"--mode={mode}"])
        assert status == 0 and "1 of the test images, so they are excluded from evaluation" in stdout
        assert json.loads(Path("run/metrics.json").read_text())["images"] == 1
