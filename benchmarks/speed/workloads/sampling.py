"""Deformable sampling of one encoder layer at 600x1000: each image token samples near its own position."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers.models.grounding_dino.modeling_grounding_dino import MultiScaleDeformableAttention

from benchmarks.speed.workloads.pytorch import ExecutionMode, prepare_model, use_mode
from ovsgg_jax.ops.chunks import map_rows
from ovsgg_jax.ops.deformable import FORMS as SAMPLING_IMPLEMENTATIONS

_LEVEL_SHAPES = ((75, 125), (38, 63), (19, 32), (10, 16))
_HEAD_COUNT, _HEAD_DIM, _POINTS_PER_LEVEL = 8, 32, 4
# The (width, height) of each sampling point's level.
_POINT_LEVEL_SIZES = np.repeat(_LEVEL_SHAPES, _POINTS_PER_LEVEL, axis=0)[:, ::-1].astype(np.float32)


def build_jax_workload(
    implementation: str, dtype: str, batch_size: int, has_backward: bool
) -> Callable[[], object]:
    """Returns a workload that runs `implementation` on values of `dtype` for `batch_size` images.

    If `has_backward`, it also computes the gradients of all inputs.
    """

    @jax.vmap
    def sample_values(values: jax.Array, *query_inputs: jax.Array) -> jax.Array:
        def sample_chunk(x: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
            return SAMPLING_IMPLEMENTATIONS[implementation](
                values, _LEVEL_SHAPES, x, y, weights, jnp.array(_LEVEL_SHAPES)
            )

        return map_rows(sample_chunk, *query_inputs)

    def compute_gradients(*inputs: jax.Array) -> Any:
        output, vjp_fn = jax.vjp(sample_values, *inputs)
        return vjp_fn(output)

    values, locations, weights = _generate_inputs(batch_size)
    x, y = np.moveaxis(locations * _POINT_LEVEL_SIZES - 0.5, -1, 0)
    inputs = jax.device_put((values.astype(dtype), x, y, weights))
    jitted_function = jax.jit(compute_gradients if has_backward else sample_values)
    return lambda: len(jax.block_until_ready(jitted_function(*inputs)))


def build_pytorch_workload(mode: ExecutionMode, batch_size: int, has_backward: bool) -> Callable[[], None]:
    """Returns the transformers baseline in `mode`. `build_jax_workload` documents the other parameters."""
    values, locations, weights = (
        torch.tensor(array, device=mode[0], requires_grad=has_backward)
        for array in _generate_inputs(batch_size)
    )
    layer = prepare_model(MultiScaleDeformableAttention(), mode)
    point_shape = len(_LEVEL_SHAPES), _POINTS_PER_LEVEL

    def run_workload() -> None:
        with use_mode(mode, enable_gradients=has_backward):
            level_inputs = locations.unflatten(3, point_shape), weights.unflatten(3, point_shape)
            output = layer(values, None, _LEVEL_SHAPES, None, *level_inputs, 64)
            if has_backward:
                torch.autograd.grad(output, (values, locations, weights), output)

    return run_workload


def _generate_inputs(batch_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the values, the sampling locations as normalized (x, y), and the attention weights."""
    rng = np.random.default_rng(0)
    centers = np.concatenate([(np.indices(shape).reshape(2, -1).T + 0.5) / shape for shape in _LEVEL_SHAPES])
    weight_shape = (batch_size, len(centers), _HEAD_COUNT, len(_POINT_LEVEL_SIZES))
    locations = centers[:, None, None, ::-1] + 3 * rng.normal(size=(*weight_shape, 2)) / _POINT_LEVEL_SIZES
    values = rng.standard_normal((*weight_shape[:-1], _HEAD_DIM), np.float32)
    return values, locations.astype(np.float32), rng.random(weight_shape, np.float32)
