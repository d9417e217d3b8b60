"""Times workloads and commands, each in a new subprocess, so that none inherits threads or memory."""

import contextlib
import io
import itertools
import multiprocessing
import pkgutil
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

CLI_MODULE, TRAINER_MODULE = "ovsgg_jax.cli", "ovsgg_jax.main"
_MIN_TOTAL_SECONDS, _MAX_REPEAT_COUNT = 6, 25


class Timing(NamedTuple):
    seconds: float  # median of the repeats after the warm-up
    startup_seconds: float  # from the start of the process to the first result
    peak_gib: float
    first_result: Any = None

    def divide_by(self, item_count: int) -> "Timing":
        """Returns the timing of one of `item_count` items."""
        return self._replace(seconds=self.seconds / item_count)

    def to_startup_timing(self) -> "Timing":
        """Returns a copy whose `seconds` is the start-up time."""
        return self._replace(seconds=self.startup_seconds)


def divide_timings(timings: Mapping[str, Timing], item_count: int) -> dict[str, Timing]:
    """Returns each of `timings` for one of `item_count` items."""
    return {name: timing.divide_by(item_count) for name, timing in timings.items()}


def resolve_function(reference: str) -> Callable[..., Any]:
    """Imports the function that `reference` names as "module:function" in the package `workloads`."""
    return pkgutil.resolve_name(f"{__package__}.workloads.{reference}")


def call_function(reference: str, *arguments: Any) -> Any:
    """Calls the function `reference` with `arguments` in a subprocess, and returns its result."""
    return _run_in_subprocess(_call_function, reference, *arguments)


def time_workload(reference: str, *arguments: Any, repeat: bool = True) -> Timing:
    """Times the workload that `reference` builds from `arguments`. Unless `repeat` is set, it runs once."""
    return _run_in_subprocess(_time_workload, time.time(), repeat, reference, *arguments)


def time_command(module_name: str, *arguments: Any, line_prefix: str | None = None) -> Timing:
    """Times a command in a subprocess.

    Args:
        module_name: The module whose `main` is called with `arguments`.
        line_prefix: If set, the result is the median interval between the output lines with this prefix,
            instead of the duration of the command.

    Raises:
        RuntimeError: The command's exit status is not zero.
    """
    start_time = time.time()
    lines, peak_gib = _run_in_subprocess(_run_command, module_name, list(map(str, arguments)))
    if line_prefix is None:
        seconds = time.time() - start_time
        return Timing(seconds, seconds, peak_gib)
    timestamps = [timestamp for timestamp, line in lines if line.startswith(line_prefix)]
    return Timing(_compute_median_interval(timestamps), timestamps[0] - start_time, peak_gib)


def _run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _call_function(reference: str, *arguments: Any) -> Any:
    return resolve_function(reference)(*arguments)


def _time_workload(start_time: float, repeat: bool, reference: str, *arguments: Any) -> Timing:
    run_workload = _call_function(reference, *arguments)
    first_result = run_workload()
    timestamps = [time.time()]
    while (
        repeat
        and timestamps[-1] - timestamps[0] < _MIN_TOTAL_SECONDS
        and len(timestamps) <= _MAX_REPEAT_COUNT
    ):
        run_workload()
        timestamps.append(time.time())
    startup_seconds = timestamps[0] - start_time
    return Timing(_compute_median_interval(timestamps), startup_seconds, _get_peak_gib(), first_result)


def _run_command(module_name: str, arguments: list[str]) -> tuple[list[tuple[float, str]], float]:
    output = _TimestampedOutput()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        exit_status = pkgutil.resolve_name(f"{module_name}:main")(arguments)
    if exit_status:
        raise RuntimeError(f"{module_name} exited with status {exit_status}:\n{output.getvalue()[-2000:]}")
    return output.lines, _get_peak_gib()


class _TimestampedOutput(io.StringIO):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[tuple[float, str]] = []

    def write(self, text: str) -> int:
        self.lines.append((time.time(), text))
        return super().write(text)


def _compute_median_interval(timestamps: Sequence[float]) -> float:
    return statistics.median([later - earlier for earlier, later in itertools.pairwise(timestamps)] or [0])


def _get_peak_gib() -> float:
    """Returns the peak accelerator memory if this process used an accelerator, or else its peak RSS."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    memory_stats = jax.local_devices()[0].memory_stats() if (jax := sys.modules.get("jax")) else None
    if memory_stats and memory_stats["peak_bytes_in_use"]:
        return memory_stats["peak_bytes_in_use"] / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
