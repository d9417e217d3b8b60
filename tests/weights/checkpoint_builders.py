"""Small random models, and checkpoints in the format of the official OvSGTR implementation."""

import argparse
import collections
import json

import jax
import numpy as np
import torch
from flax.traverse_util import flatten_dict

from ovsgg_jax.models.bert import BertConfig
from ovsgg_jax.models.edge_head import EdgeConfig
from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.ovsgtr import OvSGTRConfig, get_ovsgtr_shapes
from ovsgg_jax.models.swin import SwinConfig
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel
from tests.ovsgtr_oracle import ORACLE_DIRECTORY

SMALL_CONFIG = OvSGTRConfig(
    SwinConfig(embed_dim=8, depths=(2, 2, 4, 2), num_heads=(1, 2, 2, 4), window_size=4),
    BertConfig(embed_dim=16, mlp_dim=24, num_heads=2, num_layers=2),
    DetectorConfig(
        embed_dim=64,
        mlp_dim=48,
        num_heads=4,
        num_points=3,
        encoder_layers=2,
        decoder_layers=3,
        num_queries=20,
    ),
    EdgeConfig(mlp_dim=16),
)


def build_small_model(seed=0, **fields):
    rng = np.random.default_rng(seed)
    params = jax.tree.map(
        lambda leaf: rng.standard_normal(leaf.shape, np.float32), get_ovsgtr_shapes(SMALL_CONFIG)
    )
    return OvSGTRModel(SMALL_CONFIG, params, **fields)


def assert_same_params(actual, expected):
    actual, expected = flatten_dict(actual), flatten_dict(expected)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        assert np.array_equal(actual[name], value), name


def get_flat_shapes(params):
    return {name: leaf.shape for name, leaf in flatten_dict(params, sep="/").items()}


def build_constant_tensor(*shape, value=0.0):
    """Returns a broadcast scalar, which occupies four bytes in a checkpoint."""
    return torch.tensor(value).expand(shape)


def build_constant_state_dict(variant):
    """Returns the tensors of `variant`, a key of `ovsgtr_oracle.CONFIGS`, each with a distinct constant."""
    manifest = json.loads((ORACLE_DIRECTORY / f"manifest_{variant}.json").read_text())
    return {
        key: build_constant_tensor(*entry["shape"], value=float(index))
        for index, (key, entry) in enumerate(manifest.items())
    }


def remove_relation_queries(state_dict):
    # In the official keys, "rln" abbreviates "relation".
    patterns = ("rln_embed.", ".relation_cross_attn.", ".norm12.")
    return {
        key: value for key, value in state_dict.items() if not any(pattern in key for pattern in patterns)
    }


def write_checkpoint(path, state_dict, prefix="module."):
    """Saves `state_dict` to `path` as the official training loop does, and returns `path`."""
    checkpoint = {
        "model": collections.OrderedDict((prefix + key, value) for key, value in state_dict.items()),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"betas": (0.9, 0.999)}]},
        "lr_scheduler": {"milestones": collections.Counter([20, 23])},
        "epoch": 11,
        "args": argparse.Namespace(backbone="swin_T_224_1k", sg_ovd_mode=True, max_text_len=2048),
    }
    torch.save(checkpoint, path)
    return path
