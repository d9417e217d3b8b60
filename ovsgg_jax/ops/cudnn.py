"""Attention with cuDNN's fused kernel, which never materializes the score matrix.

JAX's batching rule for that kernel fails unless all arguments are mapped and the bias has every head. This
module therefore merges the axes of `vmap` into the kernel's batch axis, in the backward pass too.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ovsgg_jax.ops.padding import pad_to_multiple
from ovsgg_jax.ops.platforms import uses_kernel

_ALIGNMENT = 8  # of the head dimension, and of padded sequence lengths
_MAX_HEAD_DIM = 128  # cuDNN's limit on GPUs older than NVIDIA Hopper
_MASK_VALUE = -(2.0**14)  # cuDNN subtracts scores, and gives wrong results if both are as low as -1e30.


def is_supported(values: Float[Array, "*batch keys dim"], num_heads: int) -> bool:
    """Returns whether the kernel is enabled, and accepts `values` split into `num_heads` heads."""
    head_dim = values.shape[-1] // num_heads
    is_compatible = values.dtype == jnp.bfloat16 and head_dim % _ALIGNMENT == 0 and head_dim <= _MAX_HEAD_DIM
    return uses_kernel("cudnn") and is_compatible


def compute_attention(
    queries: Float[Array, "*batch queries dim"],
    keys: Float[Array, "*batch keys dim"],
    values: Float[Array, "*batch keys dim"],
    bias: Float[Array, "*#batch #heads #queries #keys"],
    num_heads: int,
) -> Float[Array, "*batch queries dim"]:
    """Computes scaled dot-product attention in the dtype of `values`.

    Args:
        queries: Projected queries, with the heads concatenated on the last axis.
        keys: Projected keys, likewise.
        values: Projected values, likewise.
        bias: Added to the scores before the softmax.
        num_heads: The number of heads.
    """
    *batch_shape, query_length, _ = queries.shape
    batch_size, dtype = math.prod(batch_shape), values.dtype
    inputs = [
        x.astype(dtype).reshape(batch_size, x.shape[-2], num_heads, -1) for x in (queries, keys, values)
    ]
    if bias.shape[-1] > 1:  # A bias that is constant over keys cancels in the softmax.
        bias_shape = (bias.shape[-3] if bias.ndim > 2 else 1, query_length, keys.shape[-2])
        bias = jnp.broadcast_to(bias.clip(_MASK_VALUE), (*batch_shape, *bias_shape))
        inputs.append(bias.reshape(batch_size, *bias_shape))
    return _compute_fused_attention(*inputs).reshape(queries.shape)


def _add_batching_rule(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` merge its axis into the leading batch axis of all arguments and results of `function`."""
    batched_function = jax.custom_batching.custom_vmap(function)

    @batched_function.def_vmap
    def merge_batch_axes(axis_size: int, in_batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        broadcast_arrays = (
            x if is_batched else jnp.broadcast_to(x, (axis_size, *x.shape))
            for x, is_batched in zip(arrays, in_batched, strict=True)
        )
        merged_results = batched_function(*(jax.lax.collapse(x, 0, 2) for x in broadcast_arrays))
        results = jax.tree.map(lambda x: x.reshape(axis_size, -1, *x.shape[1:]), merged_results)
        return results, jax.tree.map(lambda _: True, results)

    return batched_function


def _call_kernel(*inputs: Array) -> Array:
    return jax.nn.dot_product_attention(*inputs, implementation="cudnn")


def _call_kernel_with_padding(queries: Array, keys: Array, values: Array, bias: Array | None = None) -> Array:
    """Pads the sequences, and masks the added keys with the bias.

    JAX's gradient requires even sequence lengths, with or without a bias.
    """
    batch_size, query_length, key_length = len(queries), queries.shape[1], keys.shape[1]
    if bias is None:
        bias = jnp.zeros((batch_size, 1, query_length, key_length), values.dtype)
    inputs = [pad_to_multiple(x, _ALIGNMENT, axis=1) for x in (queries, keys, values)]
    # The cast comes after every broadcast, so that the gradient of the bias is summed in float32.
    bias = jnp.broadcast_to(bias, (batch_size, queries.shape[2], query_length, key_length))
    bias = pad_to_multiple(bias.astype(values.dtype), _ALIGNMENT, axis=3, value=_MASK_VALUE)
    bias = pad_to_multiple(bias, _ALIGNMENT, axis=2)
    return _call_kernel(*inputs, bias)[:, :query_length]


@jax.custom_vjp
def _compute_fused_attention(*inputs: Array) -> Array:
    """`inputs` are the queries, the keys, the values and an optional bias."""
    return _add_batching_rule(_call_kernel if len(inputs) == 3 else _call_kernel_with_padding)(*inputs)


def _compute_input_gradients(inputs: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
    def apply_vjp(cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        return jax.vjp(_call_kernel_with_padding, *inputs)[1](cotangent)

    return _add_batching_rule(apply_vjp)(cotangent, *inputs)


_compute_fused_attention.defvjp(
    lambda *inputs: (_compute_fused_attention(*inputs), inputs), _compute_input_gradients
)
