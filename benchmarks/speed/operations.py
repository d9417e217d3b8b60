"""Benchmarks of deformable sampling and Hungarian matching, which XLA has no built-in operation for."""

import itertools
from functools import partial

from benchmarks.speed.runner import BenchmarkRunner
from benchmarks.speed.table import BenchmarkResult, Benchmarks
from benchmarks.speed.timing import time_workload

_SAMPLING_IMPLEMENTATIONS = {
    "cpu": ["unrolled"],
    "gpu": ["fused", "unrolled", "packed"],
    "tpu": ["packed", "fused"],
}
_COST_MATRIX_COUNT = 28  # 4 images, each with 6 decoder layers and the encoder output


def list_benchmarks(runner: BenchmarkRunner) -> Benchmarks:
    """Yields the operation benchmarks for the device of `runner`."""
    for implementation in _SAMPLING_IMPLEMENTATIONS[runner.platform]:
        for has_backward, passes in ((False, "forward"), (True, "forward and backward")):
            name = f"Deformable sampling, {implementation}, {passes}"
            yield name, partial(_time_sampling, runner, implementation, has_backward)
    for target_count, is_correlated in itertools.product((30, 100), (False, True)):
        distribution = "correlated" if is_correlated else "uniform"
        name = f"Matcher, {_COST_MATRIX_COUNT} matrices of {target_count} x 900, {distribution} costs"
        yield name, partial(_time_matching, target_count, is_correlated)


def _time_sampling(runner: BenchmarkRunner, implementation: str, has_backward: bool) -> BenchmarkResult:
    arguments = runner.batch_size, has_backward
    return BenchmarkResult(
        time_workload("sampling:build_jax_workload", implementation, runner.dtype, *arguments),
        runner.time_baseline("transformers", "sampling:build_pytorch_workload", *arguments),
    )


def _time_matching(target_count: int, is_correlated: bool) -> BenchmarkResult:
    arguments = _COST_MATRIX_COUNT, target_count, is_correlated
    return BenchmarkResult(
        time_workload("matching:build_jax_workload", *arguments),
        {"SciPy": time_workload("matching:build_scipy_workload", *arguments)},
    )
