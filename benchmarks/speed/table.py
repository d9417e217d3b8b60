"""Formats benchmark results as a Markdown table."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from benchmarks.speed.timing import Timing

HEADER = (
    "| Workload | Time | GiB | Roofline time | Baseline | Baseline time | Baseline GiB | Speedup |\n"
    "|---|---|---|---|---|---|---|---|"
)


class BenchmarkResult(NamedTuple):
    timing: Timing  # of ovsgg_jax
    baselines: Mapping[str, Timing] = {}
    roofline_seconds: float | None = None  # the workload's matmul FLOPs divided by the device's throughput


type Benchmarks = Iterator[tuple[str, Callable[[], BenchmarkResult]]]
"""Pairs of a benchmark's name and the function that runs it."""


def format_rows(name: str, result: BenchmarkResult) -> list[str]:
    """Returns a table row per baseline in the `result` of benchmark `name`, or one row if it has none."""
    timing = result.timing
    roofline = "" if result.roofline_seconds is None else _format_duration(result.roofline_seconds)
    workload_cells = [name, _format_duration(timing.seconds), f"{timing.peak_gib:.2f}", roofline]
    baseline_rows = [
        [
            baseline_name,
            _format_duration(baseline.seconds),
            f"{baseline.peak_gib:.2f}",
            _format_number(baseline.seconds / timing.seconds),
        ]
        for baseline_name, baseline in result.baselines.items()
    ]
    empty_cells = [""] * 4
    return [
        f"| {' | '.join((empty_cells if index else workload_cells) + baseline_cells)} |"
        for index, baseline_cells in enumerate(baseline_rows or [empty_cells])
    ]


def _format_duration(seconds: float) -> str:
    return f"{_format_number(seconds)} s" if seconds >= 1 else f"{_format_number(1000 * seconds)} ms"


def _format_number(number: float) -> str:
    decimal_count = 0 if number >= 100 else 1 if number >= 10 else 2
    return f"{number:.{decimal_count}f}"
