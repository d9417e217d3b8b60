import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from ovsgg_jax.models.layers import MASK_VALUE, compute_attention, compute_einsum, gelu, relu, softmax
from ovsgg_jax.ops.platforms import traced_for
from tests.unoptimized_jit import unoptimized_jit

NUM_HEADS = 2
BATCH_SIZE = 3


@pytest.fixture
def kernel_batch_sizes(monkeypatch):
    """The batch size of each call of the cuDNN kernel.

    Without a GPU, XLA's implementation replaces the kernel, and JAX's requirements for cuDNN are asserted.
    """
    original_attention, batch_sizes = jax.nn.dot_product_attention, []

    def call_checked_attention(queries, keys, values, bias=None, *, implementation):
        assert implementation == "cudnn"
        assert {x.dtype for x in (queries, keys, values)} == {jnp.dtype(jnp.bfloat16)}
        (batch_size, query_length, num_heads, head_dim), key_length = queries.shape, keys.shape[1]
        assert head_dim % 8 == 0 and head_dim <= 128
        if bias is not None:
            assert bias.dtype == jnp.bfloat16
            assert bias.shape in [(batch_size, count, query_length, key_length) for count in (1, num_heads)]
        batch_sizes.append(batch_size)

        def call_kernel(*inputs):
            return original_attention(
                *inputs, implementation="cudnn" if jax.default_backend() == "gpu" else "xla"
            )

        def differentiate_kernel(*inputs):
            assert query_length % 2 == key_length % 2 == 0
            return jax.vjp(call_kernel, *inputs)

        checked_kernel = jax.custom_vjp(call_kernel)
        checked_kernel.defvjp(differentiate_kernel, lambda apply_vjp, cotangent: apply_vjp(cotangent))
        return checked_kernel(queries, keys, values, bias)

    monkeypatch.setattr(jax.nn, "dot_product_attention", call_checked_attention)
    return batch_sizes


@functools.partial(unoptimized_jit, static_argnums=0)
def compute_output_and_gradients(in_axes, cotangent, *inputs):
    attend_batch = jax.vmap(lambda *arrays: compute_attention(*arrays, NUM_HEADS), in_axes)
    output, apply_vjp = jax.vjp(attend_batch, *inputs)
    return output, *apply_vjp(cotangent)


@pytest.mark.parametrize(
    ("window_shape", "key_length", "bias_shape", "in_axes"),
    [
        pytest.param((), 9, (1, 1), (0, 0, 0, None), id="image encoder"),
        pytest.param((), 5, (5,), (None, 0, 0, None), id="shared queries to text"),
        pytest.param((), 9, (9, 9), (0, 0, 0, 0), id="denoising"),
        pytest.param((4,), 9, (4, NUM_HEADS, 9, 9), (0, 0, 0, 0), id="windows"),
    ],
)
def test_cudnn_attention_matches_xla(kernel_batch_sizes, window_shape, key_length, bias_shape, in_axes):
    rng = np.random.default_rng(0)
    shapes = [*((*window_shape, length, 16) for length in (9, key_length, key_length)), bias_shape]
    *inputs, bias = (
        rng.normal(size=shape if axis is None else (BATCH_SIZE, *shape)).astype(jnp.bfloat16)
        for shape, axis in zip(shapes, in_axes, strict=True)
    )
    bias = bias.astype(np.float32)
    bias[..., 1::3] = MASK_VALUE
    arrays = rng.normal(size=(BATCH_SIZE, *shapes[0])).astype(jnp.bfloat16), *inputs, bias

    # `traced_for` selects the platform to trace for.
    with traced_for("gpu", ["cudnn"]):
        results = compute_output_and_gradients(in_axes, *arrays)
        assert BATCH_SIZE * np.prod(window_shape) in kernel_batch_sizes
        kernel_batch_sizes.clear()
        expected_results = compute_output_and_gradients(in_axes, *(x.astype(np.float32) for x in arrays))
        assert not kernel_batch_sizes
    for actual, expected in zip(*jax.device_get((results, expected_results)), strict=True):
        tolerance = 2**-6 * max(1, abs(expected).max())  # four bfloat16 roundings of the largest entry
        np.testing.assert_allclose(np.float32(actual), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("kernels", "head_dim"), [((), 8), (("cudnn",), 12), (("cudnn",), 136)])
def test_attention_skips_cudnn_unless_enabled_and_supported(kernel_batch_sizes, kernels, head_dim):
    x = np.zeros((4, NUM_HEADS * head_dim), jnp.bfloat16)
    with traced_for("gpu", kernels):
        assert jax.eval_shape(lambda: compute_attention(x, x, x, jnp.zeros(4), NUM_HEADS)).shape == x.shape
    assert not kernel_batch_sizes


def test_compute_einsum_backpropagates_in_bfloat16():
    rng = np.random.default_rng(0)
    lhs, rhs, cotangent = (rng.standard_normal(shape, np.float32) for shape in [(5, 7), (7, 3), (5, 3)])

    @jax.jit
    def compute_gradients(lhs, rhs, cotangent):
        _, apply_vjp = jax.vjp(
            lambda *operands: compute_einsum("ij,jk->ik", *operands, jnp.bfloat16), lhs, rhs
        )
        return apply_vjp(cotangent)

    stablehlo = compute_gradients.trace(lhs, rhs, cotangent).lower(lowering_platforms=("cuda",)).as_text()
    operand_dtypes = re.findall(r"dot_general.*: \(tensor<\w+x(\w+)>, tensor<\w+x(\w+)>", stablehlo)
    assert operand_dtypes == [("bf16", "bf16")] * 2
    expected_gradients = cotangent @ rhs.T, lhs.T @ cotangent
    for actual, expected in zip(compute_gradients(lhs, rhs, cotangent), expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2**-6 * abs(expected).max())


@pytest.mark.parametrize(
    ("function", "reference"), [(relu, jax.nn.relu), (lambda x: softmax(x, jnp.float32), jax.nn.softmax)]
)
def test_custom_derivatives_match_jax(function, reference):
    x, cotangent = np.random.default_rng(0).standard_normal((2, 5, 7), np.float32)
    x[0, :2] = 0, MASK_VALUE
    with traced_for("gpu"):
        (actual, actual_vjp), (expected, expected_vjp) = jax.vjp(function, x), jax.vjp(reference, x)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_allclose(actual_vjp(cotangent), expected_vjp(cotangent), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-6), (jnp.bfloat16, 2**-7)])
def test_gelu_is_within_rounding_error_of_its_definition(dtype, tolerance):
    x = np.linspace(-6, 6, 385).astype(dtype)
    expected = np.float64(x) * scipy.stats.norm.cdf(np.float64(x))
    # The normal CDF is rounded as a value near 1, so the error is relative to `x` and not to the result.
    assert (abs(np.float64(unoptimized_jit(gelu)(x)) - expected) <= tolerance * abs(np.float64(x))).all()
