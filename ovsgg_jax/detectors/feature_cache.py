"""The disk cache of frozen encoders' outputs, so that each image is encoded only once."""

import operator
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jaxtyping import UInt8

from ovsgg_jax.datasets.targets import stack_trees
from ovsgg_jax.models.owlvit import OwlViTOutput
from ovsgg_jax.storage.cache import ArrayCache, get_cache_directory
from ovsgg_jax.storage.hashing import hash_bytes

_PROPOSALS_VERSION = 1  # Increase it whenever the same weights and pixels would give other proposals.


def get_feature_cache_directory() -> Path:
    """Returns the directory of all cached features."""
    return get_cache_directory() / "features"


def compute_content_key(content: bytes | memoryview) -> str:
    """Returns a cache key for `content`, so that a moved image is a hit and an edited one is a miss."""
    content_hash = hash_bytes(content)
    return f"{content_hash[:2]}/{content_hash}"


def get_or_compute_proposals(
    model_key: str, pixels: UInt8[np.ndarray, "batch size size 3"], compute_batch: Callable[[], OwlViTOutput]
) -> OwlViTOutput:
    """Returns OWL-ViT's outputs for a batch as NumPy arrays, with one cache entry for each image.

    Args:
        model_key: Identifies the weights and the precision.
        pixels: The resized images.
        compute_batch: Runs the model on `pixels`. On any miss, the full batch runs, because a smaller one
            would need another compilation.
    """
    cache = ArrayCache(get_feature_cache_directory() / f"v{_PROPOSALS_VERSION}-{model_key}")
    keys = [compute_content_key(np.ascontiguousarray(image).data) for image in pixels]
    entries = [cache.load(key) for key in keys]
    if all(entries):
        return OwlViTOutput(**stack_trees(entries))
    batch = jax.device_get(compute_batch())
    for index, (key, entry) in enumerate(zip(keys, entries, strict=True)):
        if not entry:
            cache.save(key, vars(jax.tree.map(operator.itemgetter(index), batch)))
    return batch
