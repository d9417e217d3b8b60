"""Loads DINOv2 from the Hugging Face hub or a directory, as a frozen image encoder."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import PIL.Image
import pydantic
from jaxtyping import Float, UInt8

from ovsgg_jax.models.clip import ImageEncoderConfig, TransformerConfig
from ovsgg_jax.models.dinov2 import Dinov2
from ovsgg_jax.models.layers import Params, gelu
from ovsgg_jax.storage.hashing import compute_checksum
from ovsgg_jax.weights.conversion import (
    KeyMap,
    StateDict,
    TensorSource,
    convert_state_dict,
    map_dense,
    map_norm,
    map_patch_convolution,
    merge_key_maps,
)
from ovsgg_jax.weights.conversion_cache import load_converted_model
from ovsgg_jax.weights.dual_encoder_random import RANDOM_OWLVIT, build_random_params
from ovsgg_jax.weights.transformers_config import read_transformers_config

DINOV2 = "facebook/dinov2-small"
_IMAGE_SIZE = 224
_RANDOM_CONFIG = ImageEncoderConfig(TransformerConfig(32, 64, 2, 1, gelu), image_size=64, patch_size=8)
_BICUBIC_COEFFICIENT = -0.75  # PyTorch's. `jax.image.resize` uses -0.5.


class _Dinov2Schema(pydantic.BaseModel):
    model_type: Literal["dinov2"]
    hidden_act: Literal["gelu"]
    use_swiglu_ffn: Literal[False]
    hidden_size: int
    mlp_ratio: int
    num_attention_heads: int
    num_hidden_layers: int
    layer_norm_eps: float
    patch_size: int


@dataclasses.dataclass(frozen=True, eq=False)
class Dinov2Encoder:
    """A pretrained DINOv2. `params` are read-only NumPy arrays."""

    config: ImageEncoderConfig
    params: Params = dataclasses.field(repr=False)

    def resize_image(self, image: PIL.Image.Image) -> UInt8[np.ndarray, "size size 3"]:
        """Resizes the RGB `image` to a square without cropping, so that normalized coordinates stay valid."""
        size = self.config.image_size
        return np.asarray(image.resize((size, size), PIL.Image.Resampling.BICUBIC))

    @functools.cached_property
    def checksum(self) -> str:
        """A checksum of the weights, without the position embeddings, whose rounding varies by machine."""
        return compute_checksum(jax.tree.leaves(self.params["transformer"]))


def load_dinov2(source: str = DINOV2) -> Dinov2Encoder:
    """Loads the DINOv2 at `source`: a hub name, a directory, or "random" for small seeded weights."""
    if source == RANDOM_OWLVIT:
        return Dinov2Encoder(_RANDOM_CONFIG, build_random_params(_get_param_shapes(_RANDOM_CONFIG)))

    def convert(state_dict: StateDict, config: ImageEncoderConfig) -> Params:
        key_map, shapes = _build_key_map(config), _get_param_shapes(config)
        return convert_state_dict(state_dict, key_map, shapes, r"embeddings\.mask_token", source, copy=False)

    config, params, _ = load_converted_model(source, DINOV2, _read_config, convert)
    return Dinov2Encoder(config, params)


def _read_config(path: Path) -> ImageEncoderConfig:
    fields = read_transformers_config(path, _Dinov2Schema)
    transformer = TransformerConfig(
        embed_dim=fields.hidden_size,
        mlp_dim=fields.hidden_size * fields.mlp_ratio,
        num_heads=fields.num_attention_heads,
        num_layers=fields.num_hidden_layers,
        activation=gelu,
        epsilon=fields.layer_norm_eps,
    )
    return ImageEncoderConfig(transformer, _IMAGE_SIZE, fields.patch_size)


def _get_param_shapes(config: ImageEncoderConfig) -> Params:
    pixels = jax.ShapeDtypeStruct((config.image_size, config.image_size, 3), np.uint8)
    return jax.eval_shape(lambda pixels: Dinov2(config).init(jax.random.key(0), pixels), pixels)["params"]


def _build_key_map(config: ImageEncoderConfig) -> KeyMap:
    resize_position_embeddings = functools.partial(_resize_position_embeddings, grid_size=config.grid_size)
    key_maps = [
        map_patch_convolution("patch_embed", "embeddings.patch_embeddings.projection"),
        {"class_token": TensorSource(("embeddings.cls_token",), lambda token: token[0])},
        # "positions" is the parameter name of the learned position embeddings.
        {"positions": TensorSource(("embeddings.position_embeddings",), resize_position_embeddings)},
        map_norm("transformer/norm", "layernorm"),
    ]
    for index in range(config.transformer.num_layers):
        target, source = f"transformer/block_{index}", f"encoder.layer.{index}"
        key_maps += [
            map_norm(f"{target}/attention_norm", f"{source}.norm1"),
            *(
                map_dense(f"{target}/attention/{projection}", f"{source}.attention.attention.{projection}")
                for projection in ("query", "key", "value")
            ),
            _map_scaled_dense(
                f"{target}/attention/out", f"{source}.attention.output.dense", f"{source}.layer_scale1"
            ),
            map_norm(f"{target}/mlp_norm", f"{source}.norm2"),
            map_dense(f"{target}/mlp/layer_0", f"{source}.mlp.fc1"),
            _map_scaled_dense(f"{target}/mlp/layer_1", f"{source}.mlp.fc2", f"{source}.layer_scale2"),
        ]
    return merge_key_maps(*key_maps)


def _map_scaled_dense(target: str, source: str, layer_scale: str) -> KeyMap:
    """Maps the linear layer `source`, followed by the LayerScale `layer_scale`, to one dense layer."""
    return {
        f"{target}/{target_name}": TensorSource(
            (f"{source}.{source_name}", f"{layer_scale}.lambda1"), lambda tensor, scale: tensor.T * scale
        )
        for target_name, source_name in (("kernel", "weight"), ("bias", "bias"))
    }


def _resize_position_embeddings(
    embeddings: Float[np.ndarray, "1 1+source_patches dim"], grid_size: int
) -> Float[np.ndarray, "1+patches dim"]:
    """Resizes the patches' position embeddings to `grid_size`, with PyTorch's bicubic interpolation."""
    source_size = math.isqrt(embeddings.shape[1] - 1)
    centers = (np.arange(grid_size)[:, None] + 0.5) * source_size / grid_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    distances, a = np.abs(taps - centers), _BICUBIC_COEFFICIENT
    tap_weights = np.where(
        distances <= 1,
        np.polyval([a + 2, -(a + 3), 0, 1], distances),
        np.polyval([a, -5 * a, 8 * a, -4 * a], distances),
    )
    weights = np.einsum("ot,ots->os", tap_weights, np.eye(source_size)[taps.clip(0, source_size - 1)])
    grid = embeddings[0, 1:].reshape(source_size, source_size, -1)
    resized = np.einsum("yi,xj,ijd->yxd", weights, weights, grid, optimize=True)
    return np.concatenate([embeddings[0, :1], resized.reshape(grid_size**2, -1)])
