"""Files from release 0.1.0 must load, resume and give the same results. generate.py wrote the archive.

`METHODS` are the model types of that release. "layout" predicts relations from class names and boxes, and
"finetune" is OvSGTR's relation classifier on a frozen OWL-ViT. Scenes are the texts of `ovsgg augment`.
"""

import dataclasses
import hashlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow_datasets as tfds
from PIL import Image

from ovsgg_jax import cli
from ovsgg_jax import main as trainer
from ovsgg_jax.datasets.scenes import read_scenes
from ovsgg_jax.graphs import read_graphs

ARCHIVE = Path(__file__).with_name("v0.1.0.tar.xz")
METHODS = ("layout", "finetune", "dpa", "ovsgtr")
TOLERANCES = {"score": {"rel": 1e-4}, "box": {"abs": 1e-3}}  # Boxes are in pixels.


def relocate_results(expected, directory):
    """Rewrites absolute paths, and the digests that cover them, as if 0.1.0 had run in `directory`."""
    replacements = {expected["directory"]: str(directory)}

    def replace_all(text):
        return re.sub("|".join(map(re.escape, replacements)), lambda match: replacements[match[0]], text)

    def compute_digest(text):
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    for text in expected["digest_inputs"]:
        replacements[compute_digest(text)] = compute_digest(replace_all(text))
    for path in [*directory.glob("predictions/**/*.json*"), *directory.glob("labels/**/*.json*")]:
        path.write_text(replace_all(path.read_text()))
        path.rename(path.with_name(replace_all(path.name)))


@pytest.fixture(autouse=True)
def expected(tmp_path, monkeypatch):
    """Unpacks the archive into the working directory, and returns the recorded commands and results."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    shutil.copy("cache/replies.sqlite", os.environ["OVSGG_CACHE"])
    # Every reply of the language model is stored, so no command may open a connection.
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: pytest.fail(f"connected to {address}"))
    expected = json.loads(Path("expected.json").read_text())
    relocate_results(expected, tmp_path.resolve())
    return expected


def assert_same_graph(actual, expected):
    """`actual` and `expected` are JSON values. Their numbers may differ by float32 rounding."""
    assert (actual["width"], actual["height"]) == (expected["width"], expected["height"])
    assert expected["relations"]
    for key in ("objects", "relations"):
        for actual_item, expected_item in zip(actual[key], expected[key], strict=True):
            assert actual_item == expected_item | {
                field: pytest.approx(expected_item[field], **tolerance)
                for field, tolerance in TOLERANCES.items()
                if field in expected_item
            }


def assert_same_graph_file(actual_path, expected_path):
    actual, expected = (Path(path).read_text().splitlines() for path in (actual_path, expected_path))
    assert len(actual) == len(expected) == 2
    for actual_line, expected_line in zip(actual, expected, strict=True):
        assert_same_graph(json.loads(actual_line), json.loads(expected_line))


def read_tensor_shapes(directory):
    tensors = safetensors.numpy.load_file(f"{directory}/params.safetensors")
    return {name: tensor.shape for name, tensor in tensors.items()}


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_scenes_as_json(directory):
    return json.loads(json.dumps(dataclasses.asdict(read_scenes(directory))))


@pytest.mark.parametrize("method", METHODS)
def test_model_directory_predicts_recorded_graphs(expected, method):
    assert cli.main([*expected["predict"][method], "--out=actual"]) == 0
    assert_same_graph_file("actual/graphs.jsonl", f"predictions/{method}/graphs.jsonl")


@pytest.mark.parametrize("method", METHODS)
def test_predict_continues_stored_results(expected, method):
    """The second line is missing, as after an interruption. The first must be recognized and reused."""
    results = Path(f"predictions/{method}/graphs.jsonl")
    first, second = map(json.loads, results.read_text().splitlines())
    first["relations"][0]["score"] = 0.125  # Predicting this image again would overwrite it.
    results.write_text(json.dumps(first) + "\n")
    assert cli.main([*expected["predict"][method], f"--out={results.parent}"]) == 0
    reused, added = map(json.loads, results.read_text().splitlines())
    assert reused == first
    assert added["source"] == second["source"]


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[pytest.mark.slow] if name == "ovsgtr" else []) for name in METHODS]
)
def test_workdir_resumes_with_recorded_losses(expected, method, capsys):
    recorded = expected["training"][method]
    arguments = recorded["arguments"]
    if method == "finetune":  # That config now trains another model; its error has the command to resume.
        stored_files = read_files("workdirs/finetune")
        assert trainer.main(arguments) == 2
        assert read_files("workdirs/finetune") == stored_files
        arguments = shlex.split(capsys.readouterr().err.split("python -m ovsgg_jax.main")[1])
    assert trainer.main(arguments) == 0
    output = capsys.readouterr().out
    assert "Resuming from step 2" in output
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses == pytest.approx(recorded["losses"], rel=1e-4, abs=1e-4)  # Four decimals are printed.
    assert read_tensor_shapes(f"workdirs/{method}/model") == read_tensor_shapes(f"models/{method}")


def test_prepared_data_contains_source_graphs_and_images():
    records = tfds.builder_from_directory("prepared").as_data_source(split="test")
    pairs = zip(read_graphs("prepared/test.jsonl"), read_graphs("shapes/test.jsonl"), strict=True)
    for index, (stored, source) in enumerate(pairs):
        assert (stored.objects, stored.relations) == (source.objects, source.relations)
        assert np.array_equal(records[index]["image"], Image.open(source.image))
    assert len(records) == 2


def test_read_scenes_returns_recorded_scenes(expected):
    assert read_scenes_as_json("scenes") == expected["scenes"]


def test_augment_reuses_cached_replies(expected, wordnet):
    shutil.rmtree("scenes")
    assert cli.main(expected["augment"]) == 0
    assert read_scenes_as_json("scenes") == expected["scenes"]


def test_captions_continues_stored_labels(expected, capsys):
    def read_labels():
        return {path: path.read_text() for path in Path("labels").rglob("*.jsonl")}

    stored = read_labels()
    assert cli.main(expected["captions"]) == 0
    assert re.search(r"\b2 images already processed", capsys.readouterr().out)
    assert read_labels() == stored


def test_captions_recomputes_recorded_labels(expected):
    Path("labels").rename("stored")
    assert cli.main(expected["captions"]) == 0
    assert_same_graph_file("labels/graphs.jsonl", "stored/graphs.jsonl")


def test_export_predicts_recorded_graph(expected):
    """In a subprocess, since this one may have imported the loader of another export."""
    code = (
        "import json, runpy, PIL.Image\n"
        "print(json.dumps(runpy.run_path('export.zip')['predict'](PIL.Image.open('shapes/test/0.png'))))"
    )
    assert_same_graph(json.loads(subprocess.check_output([sys.executable, "-c", code])), expected["export"])
