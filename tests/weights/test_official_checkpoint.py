"""Reading the .pth files of the official OvSGTR and Grounding DINO implementations.

The edge head is OvSGTR's relation classifier. In checkpoint keys, "rln" abbreviates "relation". The variant
"swint_open" has a Swin-T backbone and an open vocabulary.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ovsgg_jax.cli import main
from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr.initial_weights import load_initial_ovsgtr_weights
from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.ovsgtr import OvSGTRConfig, get_ovsgtr_shapes
from ovsgg_jax.weights.folder import load_model
from ovsgg_jax.weights.hub import resolve_model
from tests import ovsgtr_oracle as oracle
from tests.oracles.ovsgtr import weights
from tests.weights.checkpoint_builders import (
    assert_same_params,
    build_constant_state_dict,
    build_constant_tensor,
    get_flat_shapes,
    remove_relation_queries,
    write_checkpoint,
)


@pytest.fixture
def large_file_directory(tmp_path):
    """Deleted after the test, since pytest may retain `tmp_path`."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def get_convert_error(checkpoint_path, capsys):
    """Asserts that `ovsgg convert` fails without writing anything, and returns its stderr."""
    output_directory = checkpoint_path.with_name("converted")
    assert main(["convert", str(checkpoint_path), "--out", str(output_directory)]) == 2
    assert not output_directory.exists()
    message = capsys.readouterr().err
    assert str(checkpoint_path) in message
    return message


def build_grounding_dino_state_dict():
    state_dict = remove_relation_queries(build_constant_state_dict("swint_open"))
    return {key: value for key, value in state_dict.items() if not key.startswith("rln_")}


@pytest.mark.slow
def test_convert_preserves_every_value(large_file_directory, capsys):
    state_dict = weights.state_dict("swint_open")
    # Keys that share an array must share a tensor too.
    tensors_by_id = {id(value): torch.from_numpy(value) for value in state_dict.values()}
    tensors = {key: tensors_by_id[id(value)] for key, value in state_dict.items()}
    path = write_checkpoint(large_file_directory / "vg.pth", tensors)

    assert main(["convert", str(path), "--out", str(large_file_directory / "model")]) == 0

    assert "Swin-T, text head, 1 relation query" in capsys.readouterr().out
    model = load_model(large_file_directory / "model")
    assert model.config == oracle.CONFIGS["swint_open"]
    assert_same_params(model.params, oracle.convert_variant(state_dict, "swint_open"))


@pytest.mark.parametrize("variant", oracle.CONFIGS)
def test_infer_config_detects_variant(variant, tmp_path):
    model = resolve_model(
        write_checkpoint(tmp_path / "vg.pth", build_constant_state_dict(variant), prefix="")
    )
    assert model.config == oracle.CONFIGS[variant]
    assert get_flat_shapes(model.params) == get_flat_shapes(get_ovsgtr_shapes(model.config))


@pytest.mark.parametrize("count", [0, 5])
def test_infer_config_detects_relation_query_count(count, tmp_path):
    state_dict = build_constant_state_dict("swint_open")
    if count:
        queries = build_constant_tensor(count, 512)
        state_dict["rln_embed.weight"] = state_dict["transformer.decoder.rln_embed.weight"] = queries
    else:
        state_dict = remove_relation_queries(state_dict)
        state_dict["rln_proj.layers.0.weight"] = build_constant_tensor(2048, 512)
    model = resolve_model(write_checkpoint(tmp_path / "vg.pth", state_dict))
    assert model.config == OvSGTRConfig(detector=DetectorConfig(relation_queries=count))


@pytest.mark.parametrize("has_label_embedding", [True, False])
def test_initial_weights_load_from_official_grounding_dino(has_label_embedding, tmp_path):
    state_dict, config = build_grounding_dino_state_dict(), OvSGTRConfig()
    if not has_label_embedding:
        del state_dict["label_enc.weight"]
    path = tmp_path / "groundingdino_swint_ogc.pth"
    torch.save({"model": {f"module.{key}": value for key, value in state_dict.items()}}, path)

    initial_weights = load_initial_ovsgtr_weights(path, config)

    params = initial_weights.params
    omitted_patterns = ("edge_head/", "/relation_", *(() if has_label_embedding else ("label_embedding/",)))
    assert get_flat_shapes(params) == {
        name: shape
        for name, shape in get_flat_shapes(get_ovsgtr_shapes(config)).items()
        if not any(pattern in name for pattern in omitted_patterns)
    }
    assert not initial_weights.has_trained_edge_head
    np.testing.assert_array_equal(params["object_projection"]["bias"], state_dict["feat_map.bias"])
    assert_same_params(params["predicate_projection"], params["object_projection"])


def test_convert_rejects_standalone_grounding_dino(tmp_path, capsys):
    path = write_checkpoint(tmp_path / "dino.pth", build_grounding_dino_state_dict())
    assert "standalone Grounding DINO, which has no edge head" in get_convert_error(path, capsys)


def test_convert_reports_all_tensor_errors_together(tmp_path, capsys):
    state_dict = build_constant_state_dict("swint_open")
    del state_dict["feat_map.bias"], state_dict["transformer.decoder.layers.4.norm3.weight"]
    state_dict["mask_head.weight"] = build_constant_tensor(3)
    state_dict["transformer.level_embed"] = build_constant_tensor(5, 256)
    state_dict["transformer.decoder.layers.2.ca_text.in_proj_bias"] = build_constant_tensor(767)
    state_dict["input_proj.3.0.weight"] = build_constant_tensor(256)

    message = get_convert_error(write_checkpoint(tmp_path / "vg.pth", state_dict), capsys)

    assert message.splitlines()[1:] == [
        "  2 missing: transformer.decoder.layers.4.norm3.weight, feat_map.bias",
        "  1 unexpected: mask_head.weight",
        "  3 with the wrong shape: transformer.decoder.layers.2.ca_text.in_proj_bias [767], "
        "input_proj.3.0.weight [256], transformer.level_embed [5, 256]",
    ]


class CreateFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("is_archive", [True, False])
def test_convert_never_executes_pickled_code(is_archive, tmp_path, capsys):
    path, marker = tmp_path / "vg.pth", tmp_path / "executed"
    checkpoint = {"model": {"weight": build_constant_tensor(1)}, "args": CreateFileOnUnpickle(marker)}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=is_archive)

    assert "tensors and primitive values" in get_convert_error(path, capsys)
    assert not marker.exists()

    torch.load(path, weights_only=False)
    assert marker.exists(), "an unsafe load must create the marker, or this test checks nothing"


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
def test_convert_rejects_truncated_checkpoint(fraction, tmp_path, capsys):
    path = write_checkpoint(tmp_path / "vg.pth", {"weight": torch.ones(10_000)})
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert "incomplete" in get_convert_error(path, capsys)


@pytest.mark.parametrize("text", ["<!DOCTYPE html>", "version https://git-lfs.github.com/spec/v1\n"])
def test_convert_rejects_failed_download(text, tmp_path, capsys):
    (tmp_path / "vg.pth").write_text(text)
    assert "download it again" in get_convert_error(tmp_path / "vg.pth", capsys)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1, 2], "contains no state dict"),
        ({"model": {}}, "contains no state dict"),
        ({"epoch": 3}, "contains no state dict"),
        ({"conv1.weight": build_constant_tensor(3)}, "has no Swin backbone"),
        (
            {"backbone.0.patch_embed.proj.weight": build_constant_tensor(192, 3, 4, 4)},
            "other than Swin-T and Swin-B",
        ),
    ],
)
def test_convert_rejects_unrelated_pytorch_file(content, message, tmp_path, capsys):
    torch.save(content, tmp_path / "other.pth")
    assert message in get_convert_error(tmp_path / "other.pth", capsys)


@pytest.mark.parametrize("version", [None, "2.5.1"])
def test_import_torch_rejects_missing_or_unsafe_version(version, tmp_path, monkeypatch):
    (tmp_path / "vg.pth").touch()
    if version:
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    else:
        monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"pip install 'torch>=2\.6'"):
        resolve_model(tmp_path / "vg.pth")
