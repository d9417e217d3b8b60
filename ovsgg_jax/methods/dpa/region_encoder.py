"""Embeds an image and each of its boxes with a frozen dual encoder."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from ovsgg_jax.detectors.base import run_on_image
from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.detectors.feature_cache import compute_content_key, get_feature_cache_directory
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.detectors.owlvit_output import OwlViTDetectorOutput, OwlViTPrompt
from ovsgg_jax.export.runtime.geometry import convert_to_pixel_box
from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.matching import find_nearest_queries
from ovsgg_jax.models.owlvit import OwlViTConfig
from ovsgg_jax.storage.cache import ArrayCache
from ovsgg_jax.weights.dual_encoder import DualEncoder, build_image_module

_CACHE_VERSION = 1  # Increase it whenever the same weights, pixels and boxes would give other embeddings.
_CPU_PATCHES_PER_BATCH = 256
_ACCELERATOR_CROPS_PER_BATCH = 16

RegionEmbeddings = Float[np.ndarray, "1+valid_detections embed_dim"]


class RegionEncoder:
    """Embeds regions. CLIP and SigLIP encode a resized crop of each box; OWL-ViT encodes the image once.

    Args:
        source: The name or directory that `encoder` was loaded from.
        encoder: The frozen dual encoder.
        dtype: The dtype of the image encoder's matrix multiplications.
        cache_features: Whether to cache the embeddings on disk.

    Attributes:
        detector: The encoder as a detector if it is an OWL-ViT, or else None.
    """

    def __init__(self, source: str, encoder: DualEncoder, dtype: DTypeLike, cache_features: bool) -> None:
        self._encoder = encoder
        self._dtype = dtype
        self._cache_features = cache_features
        is_owlvit = isinstance(encoder.config, OwlViTConfig)
        self.detector = OwlViTDetector(source, dtype, encoder=encoder) if is_owlvit else None

    def embed_regions(
        self,
        image: PIL.Image.Image,
        detections: Detections,
        objects: tuple[str, ...],
        detector_output: OwlViTDetectorOutput | None = None,
    ) -> RegionEmbeddings:
        """Returns the embedding of the full image, followed by that of each valid detection.

        Args:
            image: The RGB image.
            detections: NumPy arrays, with the valid detections first.
            objects: The object classes that `detections` indexes.
            detector_output: The output of `self.detector` for `image`, if it has already run.
        """
        compute_embeddings = functools.partial(
            self._compute_embeddings, image, detections, objects, detector_output
        )
        if not self._cache_features:
            return compute_embeddings()
        model_key = f"{self._encoder.full_checksum}-{jnp.dtype(self._dtype).name}"
        cache = ArrayCache(get_feature_cache_directory() / f"regions-v{_CACHE_VERSION}-{model_key}")
        return cache.get_or_compute(self._compute_cache_key(image, detections, objects), compute_embeddings)

    def build_export_function(self) -> tuple[int, Partial]:
        """Returns the side length of a crop in pixels, and a traceable function that embeds one crop."""
        config = self._encoder.config
        network = build_image_module(config, self._dtype)

        def embed_crop(params: Params, crop: UInt8[Array, "size size 3"]) -> Float[Array, "embed_dim"]:
            return _apply_image_encoder(network, params, crop[None])[0]

        return config.image.image_size, Partial(embed_crop, self._encoder.image_params)

    @functools.cached_property
    def _device_params(self) -> Params:
        return jax.device_put(self._encoder.image_params)

    def _compute_cache_key(
        self, image: PIL.Image.Image, detections: Detections, objects: tuple[str, ...]
    ) -> str:
        valid_mask = detections.valid_mask
        class_indices: Iterable[Any] = detections.class_indices[valid_mask] if self.detector else []
        names = [normalize_name(objects[index]) for index in class_indices]  # OWL-ViT matches by class too.
        boxes = detections.boxes_xyxy[valid_mask]
        return compute_content_key(image.tobytes() + boxes.tobytes() + ascii((image.size, names)).encode())

    def _compute_embeddings(
        self,
        image: PIL.Image.Image,
        detections: Detections,
        objects: tuple[str, ...],
        detector_output: OwlViTDetectorOutput | None,
    ) -> RegionEmbeddings:
        with jax.default_matmul_precision("highest"):  # Training and prediction share the cache.
            if self.detector is None:
                boxes = np.asarray(detections.boxes_xyxy)[detections.valid_mask]
                crops = [image.crop(convert_to_pixel_box(box, image.height, image.width)) for box in boxes]
                return self._embed_crops([image, *crops])
            prompt = self.detector.encode_classes(objects)
            output = detector_output or run_on_image(self.detector, image, prompt)
            embeddings = gather_region_embeddings(output, prompt, detections)
            return np.asarray(embeddings)[: 1 + int(detections.valid_mask.sum())]

    def _embed_crops(self, crops: Sequence[PIL.Image.Image]) -> Float[np.ndarray, "crops embed_dim"]:
        config, is_cpu = self._encoder.config, jax.default_backend() == "cpu"
        cpu_batch_size = max(_CPU_PATCHES_PER_BATCH // config.image.grid_size**2, 1)
        batch_size = cpu_batch_size if is_cpu else _ACCELERATOR_CROPS_PER_BATCH
        network, embeddings = build_image_module(config, self._dtype), []
        for batch in itertools.batched(crops, batch_size):
            pixels = np.stack([self._encoder.resize_image(crop) for crop in batch])
            # Padding costs time on a CPU, so there a partial last batch runs two crops at a time.
            call_batch_size = 2 if is_cpu and len(batch) < batch_size else batch_size
            call_inputs = np.resize(
                pixels, (math.ceil(len(batch) / call_batch_size), call_batch_size, *pixels.shape[1:])
            )
            embeddings += [
                _apply_image_encoder(network, self._device_params, inputs) for inputs in call_inputs
            ]
        return np.concatenate(embeddings)[: len(crops)]


@jax.jit
def gather_region_embeddings(
    output: OwlViTDetectorOutput, prompt: OwlViTPrompt, detections: Detections
) -> Float[Array, "1+detections embed_dim"]:
    """Returns the class embeddings of the patches that match the full image and each of `detections`.

    OWL-ViT has no trained image-level embedding, so the proposal closest to the full image replaces it.

    Args:
        output: The detector's output for one image.
        prompt: The object classes that the labels of `detections` index.
        detections: The boxes to embed.
    """
    proposals = output.proposals
    full_image_box = jnp.array([[0.5, 0.5, 1, 1]])
    image_patch = find_nearest_queries(jnp.zeros_like(proposals.shift), proposals.boxes, full_image_box)
    return proposals.embeddings[jnp.concatenate([image_patch, output.match_patches(prompt, detections)])]


@functools.partial(jax.jit, static_argnames="network")
def _apply_image_encoder(
    network: nn.Module, params: Params, pixels: UInt8[Array, "crops size size 3"]
) -> Float[Array, "crops embed_dim"]:
    return jax.vmap(functools.partial(network.apply, {"params": params}))(pixels)  # type: ignore[return-value]
