"""The disk cache of the image encoder's tokens, which training and validation share."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, UInt8

from ovsgg_jax.detectors.feature_cache import compute_content_key, get_feature_cache_directory
from ovsgg_jax.methods.visual.image_features import Dinov2Features
from ovsgg_jax.storage.cache import ArrayCache
from ovsgg_jax.weights.dinov2 import Dinov2Encoder


class CachedDinov2Features(Dinov2Features):
    """DINOv2 with its tokens cached in float16. It runs on the host, so it cannot be exported.

    Args:
        load_encoder: Returns the pretrained encoder.
    """

    def __init__(self, load_encoder: Callable[[], Dinov2Encoder]) -> None:
        super().__init__(load_encoder, np.float32)
        self._uncached_features = Dinov2Features(self._load_encoder, np.float32)

    @functools.cached_property
    def encode_batch(self) -> Partial:
        return Partial(lambda batch: np.array(list(map(self.encode_image, np.asarray(batch))), np.float32))

    def encode_image(self, pixels: UInt8[np.ndarray, "size size 3"]) -> Float[np.ndarray, "1+patches dim"]:
        """Returns the float16 tokens of `pixels`, a result of `preprocess_image`."""

        def compute_tokens() -> np.ndarray:
            with jax.default_matmul_precision("highest"):  # All devices share the cache.
                return np.asarray(self._uncached_features.encode_batch(pixels[None]))[0].astype(np.float16)

        cache = ArrayCache(get_feature_cache_directory() / f"dinov2-{self._load_encoder().checksum}")
        return cache.get_or_compute(compute_content_key(pixels.tobytes()), compute_tokens, "tokens")
