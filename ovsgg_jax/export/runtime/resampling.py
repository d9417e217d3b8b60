"""A bit-exact implementation of Pillow's 8-bit image resizing, for processes without Pillow.

`jax.image.resize` differs from Pillow by one intensity level or more, which reorders triplets with nearly
equal scores, and it would recompile for every image size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, Int, UInt8

_FRACTION_BITS = 22  # of the fixed-point filter weights
_BLOCK_WIDTH = 32  # columns resampled at a time, so that they stay in the CPU cache


class FilterKernel(NamedTuple):
    """A resampling filter. `compute_weights` maps distances below `radius` to weights."""

    radius: int
    compute_weights: Callable[[Float[np.ndarray, "..."]], Float[np.ndarray, "..."]]


BILINEAR = FilterKernel(1, lambda x: 1 - x)
BICUBIC = FilterKernel(
    2, lambda x: np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, 2 - ((x - 5) * x + 8) * x / 2)
)


def resize_image(
    image: UInt8[np.ndarray, "height width 3"], size: tuple[int, int], kernel: FilterKernel
) -> UInt8[np.ndarray, "new_height new_width 3"]:
    """Resizes `image` to `size`, which is (height, width), with the filter `kernel`."""
    # Each pass rounds to 8 bits, so the order of the two passes must be Pillow's.
    height_reduction, width_reduction = np.subtract(image.shape[:2], size)
    for axis in (0, 1) if height_reduction > max(2 * width_reduction, 0) else (1, 0):
        image = _resize_first_axis(image.swapaxes(0, axis), size[axis], kernel).swapaxes(0, axis)
    return image


def _resize_first_axis(
    image: UInt8[np.ndarray, "input_length columns 3"], output_length: int, kernel: FilterKernel
) -> UInt8[np.ndarray, "output_length columns 3"]:
    input_indices, weights = _compute_filter_taps(len(image), output_length, kernel)
    resized = np.empty((output_length, *image.shape[1:]), np.uint8)
    for start in range(0, image.shape[1], _BLOCK_WIDTH):
        block = np.s_[:, start : start + _BLOCK_WIDTH]
        pixels = image[block].astype(np.int32, order="C").reshape(len(image), -1)
        # This is a sparse matrix product without SciPy, which jax does not install.
        sums = np.einsum("ot,otc->oc", weights, pixels[input_indices])
        rounded = (sums + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS
        resized[block] = rounded.clip(0, 255).reshape(output_length, -1, 3)
    return resized


def _compute_filter_taps(
    input_length: int, output_length: int, kernel: FilterKernel
) -> tuple[Int[np.ndarray, "output_length taps"], Int[np.ndarray, "output_length taps"]]:
    """Returns the input indices and the fixed-point weights of each output pixel, padded with weight 0."""
    scale = input_length / output_length
    filter_scale = max(scale, 1)  # Downsampling widens the kernel.
    centers, support = (np.arange(output_length)[:, None] + 0.5) * scale, kernel.radius * filter_scale
    input_indices = np.floor(centers - support + 0.5).astype(int) + np.arange(2 * int(support) + 3)
    distances = np.abs(input_indices - centers + 0.5) * (1 / filter_scale)
    valid_mask = (distances < kernel.radius) & (input_indices >= 0) & (input_indices < input_length)
    weights = np.where(valid_mask, kernel.compute_weights(distances), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    fixed_point_weights = (weights * (1 << _FRACTION_BITS) + np.copysign(0.5, weights)).astype(np.int32)
    return input_indices.clip(0, input_length - 1), fixed_point_weights
