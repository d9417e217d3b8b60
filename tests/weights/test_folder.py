"""Saving and loading model directories.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features. The
edge head is OvSGTR's relation classifier.
"""

import dataclasses
import json
from pathlib import Path

import jax
import pytest
import safetensors.numpy

from ovsgg_jax.cli import main
from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.layout.model import PRETRAINED_DIRECTORY
from ovsgg_jax.registry import PACKAGED_MODEL_DIRECTORIES
from ovsgg_jax.weights.folder import load_model, save_model
from tests.random_models import build_dpa_model, build_edge_head_model, build_layout_model
from tests.weights.checkpoint_builders import assert_same_params, build_small_model

FILE_NAMES = ["ovsgg.json", "params.safetensors", "tokenizer.json"]
COMMON_KEYS = ["format_version", "kind", "objects", "predicates", "fingerprint", "config"]


@pytest.fixture(scope="module")
def model():
    return build_small_model(
        objects=("café", "St. Bernard"), predicates=("on",), short_side=96, long_side=128
    )


@pytest.fixture
def model_directory(model, tmp_path):
    save_model(model, tmp_path / "model")
    return tmp_path / "model"


def read_tree(directory):
    return {
        path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")
    }


def edit_metadata(directory, edit):
    metadata = json.loads((directory / "ovsgg.json").read_bytes())
    edit(metadata)
    (directory / "ovsgg.json").write_text(json.dumps(metadata))


def test_load_model_returns_saved_model(model, model_directory):
    loaded = load_model(model_directory)
    assert_same_params(loaded.params, model.params)
    assert loaded.tokenizer.to_str() == model.tokenizer.to_str()
    assert dataclasses.replace(loaded, params=model.params, tokenizer=model.tokenizer) == model
    assert sorted(path.name for path in model_directory.iterdir()) == FILE_NAMES
    assert len({path.stat().st_mode for path in model_directory.iterdir()}) == 1
    assert list(model_directory.parent.iterdir()) == [model_directory]


# "repertoire" is the stored key of `trained_predicates`, and "towers" that of `encoder_source`.
# docs/reference/model-directory.md defines the other keys.
@pytest.mark.parametrize(
    ("build_model", "method_keys"),
    [
        (build_small_model, ["short_side", "long_side", "novel", "repertoire"]),
        (build_layout_model, ["text_encoder", "phrases"]),
        (build_edge_head_model, ["detector", "detector_checksum", "repertoire"]),
        (build_dpa_model, ["towers", "towers_checksum", "fusion", "novel_names_known", "layout_names"]),
    ],
)
def test_save_model_writes_documented_keys(build_model, method_keys, tmp_path):
    save_model(build_model().with_feature_cache(), tmp_path)
    assert list(json.loads((tmp_path / "ovsgg.json").read_bytes())) == COMMON_KEYS + method_keys


def test_save_model_writes_device_arrays_and_transposed_views_by_value(model, tmp_path):
    params = jax.device_put(model.params)
    params["bert"] = jax.tree.map(lambda leaf: leaf.T.copy().T, model.params["bert"])
    save_model(dataclasses.replace(model, params=params), tmp_path)
    assert_same_params(load_model(tmp_path).params, model.params)


def test_convert_writes_to_working_directory(model_directory, tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert main(["convert", str(model_directory), "--out", "."]) == 0
    assert sorted(path.name for path in Path().iterdir()) == FILE_NAMES


def test_convert_copies_packaged_model_with_its_card(tmp_path):
    assert main(["convert", "layout", "--out", str(tmp_path)]) == 0
    assert (tmp_path / "MODEL_CARD.txt").is_file()
    assert read_tree(tmp_path) == read_tree(PRETRAINED_DIRECTORY)


def test_convert_copies_visual_scorer_with_both_cards(tmp_path):
    """Its weights include the layout scorer's, whose terms apply too."""
    assert main(["convert", "visual", "--out", str(tmp_path)]) == 0
    for directory in PACKAGED_MODEL_DIRECTORIES.values():
        assert (directory / "MODEL_CARD.txt").read_bytes() in (tmp_path / "MODEL_CARD.txt").read_bytes()
    for name in ("ovsgg.json", "params.safetensors"):
        assert (tmp_path / name).read_bytes() == (PACKAGED_MODEL_DIRECTORIES["visual"] / name).read_bytes()


def test_load_model_accepts_byte_order_mark_and_crlf(model, model_directory):
    path = model_directory / "ovsgg.json"
    path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert load_model(model_directory).objects == model.objects


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda metadata: metadata.update(format_version=2, config="new"), "format version 2.*upgrade"),
        (lambda metadata: metadata.update(short_side=0), "short_side"),
        (lambda metadata: metadata.update(shortside=600), "shortside"),
        (lambda metadata: metadata["config"]["detector"].update(querys=9), "config.detector.querys"),
        (
            lambda metadata: metadata["config"]["detector"].update(logit_epsilon=float("nan")),
            "logit_epsilon.*finite",
        ),
        (lambda metadata: metadata["config"]["edges"].update(hidden=17), "with the wrong shape: edge_head/"),
    ],
)
def test_load_model_rejects_invalid_metadata(edit, message, model_directory):
    edit_metadata(model_directory, edit)
    with pytest.raises(InputError, match=message):
        load_model(model_directory)


@pytest.mark.parametrize("file_name", FILE_NAMES)
def test_load_model_names_truncated_or_missing_file(file_name, model_directory):
    path = model_directory / file_name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=file_name):
        load_model(model_directory)
    path.unlink()
    with pytest.raises(InputError, match=file_name):
        load_model(model_directory)


def test_load_model_names_missing_tensor(model_directory):
    tensors = safetensors.numpy.load_file(model_directory / "params.safetensors")
    del tensors["object_projection/bias"]
    safetensors.numpy.save_file(tensors, model_directory / "edited")
    (model_directory / "edited").replace(model_directory / "params.safetensors")
    with pytest.raises(InputError, match="1 missing: object_projection/bias"):
        load_model(model_directory)


def test_save_model_rejects_incomplete_params(model, tmp_path):
    params = {key: value for key, value in model.params.items() if key != "edge_head"}
    with pytest.raises(InputError, match="missing: edge_head/"):
        save_model(dataclasses.replace(model, params=params), tmp_path / "model")
    assert not read_tree(tmp_path)


@pytest.mark.usefixtures("model_directory")
@pytest.mark.parametrize(
    ("destination", "replace"), [("model", False), (".", False), (".", True), ("notes.txt", True)]
)
def test_save_model_overwrites_only_a_model_and_only_on_request(destination, replace, tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    contents = read_tree(tmp_path)
    with pytest.raises(InputError, match="choose"):
        save_model(build_small_model(seed=1), tmp_path / destination, replace=replace)
    assert read_tree(tmp_path) == contents


def test_save_model_replace_preserves_other_files_and_loaded_copies(model, model_directory):
    (model_directory / "notes.txt").write_text("user data")
    old_model, new_model = load_model(model_directory), build_small_model(seed=1)
    save_model(new_model, model_directory, replace=True)
    assert_same_params(load_model(model_directory).params, new_model.params)
    assert_same_params(old_model.params, model.params)
    assert (model_directory / "notes.txt").read_text() == "user data"


@pytest.mark.usefixtures("model_directory")
@pytest.mark.parametrize("destination", ["model", "new"])
def test_failed_save_changes_nothing(destination, tmp_path, monkeypatch):
    def simulate_full_disk(tensors, path):
        path.write_bytes(b"partial")
        raise safetensors.SafetensorError("No space left on device")

    contents = read_tree(tmp_path)
    monkeypatch.setattr(safetensors.numpy, "save_file", simulate_full_disk)
    with pytest.raises(OSError, match="No space left"):
        save_model(build_small_model(seed=1), tmp_path / destination, replace=True)
    assert read_tree(tmp_path) == contents
