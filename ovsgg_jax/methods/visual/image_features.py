"""Runs the visual scorer's frozen image encoder, DINOv2, whose tokens are that model's image features."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from ovsgg_jax.compilation import lazy_jit
from ovsgg_jax.models.dinov2 import Dinov2
from ovsgg_jax.models.layers import Params
from ovsgg_jax.ops.devices import replicate_on_devices
from ovsgg_jax.weights.dinov2 import Dinov2Encoder


class Dinov2Features:
    """DINOv2 as a `ScorerImageEncoder`. Its weights load on first use, since a graph may have no image.

    Args:
        load_encoder: Returns the pretrained encoder.
        dtype: The dtype of the matrix multiplications.
    """

    def __init__(self, load_encoder: Callable[[], Dinov2Encoder], dtype: DTypeLike) -> None:
        self._load_encoder = functools.cache(load_encoder)
        self._dtype = dtype

    @property
    def image_size(self) -> int:
        return self._load_encoder().config.image_size

    def preprocess_image(self, image: PIL.Image.Image) -> UInt8[np.ndarray, "size size 3"]:
        return self._load_encoder().resize_image(image)

    @functools.cached_property
    def encode_batch(self) -> Partial:
        encoder = self._load_encoder()
        run_network = functools.partial(_run_dinov2, Dinov2(encoder.config, self._dtype))
        return Partial(run_network, replicate_on_devices(encoder.params))


@lazy_jit(static_argnums=[0], prefers_eigen=True)
def _run_dinov2(
    network: Dinov2, params: Params, pixels: UInt8[Array, "batch size size 3"]
) -> Float[Array, "batch 1+patches dim"]:
    return jnp.asarray(jax.vmap(functools.partial(network.apply, {"params": params}))(pixels))
