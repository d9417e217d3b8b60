"""Inputs to the roofline time: a workload's matmul FLOPs, and the device's throughput on a large matmul."""

import os
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.flops import count_matmul_flops
from benchmarks.speed.settings import ClassCounts, ImageSize, build_object_classes
from ovsgg_jax.detectors.detections import MAX_DETECTIONS
from ovsgg_jax.graphs import VG150_PREDICATES
from ovsgg_jax.methods.ovsgtr.model_sizes import MODEL_SIZES
from ovsgg_jax.models.dinov2 import Dinov2
from ovsgg_jax.models.inputs import PaddedImage
from ovsgg_jax.models.ovsgtr import OvSGTR, get_ovsgtr_shapes
from ovsgg_jax.weights.dinov2 import load_dinov2
from ovsgg_jax.weights.dual_encoder import build_image_module
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel


def describe_device() -> tuple[str, str]:
    """Returns the platform and a description of the only device, and exits if there are several."""
    platform, devices = jax.default_backend(), jax.local_devices()
    if len(devices) > 1:
        raise SystemExit(
            f"JAX found {len(devices)} devices, but the baselines use one; "
            "select it with, for example, CUDA_VISIBLE_DEVICES=0"
        )
    device_name = f"{os.cpu_count()} CPU cores" if platform == "cpu" else devices[0].device_kind
    return platform, f"{device_name}, jax {jax.__version__}"


def measure_matmul_throughput(dtype: str) -> float:
    """Returns the FLOP/s of the fastest of 60 large square matmuls in `dtype`."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    square_matrix = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    seconds = min(timeit.repeat(lambda: square_matrix(matrix).block_until_ready(), number=1, repeat=60))
    return 2 * size**3 / seconds


def count_ovsgtr_flops(
    backbone: str, image_size: ImageSize, class_counts: ClassCounts
) -> tuple[int, int, int]:
    """Returns the FLOPs of OvSGTR's `backbone`, detector and relation classifier on one image.

    The image has the size `image_size`. BERT is excluded, because it runs once for the vocabulary of
    `class_counts` classes.
    """
    config, (object_count, predicate_count) = MODEL_SIZES[backbone], class_counts
    vocabulary = build_object_classes(object_count), VG150_PREDICATES[:predicate_count]
    model, shapes = OvSGTR(config), get_ovsgtr_shapes(config)
    image = PaddedImage(jnp.zeros((*image_size, 3), np.uint8), jnp.array(image_size), jnp.array(image_size))
    prompt = jax.eval_shape(lambda params: OvSGTRModel(config, params).build_prompt(*vocabulary), shapes)

    def compute_edge_logits(params: Any, text_features: jax.Array) -> jax.Array:
        edge_head = model.bind({"params": params}).edge_head
        nodes = jnp.zeros((MAX_DETECTIONS, text_features.shape[1]))
        labels = jnp.zeros(MAX_DETECTIONS, int)
        features = edge_head.compute_features(nodes[:, None], nodes, nodes[:1])
        return edge_head.compute_logits(features, text_features, labels[:, None], labels)

    backbone_flops = count_flops(
        lambda params: model.bind({"params": params}).extract_features(image), shapes
    )
    model_flops = count_flops(
        lambda params, prompt: model.apply({"params": params}, image, prompt), shapes, prompt
    )
    text_features = jnp.zeros((len(prompt.positions), config.detector.embed_dim))
    edge_head_flops = count_flops(compute_edge_logits, shapes, text_features)
    return backbone_flops, model_flops - backbone_flops, edge_head_flops


def count_image_encoder_flops(model_directory: Path) -> int:
    """Returns the FLOPs of the image encoder in `model_directory` on one image."""
    encoder = load_dual_encoder(model_directory)
    size = encoder.config.image.image_size
    pixels = np.zeros((size, size, 3), np.uint8)
    return count_flops(build_image_module(encoder.config).apply, {"params": encoder.image_params}, pixels)


def count_dinov2_flops(model_directory: Path) -> int:
    """Returns the FLOPs of the DINOv2 in `model_directory` on one image."""
    encoder = load_dinov2(str(model_directory))
    pixels = np.zeros((encoder.config.image_size, encoder.config.image_size, 3), np.uint8)
    return count_flops(Dinov2(encoder.config).apply, {"params": encoder.params}, pixels)


def count_flops(function: Callable[..., Any], *arguments: Any) -> int:
    """Returns the matmul and convolution FLOPs of `function(*arguments)`."""
    return count_matmul_flops(jax.make_jaxpr(function)(*arguments).jaxpr).total()
