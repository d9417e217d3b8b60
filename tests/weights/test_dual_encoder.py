"""Small random CLIP and SigLIP models saved by transformers, without a network."""

import json
import shutil
from unittest import mock

import flax.serialization
import huggingface_hub.errors
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from flax.traverse_util import unflatten_dict

from ovsgg_jax.errors import InputError
from ovsgg_jax.weights.dual_encoder import build_image_module
from ovsgg_jax.weights.dual_encoder_conversion import read_dual_encoder_config
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from ovsgg_jax.weights.owlvit import load_owlvit
from tests.unoptimized_jit import unoptimized_jit
from tests.weights.checkpoint_builders import assert_same_params
from tests.weights.transformers_models import (
    IMAGE,
    NAMES,
    UNUSUAL_TEXTS,
    save_clip,
    save_siglip,
    write_bpe_files,
)


def assert_embeddings_match(encoder, expected, texts=NAMES, image=IMAGE, tolerance=1e-5):
    embed_image = unoptimized_jit(build_image_module(encoder.config).apply)
    image_embedding = embed_image({"params": encoder.image_params}, encoder.resize_image(image))
    np.testing.assert_allclose(image_embedding, expected.image_embeds[0], rtol=0, atol=tolerance)
    np.testing.assert_allclose(encoder.embed_texts(texts), expected.text_embeds, rtol=0, atol=tolerance)


def serialize_as_flax(state_dict):
    """Returns the flax_model.msgpack that FlaxCLIPModel of transformers 4 would save."""
    arrays = {}
    for key, tensor in state_dict.items():
        *module_path, name = key.split(".")
        if name == "weight" and module_path[-1] in ("token_embedding", "position_embedding"):
            name = "embedding"
        elif name == "weight" and tensor.ndim == 1:
            name = "scale"
        elif name == "weight":
            name, tensor = "kernel", tensor.permute(*range(2, tensor.ndim), 1, 0)
        arrays[*module_path, name] = tensor.numpy()
    return flax.serialization.msgpack_serialize(unflatten_dict(arrays))


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
def test_clip_matches_transformers(tmp_path, activation):
    reference, tokenizer = save_clip(tmp_path, activation)
    processor = transformers.CLIPImageProcessorPil(size={"height": 32, "width": 32}, do_center_crop=False)
    inputs = {**tokenizer(NAMES, padding=True, return_tensors="pt"), **processor(IMAGE, return_tensors="pt")}
    encoder = load_dual_encoder(tmp_path)
    assert_embeddings_match(encoder, reference(**inputs))
    assert encoder.params["logit_scale"] == reference.logit_scale.item()
    assert [encoder.tokenizer.encode(text).ids for text in UNUSUAL_TEXTS] == tokenizer(
        UNUSUAL_TEXTS
    ).input_ids


def test_siglip_matches_transformers(tmp_path):
    reference, tokenizer = save_siglip(tmp_path)
    token_ids = torch.tensor([encoding.ids for encoding in tokenizer.encode_batch(NAMES)])
    processor = transformers.SiglipImageProcessorPil(size={"height": 30, "width": 30})
    expected = reference(token_ids, **processor(IMAGE, return_tensors="pt"))
    assert_embeddings_match(load_dual_encoder(tmp_path), expected)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("clip", (224, 32, 512, 77, 49408, 512)),
        ("owlvit", (768, 32, 512, 16, 49408, 512)),
        ("siglip", (224, 16, 768, 64, 32000, 768)),
    ],
)
def test_read_dual_encoder_config_fills_in_defaults(tmp_path, model_type, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": None}))
    config = read_dual_encoder_config(tmp_path / "config.json")
    image, text = config.image, config.text
    text_dimensions = text.transformer.embed_dim, text.max_length, text.vocab_size, text.projection_dim
    assert (image.image_size, image.patch_size, *text_dimensions) == expected


def test_read_dual_encoder_config_applies_deprecated_override_to_complete_config(tmp_path):
    fields = transformers.CLIPConfig().to_dict() | {"text_config_dict": {"num_attention_heads": 4}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert read_dual_encoder_config(tmp_path / "config.json").text.transformer.num_heads == 4


@pytest.mark.parametrize("weights_file", ["flax_model.msgpack", "pytorch_model.bin"])
def test_load_dual_encoder_falls_back_without_safetensors(tmp_path, weights_file, monkeypatch):
    save_clip(tmp_path / "saved")
    expected = load_dual_encoder(tmp_path / "saved").params
    hub = shutil.copytree(
        tmp_path / "saved", tmp_path / "hub", ignore=shutil.ignore_patterns("model.*", "tok*")
    )
    state_dict = safetensors.torch.load_file(tmp_path / "saved/model.safetensors")
    if weights_file.endswith(".bin"):
        buffers = {"text_model.embeddings.position_ids": torch.arange(77)[None]}
        torch.save(state_dict | buffers, hub / weights_file)
    else:
        (hub / weights_file).write_bytes(serialize_as_flax(state_dict))
    write_bpe_files(hub)

    def download_file(_, file):
        if not (hub / file).exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError(file, response=mock.MagicMock())
        return hub / file

    with mock.patch("huggingface_hub.hf_hub_download", side_effect=download_file):
        assert_same_params(load_dual_encoder(f"nobody/{weights_file}").params, expected)
    assert_same_params(load_dual_encoder(hub).params, expected)

    # Offline, the Hugging Face Hub cannot report that model.safetensors is absent.
    repository = tmp_path / f"cache/models--offline--{weights_file}"
    shutil.copytree(hub, repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same_params(load_dual_encoder(f"offline/{weights_file}").params, expected)


def test_tokenize_descriptions_truncates_and_keeps_end_token():
    encoder = load_dual_encoder("random-clip")
    complete, truncated = encoder.tokenize_descriptions(["x" * 127, "x" * 500])
    assert complete == truncated == tuple(encoder.tokenizer.encode("x" * 127).ids)


def test_load_owlvit_rejects_clip():
    with pytest.raises(InputError, match="is not an OWL-ViT"):
        load_owlvit("random-clip")
