"""XLA's options for each backend, shared so that an export and `Predictor` give the same results."""

import functools
import os
import platform

import jax

_Options = dict[str, str | int | bool]

GPU_OPTIONS: _Options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
"""cuBLAS runs every matmul, with its default algorithm. Autotuning adds minutes to a compilation."""
_UNFUSED_SOFTMAX_OPTIONS: _Options = {"xla_disable_hlo_passes": "triton-softmax-rewriter"}
# XLA's CPU backend has two matmul libraries. This restricts YNNPACK to reductions and the matmuls that are
# fused with them, so Eigen runs the other matmuls.
_EIGEN_MATMUL_OPTIONS: _Options = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


def get_compiler_options(prefers_eigen: bool = False, fuses_softmax: bool = True) -> _Options:
    """Returns the `compiler_options` of `jax.jit` for the default backend, except those that XLA_FLAGS sets.

    Args:
        prefers_eigen: Whether the program is mostly large dense layers. On an x86 CPU, XLA's Eigen matmuls
            are faster for those than its default, YNNPACK.
        fuses_softmax: Whether a GPU runs each softmax as one Triton kernel. The search for its tile sizes
            takes most of the compilation time of a relation scorer, whose arrays span all object pairs.
    """
    backend, flags = jax.default_backend(), os.environ.get("XLA_FLAGS", "")
    uses_eigen = prefers_eigen and backend == "cpu" and platform.machine() in ("x86_64", "AMD64")
    options = _EIGEN_MATMUL_OPTIONS if uses_eigen else {}
    if backend == "gpu":
        options = GPU_OPTIONS if fuses_softmax else GPU_OPTIONS | _UNFUSED_SOFTMAX_OPTIONS
    return {
        name: value for name, value in options.items() if name not in flags and _is_supported(name, value)
    }


@functools.cache
def _is_supported(name: str, value: str | int | bool) -> bool:
    """Returns whether XLA accepts the option. Its options are not a stable API."""
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
