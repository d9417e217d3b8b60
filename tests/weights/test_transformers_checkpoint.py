"""Grounding DINO in the transformers format, against that library's outputs."""

import json
import shutil
import sys
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.torch
import torch

from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr.initial_weights import load_initial_ovsgtr_weights
from ovsgg_jax.models.inputs import PaddedImage
from ovsgg_jax.models.ovsgtr import OvSGTR, OvSGTRConfig
from ovsgg_jax.models.swin import SWIN_B, SWIN_T
from ovsgg_jax.weights.hub import resolve_ovsgtr_weights
from ovsgg_jax.weights.transformers_checkpoint import read_grounding_dino_config
from tests.oracles.ovsgtr import weights
from tests.ovsgtr_oracle import ACTIVATION_TOLERANCE, BOX_TOLERANCE, assert_close
from tests.unoptimized_jit import unoptimized_jit
from tests.weights.checkpoint_builders import SMALL_CONFIG, assert_same_params
from tests.weights.transformers_models import build_grounding_dino

SWIN_PREFIX = "model.backbone.conv_encoder.model"


@pytest.fixture(scope="module")
def reference_model():
    return build_grounding_dino()


@pytest.fixture(scope="module")
def checkpoint_directory(reference_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("grounding-dino")
    reference_model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def model(checkpoint_directory):
    return resolve_ovsgtr_weights(checkpoint_directory)


@pytest.fixture
def checkpoint_copy(checkpoint_directory, tmp_path):
    return shutil.copytree(checkpoint_directory, tmp_path / "copy")


def transform_state_dict(directory, transform):
    path = directory / "model.safetensors"
    safetensors.torch.save_file(transform(safetensors.torch.load(path.read_bytes())), path)


@pytest.mark.slow
def test_grounding_dino_matches_transformers(reference_model, checkpoint_directory, model):
    detector = replace(SMALL_CONFIG.detector, relation_queries=0, logit_epsilon=1e-5)
    assert model.config == OvSGTRConfig(SMALL_CONFIG.swin, SMALL_CONFIG.bert, detector)
    params = load_initial_ovsgtr_weights(checkpoint_directory, model.config).params
    pixels, size = weights.image("a", 101, 139), np.array([101, 139])  # a synthetic image; "a" is its seed
    prompt = model.build_prompt(("traffic light", "cat", "skateboarder"), ())
    apply_model = unoptimized_jit(OvSGTR(model.config).apply)
    output = jax.device_get(apply_model({"params": params}, PaddedImage(pixels, size, size), prompt))

    token_ids = model.tokenizer.encode("traffic light. cat. skateboarder.").ids
    indices = torch.tensor(output.selection.indices)[None].long()
    # A token's rank selects its learned content query, so both models must use the same top-k order.
    with mock.patch("torch.topk", return_value=(None, indices)) as topk:
        expected = reference_model(
            pixel_values=torch.from_numpy(weights.normalise(pixels)).permute(2, 0, 1)[None],
            input_ids=torch.tensor([token_ids]),
        )

    valid_tokens = slice(len(token_ids))
    assert_close(output.selection.scores, topk.call_args.args[0][0], ACTIVATION_TOLERANCE)
    assert_close(output.selection.boxes, expected.init_reference_points[0], BOX_TOLERANCE)
    assert_close(output.text[valid_tokens], expected.encoder_last_hidden_state_text[0], ACTIVATION_TOLERANCE)
    assert_close(output.queries.contents, expected.intermediate_hidden_states[0], ACTIVATION_TOLERANCE)
    assert_close(output.queries.boxes[-1], expected.pred_boxes[0], BOX_TOLERANCE)
    logits = output.compute_token_logits(output.queries.contents[-1])
    assert_close(logits[:, valid_tokens], expected.logits[0, :, valid_tokens], ACTIVATION_TOLERANCE)
    assert expected.pred_boxes[0].std(dim=0).min() > 1000 * BOX_TOLERANCE, "similar boxes would hide errors"


@pytest.mark.parametrize("options", [{"save_original_format": False}, {"max_shard_size": "1MB"}])
def test_conversion_is_independent_of_save_options(options, reference_model, model, tmp_path):
    reference_model.save_pretrained(tmp_path, **options)
    assert_same_params(resolve_ovsgtr_weights(tmp_path).params, model.params)


@pytest.mark.parametrize("box_head_prefix", ["bbox_embed.0.", "model.decoder.bbox_embed.0."])
def test_conversion_accepts_transformers_4_keys(box_head_prefix, model, checkpoint_copy):
    """transformers 4, which wrote the published files, stores buffers and omits Swin's last norm."""

    def convert_to_transformers_4(state_dict):
        attention = f"{SWIN_PREFIX}.encoder.layers.0.blocks.0.attention.self"
        assert f"{attention}.query.weight" in state_dict
        buffers = {
            f"{attention}.relative_position_index": torch.zeros(16, 16),
            "model.text_backbone.embeddings.position_ids": torch.arange(512)[None],
        }
        return buffers | {
            key.replace("bbox_embed.0.", box_head_prefix): value
            for key, value in state_dict.items()
            if ".swin." not in key
        }

    transform_state_dict(checkpoint_copy, convert_to_transformers_4)
    assert_same_params(resolve_ovsgtr_weights(checkpoint_copy).params, model.params)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_conversion_upcasts_half_precision(dtype, model, checkpoint_copy):
    transform_state_dict(
        checkpoint_copy,
        lambda tensors: {key: value.to(getattr(torch, dtype)) for key, value in tensors.items()},
    )
    expected = jax.tree.map(lambda leaf: leaf.astype(dtype).astype(np.float32), model.params)
    assert_same_params(resolve_ovsgtr_weights(checkpoint_copy).params, expected)


def test_second_read_does_not_import_transformers(model, checkpoint_copy, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert resolve_ovsgtr_weights(checkpoint_copy).config == model.config


def test_initial_weights_load_from_hub_name(checkpoint_directory, model):
    repository = "IDEA-Research/grounding-dino-tiny"
    with mock.patch(
        "huggingface_hub.hf_hub_download", side_effect=lambda _, file: checkpoint_directory / file
    ) as download:
        initial_weights = load_initial_ovsgtr_weights(repository, SMALL_CONFIG)
    assert {call.args[0] for call in download.call_args_list} == {repository}
    assert not initial_weights.has_trained_edge_head
    assert_same_params(initial_weights.params["detector"], model.params["detector"])


@pytest.mark.parametrize(
    ("backbone_fields", "swin"),
    [
        ({}, SWIN_T),
        ({"embed_dim": 128, "depths": [2, 2, 18, 2], "num_heads": [4, 8, 16, 32], "window_size": 12}, SWIN_B),
    ],
)
def test_read_grounding_dino_config_fills_in_defaults(backbone_fields, swin, tmp_path):
    fields = {"model_type": "grounding-dino", "backbone_config": {"model_type": "swin", **backbone_fields}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    published_config = OvSGTRConfig(swin)
    detector = replace(published_config.detector, relation_queries=0, logit_epsilon=1e-5)
    assert read_grounding_dino_config(tmp_path / "config.json") == replace(
        published_config, detector=detector
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "detr"}, "model_type"),
        ({"activation_function": "gelu"}, "activation_function"),
        ({"decoder_bbox_embed_share": False}, "decoder_bbox_embed_share"),
        ({"decoder_attention_heads": 2}, "must equal decoder_attention_heads=2"),
        ({"text_config": {"vocab_size": 21128}}, "text_config.vocab_size"),
    ],
)
def test_conversion_rejects_unsupported_config(changes, message, checkpoint_copy):
    path = checkpoint_copy / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        resolve_ovsgtr_weights(checkpoint_copy)


def test_conversion_reports_name_of_truncated_file(checkpoint_copy):
    path = checkpoint_copy / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"model\.safetensors is corrupt"):
        resolve_ovsgtr_weights(checkpoint_copy)
