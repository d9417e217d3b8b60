"""The host-side work of batched prediction: decoding, resizing, transfers and building the graphs."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.speed.settings import ImageSize
from benchmarks.speed.workloads.predictor import build_prediction_workload
from ovsgg_jax.detectors.grounding_dino import GroundingDinoDetector
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.inference import scorer_predictor
from ovsgg_jax.methods.ovsgtr import predictor as ovsgtr_predictor
from ovsgg_jax.methods.visual import image_features

_NETWORK_FUNCTIONS = (
    (GroundingDinoDetector, "run_batch"),
    (OwlViTDetector, "run_batch"),
    (image_features, "_run_dinov2"),
)
_RANKING_FUNCTIONS = (ovsgtr_predictor, "rank_batch_relations"), (scorer_predictor, "_rank_batch_relations")


def build_host_workload(
    model_directory: Path,
    image_directory: Path,
    class_count: int,
    resized_size: ImageSize | None,
    batch_size: int,
) -> Callable[[], tuple[float, float]]:
    """Returns the prediction workload, with the device's output for the first batch reused for all.

    It returns the CPU seconds of the calling thread, and those of all other threads.
    `build_prediction_workload` documents the parameters.
    """
    for patch_target, function_name in _NETWORK_FUNCTIONS:
        _reuse_first_result(patch_target, function_name, lambda result: result)
    copy_arrays = jax.jit(lambda result: jax.tree.map(jnp.copy, result))
    for patch_target, function_name in _RANKING_FUNCTIONS:
        # The result is copied, because JAX would not transfer the same array twice.
        _reuse_first_result(patch_target, function_name, copy_arrays)
    predict_images = build_prediction_workload(
        model_directory, "auto", image_directory, class_count, resized_size, batch_size
    )
    predict_images()

    def run_workload() -> tuple[float, float]:
        thread_start, process_start = time.thread_time(), time.process_time()
        predict_images()
        thread_seconds = time.thread_time() - thread_start
        return thread_seconds, time.process_time() - process_start - thread_seconds

    return run_workload


def _reuse_first_result(patch_target: Any, function_name: str, transform: Callable[[Any], Any]) -> None:
    """Patches the function `function_name` of `patch_target` to return `transform` of its first result."""
    function = getattr(patch_target, function_name)
    results: list[Any] = []

    def get_result(*arguments: Any) -> Any:
        if not results:
            results.append(function(*arguments))
        return transform(results[0])

    mock.patch.object(patch_target, function_name, get_result).start()
