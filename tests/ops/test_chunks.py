import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ovsgg_jax.ops.chunks import map_rows
from tests.unoptimized_jit import unoptimized_jit


@pytest.mark.parametrize("row_count", [1, 8, 9, 24, 29])
def test_map_rows_preserves_values_and_gradients(row_count):
    rng = np.random.default_rng(row_count)
    shapes = [(row_count, 2, 3), (row_count,), (3, 4), (row_count, 2, 4)]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]

    @functools.partial(unoptimized_jit, static_argnums=0)
    def compute_value_and_gradients(map_function, x, scales, kernel, cotangent):
        def apply_layer(x, scales, kernel):
            return map_function(lambda x, scales: jnp.tanh(x @ kernel + 1) * scales[:, None, None], x, scales)

        value, apply_vjp = jax.vjp(apply_layer, x, scales, kernel)
        return value, *apply_vjp(cotangent)

    chunked = compute_value_and_gradients(functools.partial(map_rows, chunk_size=8), *arrays)
    unchunked = compute_value_and_gradients(lambda function, *inputs: function(*inputs), *arrays)
    for actual, expected in zip(chunked, unchunked, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5, strict=True)
