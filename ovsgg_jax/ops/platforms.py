"""The target platform of JAX tracing, which selects the implementation of some operations.

It is the default backend, unless `traced_for` overrides it. Calling `jax.lax.platform_dependent` in each
operation is not an option: it traces every implementation in every process, and chunking changes the shapes
between operations. A function that is lowered for several platforms, as in an export, is wrapped in
`portable`.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax

from ovsgg_jax.errors import InputError

KERNELS = ("cudnn",)
"""GPU kernels that run only if OVSGG_KERNELS lists them."""

_trace_target = jax.make_user_context(None)  # A user context is part of the key of JAX's caches.


def traced_for(platform: str, kernels: Iterable[str] = ()) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager in which functions are traced for `platform`.

    Args:
        platform: "cpu", "gpu" or "tpu".
        kernels: The names in `KERNELS` to enable. They override OVSGG_KERNELS.
    """
    return _trace_target((platform, _validate_kernels(kernels)))


def get_platform() -> str:
    """Returns the target platform: "cpu", "gpu" or "tpu"."""
    return _trace_target.value[0] if _trace_target.value else jax.default_backend()


def uses_kernel(name: str) -> bool:
    """Returns whether the kernel `name` is enabled and the platform is a GPU."""
    if _trace_target.value:
        enabled_kernels = _trace_target.value[1]
    else:
        enabled_kernels = _validate_kernels(os.environ.get("OVSGG_KERNELS", "").replace(",", " ").split())
    return name in enabled_kernels and get_platform() == "gpu"


def portable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function`, which takes arrays, so that it is traced once per platform, without custom kernels.

    Each platform compiles only its own branch.
    """

    def trace_branch(platform: str, *arguments: Any) -> Any:
        with traced_for(platform):
            return function(*arguments)

    cpu, gpu, tpu = (functools.partial(trace_branch, platform) for platform in ("cpu", "gpu", "tpu"))
    return lambda *arguments: jax.lax.platform_dependent(*arguments, cpu=cpu, tpu=tpu, default=gpu)


def _validate_kernels(kernels: Iterable[str]) -> frozenset[str]:
    kernels = frozenset(kernels)
    if "pallas" in kernels:
        raise InputError(
            "OVSGG_KERNELS names 'pallas', which was removed along with JAX's Triton backend; "
            "delete it from the variable to use XLA's deformable sampling"
        )
    if unknown_kernels := kernels.difference(KERNELS):
        raise InputError(f"OVSGG_KERNELS names {min(unknown_kernels)!r}; choose from {', '.join(KERNELS)}")
    return kernels
