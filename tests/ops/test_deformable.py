"""Each implementation of deformable sampling, against PyTorch's `grid_sample` in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from ovsgg_jax.ops.deformable import FORMS as IMPLEMENTATIONS
from tests.unoptimized_jit import unoptimized_jit

LEVEL_SHAPES = ((16, 32), (2, 8), (1, 1))
RESULT_NAMES = "output", "values", "x", "y", "weights"  # the output, and the gradient of each input


def sample_with_torch(level_shapes, values, x, y, weights):
    feature_maps = values.split([height * width for height, width in level_shapes])
    samples_by_level = (array.split(x.shape[-1] // len(level_shapes), dim=-1) for array in (x, y, weights))
    total = 0
    for (height, width), tokens, x, y, weights in zip(
        level_shapes, feature_maps, *samples_by_level, strict=True
    ):
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=-1).transpose(0, 1)
        image = tokens.permute(1, 2, 0).unflatten(-1, (height, width))
        samples = torch.nn.functional.grid_sample(image, grid, padding_mode="zeros", align_corners=False)
        total = total + torch.einsum("hcqp,qhp->qhc", samples, weights)
    return total


def generate_inputs(
    seed,
    level_shapes,
    num_queries,
    num_heads,
    num_channels,
    num_points,
    dtype=np.float32,
    round_positions=False,
):
    """Returns values, x, y, weights and the cotangent. Some positions are huge, infinite or NaN."""
    rng = np.random.default_rng(seed)
    heights, widths = np.repeat(level_shapes, num_points, axis=0).T
    shape = (num_queries, num_heads, len(widths))
    x, y = (rng.uniform(-2, sizes + 1, shape) for sizes in (widths, heights))
    if round_positions:
        x, y = x.round(), y.round()
    for position in (x, y):
        position.flat[rng.choice(x.size, 7)] = -1e12, 1e12, 1e6, -1e6, np.inf, -np.inf, np.nan
    values = rng.normal(size=(np.prod(level_shapes, axis=1).sum(), num_heads, num_channels)).astype(dtype)
    weights, cotangent = rng.uniform(size=shape), rng.normal(size=(num_queries, num_heads, num_channels))
    return values, *(array.astype(np.float32) for array in (x, y, weights, cotangent))


@functools.partial(unoptimized_jit, static_argnums=(0, 1, 2))
def compute_output_and_gradients(implementation, level_shapes, in_axes, *arrays, valid_sizes=None):
    *inputs, cotangent = arrays
    valid_sizes = np.array(level_shapes) if valid_sizes is None else valid_sizes

    def sample_image(values, *samples):
        return IMPLEMENTATIONS[implementation](values, level_shapes, *samples, valid_sizes)

    output, apply_vjp = jax.vjp(sample_image if in_axes is None else jax.vmap(sample_image, in_axes), *inputs)
    return output, *apply_vjp(cotangent)


def assert_matches_torch(results, level_shapes, arrays):
    *inputs, cotangent = (
        np.nan_to_num(array.astype(np.float64), nan=1e12, posinf=1e12, neginf=-1e12) for array in arrays
    )
    tensors = [torch.tensor(array, requires_grad=True) for array in inputs]
    output = sample_with_torch(level_shapes, *tensors)
    expected_results = output.detach(), *torch.autograd.grad(output, tensors, torch.tensor(cotangent))
    for name, actual, expected in zip(RESULT_NAMES, results, expected_results, strict=True):
        expected_dtype = arrays[0].dtype if name == "values" else np.float32
        assert (actual.shape, actual.dtype) == (expected.shape, expected_dtype)
        # Only the final gradient of the values may be rounded to bfloat16.
        rtol, atol = 2**-8 * (actual.dtype == jnp.bfloat16), 1e-5 * expected.abs().max().item()
        np.testing.assert_allclose(np.float32(actual), expected, rtol=rtol, atol=atol, err_msg=name)


# The gradient is discontinuous at integer positions, which is where an untrained model samples.
@pytest.mark.parametrize("round_positions", [False, True], ids=["fractional", "integer"])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sample_levels_matches_grid_sample(implementation, round_positions):
    arrays = generate_inputs(
        0, LEVEL_SHAPES, 515, num_heads=2, num_channels=4, num_points=2, round_positions=round_positions
    )
    results = compute_output_and_gradients(implementation, LEVEL_SHAPES, None, *arrays)
    assert_matches_torch(results, LEVEL_SHAPES, arrays)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sample_levels_supports_vmap_and_odd_sizes_in_bfloat16(implementation):
    level_shapes = ((5, 7), (1, 3))
    images = [
        generate_inputs(
            seed, level_shapes, 101, num_heads=3, num_channels=5, num_points=3, dtype=jnp.bfloat16
        )
        for seed in (1, 2)
    ]
    batch = map(np.stack, zip(*images, strict=True))
    results = compute_output_and_gradients(implementation, level_shapes, 0, *batch)
    for index, arrays in enumerate(images):
        assert_matches_torch([np.asarray(result)[index] for result in results], level_shapes, arrays)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sample_levels_matches_grid_sample_at_full_size(implementation, dtype):
    level_shapes = ((75, 125), (38, 63), (19, 32), (10, 16))
    arrays = generate_inputs(3, level_shapes, 900, num_heads=8, num_channels=32, num_points=4, dtype=dtype)
    results = compute_output_and_gradients(implementation, level_shapes, None, *arrays)
    assert_matches_torch(results, level_shapes, arrays)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sample_levels_ignores_padding_within_and_after_the_levels(implementation):
    values, *other_arrays = generate_inputs(4, LEVEL_SHAPES, 99, num_heads=2, num_channels=4, num_points=2)
    valid_sizes = np.array([(11, 20), (1, 7), (1, 1)])
    masks = [
        (size > np.indices(shape).T).all(axis=-1).T.ravel()
        for shape, size in zip(LEVEL_SHAPES, valid_sizes, strict=True)
    ]
    valid_mask = np.concatenate([*masks, np.zeros(7, bool)])
    padded_values = np.full((len(valid_mask), *values.shape[1:]), 1000, np.float32)
    padded_values[valid_mask] = valid_values = values[valid_mask[:-7]]

    output, values_gradient, *other_gradients = jax.device_get(
        compute_output_and_gradients(
            implementation, LEVEL_SHAPES, None, padded_values, *other_arrays, valid_sizes=valid_sizes
        )
    )

    results = output, values_gradient[valid_mask], *other_gradients
    assert_matches_torch(results, valid_sizes.tolist(), (valid_values, *other_arrays))
    assert not values_gradient[~valid_mask].any()
