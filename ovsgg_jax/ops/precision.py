"""The precision of matrix multiplications in prediction, and what `--dtype auto` resolves to."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ovsgg_jax.errors import InputError
from ovsgg_jax.ops.platforms import get_platform


class Precision(NamedTuple):
    """The settings that one value of `--dtype` selects."""

    name: str
    dtype: DTypeLike  # of the operands of the large matrix multiplications
    float32_matmul_precision: str  # of those whose operands stay float32

    def apply_to[**Arguments, Result](
        self, function: Callable[Arguments, Result]
    ) -> Callable[Arguments, Result]:
        """Returns `function`, run under `float32_matmul_precision`."""

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with jax.default_matmul_precision(self.float32_matmul_precision):
                return function(*args, **kwargs)

        return call


_PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("float32", jnp.float32, "highest"),
        Precision("tensorfloat32", jnp.float32, "tensorfloat32"),
        Precision("bfloat16", jnp.bfloat16, "tensorfloat32"),
    )
}


def resolve_precision(dtype: str, supports_bfloat16: bool) -> Precision:
    """Returns the precision named `dtype`.

    Args:
        dtype: "auto" is float32 on a CPU, and bfloat16 or tensorfloat32 on an accelerator.
        supports_bfloat16: Whether bfloat16 was measured to lower the model's R@50 by under 1 point.
    """
    if dtype == "auto":
        dtype = "float32" if get_platform() == "cpu" else "bfloat16" if supports_bfloat16 else "tensorfloat32"
    if dtype not in _PRECISIONS:
        raise InputError(f"the dtype must be one of auto, {', '.join(_PRECISIONS)}, not {dtype!r}")
    return _PRECISIONS[dtype]
