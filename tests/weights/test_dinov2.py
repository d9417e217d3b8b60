"""DINOv2 against the transformers library, and the conversion cache."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.visual.image_features import Dinov2Features
from ovsgg_jax.weights.conversion_cache import CACHED_PARAMS_FILE
from ovsgg_jax.weights.dinov2 import DINOV2, load_dinov2
from tests.training.runs import have_equal_weights
from tests.weights.transformers_models import IMAGE, randomize_parameters


def save_dinov2(directory, image_size):
    config = transformers.Dinov2Config(
        hidden_size=12,
        mlp_ratio=3,
        num_attention_heads=2,
        num_hidden_layers=2,
        layer_norm_eps=1e-2,
        patch_size=28,
        image_size=image_size,
    )
    model = randomize_parameters(transformers.Dinov2Model(config))
    model.save_pretrained(directory)
    return model


def assert_tokens_match(source, reference_model, tolerance):
    processor = transformers.BitImageProcessorPil(
        size={"height": 224, "width": 224},
        do_center_crop=False,
        image_mean=transformers.image_utils.IMAGENET_DEFAULT_MEAN,
        image_std=transformers.image_utils.IMAGENET_DEFAULT_STD,
    )
    with torch.no_grad():
        expected = reference_model(**processor(IMAGE, return_tensors="pt")).last_hidden_state
    features = Dinov2Features(lambda: load_dinov2(source), np.float32)
    actual = features.encode_batch(features.preprocess_image(IMAGE)[None])
    np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("OVSGG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model_directory(tmp_path, cache_directory):
    save_dinov2(tmp_path / "model", image_size=224)
    return tmp_path / "model"


@pytest.mark.parametrize("image_size", [140, 224, 364])  # The position embeddings are resized to 224.
def test_dinov2_tokens_match_transformers(image_size, tmp_path):
    assert_tokens_match(str(tmp_path), save_dinov2(tmp_path, image_size), tolerance=1e-4)


@pytest.mark.slow
def test_published_dinov2_tokens_match_transformers():
    assert_tokens_match(DINOV2, transformers.Dinov2Model.from_pretrained(DINOV2), tolerance=1e-3)


def test_load_dinov2_memory_maps_cached_conversion(model_directory, monkeypatch):
    converted = load_dinov2(str(model_directory))
    monkeypatch.setattr(safetensors.numpy, "load_file", None)
    cached = load_dinov2(str(model_directory))
    assert (cached.config, cached.checksum) == (converted.config, converted.checksum)
    assert have_equal_weights(cached.params, converted.params)
    for array in jax.tree.leaves(cached.params):
        assert not array.flags.writeable and array.ctypes.data % 64 == 0


def test_load_dinov2_replaces_truncated_conversion(model_directory, cache_directory):
    expected = jax.tree.map(np.copy, load_dinov2(str(model_directory)).params)  # not views of the cache file
    (path,) = cache_directory.rglob(CACHED_PARAMS_FILE)
    content = path.read_bytes()
    path.write_bytes(content[:-100])
    assert have_equal_weights(load_dinov2(str(model_directory)).params, expected)
    assert path.read_bytes() == content


def test_load_dinov2_replaces_conversion_of_changed_weights(model_directory, cache_directory):
    old_checksum = load_dinov2(str(model_directory)).checksum
    tensors = safetensors.numpy.load_file(model_directory / "model.safetensors")
    tensors["layernorm.bias"] += 1
    safetensors.numpy.save_file(tensors, model_directory / "model.safetensors")
    assert load_dinov2(str(model_directory)).checksum != old_checksum
    assert len(list(cache_directory.rglob(CACHED_PARAMS_FILE))) == 1


def test_load_dinov2_tolerates_unwritable_cache(model_directory, cache_directory):
    expected = load_dinov2(str(model_directory))
    shutil.rmtree(cache_directory)
    cache_directory.touch()
    assert load_dinov2(str(model_directory)).checksum == expected.checksum


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "vit"}, "model_type"),
        ({"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ({"num_hidden_layers": 3}, "do not match the model"),
    ],
)
def test_load_dinov2_rejects_unsupported_config(fields, message, model_directory):
    path = model_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    with pytest.raises(InputError, match=message):
        load_dinov2(str(model_directory))


@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors"])
def test_load_dinov2_reports_corrupt_or_missing_file(file_name, model_directory):
    (model_directory / file_name).write_text("corrupt")
    with pytest.raises(InputError, match=file_name):
        load_dinov2(str(model_directory))
    (model_directory / file_name).unlink()
    with pytest.raises(InputError, match=file_name):
        load_dinov2(str(model_directory))


@pytest.mark.parametrize("source", ["", "dinov2", "./missing/directory"])
def test_load_dinov2_rejects_invalid_source(source):
    with pytest.raises(InputError, match=f"neither a directory nor .* such as {DINOV2}"):
        load_dinov2(source)
