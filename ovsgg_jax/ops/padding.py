"""Padding of arrays, and sequence lengths that are aligned to an accelerator's matrix units.

XLA pads the operands of every matmul whose length is not a multiple of `LENGTH_MULTIPLE`. Each padding is a
copy, and prevents fusing the bias and the activation into the matmul. A model therefore pads its sequences
once.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from ovsgg_jax.ops.platforms import get_platform

LENGTH_MULTIPLE = 8


def ceil_divide(dividend: Any, divisor: Any) -> Any:
    """Returns `dividend / divisor` rounded up, for integers or integer arrays."""
    return -(-dividend // divisor)


def round_up(value: Any, multiple: int) -> Any:
    """Rounds `value`, an integer or an integer array, up to a multiple of `multiple`."""
    return ceil_divide(value, multiple) * multiple


def get_padding_length(length: int) -> int:
    """Returns the padding that rounds `length` up to a multiple of `LENGTH_MULTIPLE`, or 0 on a CPU."""
    return 0 if get_platform() == "cpu" else -length % LENGTH_MULTIPLE


def pad_axis(
    array: Shaped[Array, "..."], pad_width: int, axis: int = 0, value: float = 0
) -> Shaped[Array, "..."]:
    """Appends `pad_width` entries of `value` to `array` along `axis`."""
    pad_widths = [(0, 0)] * array.ndim
    pad_widths[axis] = (0, pad_width)
    return jnp.pad(array, pad_widths, constant_values=value) if pad_width else array


def pad_to_multiple(
    array: Shaped[Array, "..."], multiple: int, axis: int = 0, value: float = 0
) -> Shaped[Array, "..."]:
    """Pads `array` with `value` until its length along `axis` is a multiple of `multiple`."""
    return pad_axis(array, -array.shape[axis] % multiple, axis, value)
