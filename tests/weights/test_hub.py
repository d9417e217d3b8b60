"""Resolving model names and directories. The download is mocked, so no test uses the network.

The layout scorer predicts relations from class names and boxes, without pixels. The edge head is OvSGTR's
relation classifier.
"""

import shutil
import sys
from unittest import mock

import pytest

from ovsgg_jax.cli import main
from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr import published
from ovsgg_jax.storage.cache import get_cache_directory
from ovsgg_jax.weights import hub
from ovsgg_jax.weights.folder import load_model, save_model
from tests.weights.checkpoint_builders import (
    assert_same_params,
    build_constant_state_dict,
    build_small_model,
    write_checkpoint,
)


@pytest.fixture(autouse=True)
def mock_download(tmp_path, monkeypatch):
    monkeypatch.setenv("OVSGG_CACHE", str(tmp_path / "cache"))
    with mock.patch("huggingface_hub.hf_hub_download") as download:
        yield download
    shutil.rmtree(tmp_path)


def test_published_model_is_downloaded_and_converted_once(mock_download, tmp_path, monkeypatch):
    mock_download.return_value = str(
        write_checkpoint(tmp_path / "vg.pth", build_constant_state_dict("swint_open"))
    )

    first = hub.resolve_model("ovsgtr-ovdr-swint")
    monkeypatch.setitem(sys.modules, "torch", None)
    second = hub.resolve_model("ovsgtr-ovdr-swint")

    mock_download.assert_called_once_with("JosephZ/OvSGTR", "vg-ovdr-swint.pth")
    assert (tmp_path / "cache/models/v1/ovsgtr-ovdr-swint/params.safetensors").is_file()
    assert second.config == first.config
    assert_same_params(second.params, first.params)


def test_published_model_tolerates_concurrent_conversion(mock_download, monkeypatch):
    model = build_small_model()

    def convert_after_other_process(path):
        save_model(model, get_cache_directory() / "models/v1/ovsgtr-ovr-swinb")
        return model

    mock_download.return_value = "vg.pth"
    monkeypatch.setattr(published, "read_official_checkpoint", convert_after_other_process)
    resolved = hub.resolve_model("ovsgtr-ovr-swinb")
    assert resolved.params is model.params
    assert "riding" in resolved.novel


def test_failed_download_explains_manual_conversion(mock_download):
    mock_download.side_effect = ConnectionError("no route")
    with pytest.raises(InputError) as error:
        hub.resolve_model("ovsgtr-ovd-swinb")
    assert "https://huggingface.co/JosephZ/OvSGTR" in str(error.value)
    directory = get_cache_directory() / "models/v1/ovsgtr-ovd-swinb"
    assert f"`ovsgg convert vg-ovd-swinb.pth --out {directory}`" in str(error.value)
    assert not directory.exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ovsgtr-pretrain-swint", "the authors withdrew .* Use ovsgtr-pretrain-swinb"),
        ("ovsgtr-ovdr", "is not a file, a directory or a published model.*ovsgtr-ovdr-swint"),
        ("", "is not a file, a directory or a published model"),
        ("IDEA-Research/grounding-dino-tiny", "has no edge head"),
    ],
)
def test_resolve_model_rejects_unusable_name_without_download(name, message, mock_download):
    with pytest.raises(InputError, match=message):
        hub.resolve_model(name)
    mock_download.assert_not_called()


def test_published_model_requires_pytorch_before_download(mock_download, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="needs PyTorch"):
        hub.resolve_model("ovsgtr-ovdr-swint")
    mock_download.assert_not_called()


def test_resolve_model_gives_layout_scorer_for_owlvit_directory(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "owlvit"}')
    model = hub.resolve_model(tmp_path)
    assert (model.kind, model.text_encoder) == ("layout", str(tmp_path.resolve()))


def test_resolve_model_finds_model_in_workdir(tmp_path):
    with pytest.raises(InputError, match="contains no model"):
        hub.resolve_model(tmp_path)
    model = build_small_model()
    save_model(model, tmp_path / "model")
    assert_same_params(hub.resolve_model(tmp_path).params, model.params)


@pytest.mark.parametrize("backbone", ["swint", "swinb"])
@pytest.mark.parametrize(
    ("split", "file_prefix", "novel_count"),
    [("closed", "full", 0), ("ovd", "ovd", 45), ("ovr", "ovr", 15), ("ovdr", "ovdr", 60)],
)
def test_convert_downloads_mega_checkpoint(
    mock_download, tmp_path, monkeypatch, backbone, split, file_prefix, novel_count
):
    """The "mega" checkpoints were pre-trained on the MegaSG dataset."""
    mock_download.return_value = "vg.pth"
    monkeypatch.setattr(published, "read_official_checkpoint", lambda _: build_small_model())
    assert main(["convert", f"ovsgtr-{split}-{backbone}-mega", f"--out={tmp_path / 'model'}"]) == 0
    mock_download.assert_called_once_with("JosephZ/OvSGTR", f"vg-{file_prefix}-{backbone}-mega-best.pth")
    assert len(load_model(tmp_path / "model").novel) == novel_count
