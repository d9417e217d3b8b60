"""The device and settings of one benchmark run, and the generated files that its benchmarks share."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed.timing import Timing, call_function, time_workload

BASELINE_MODES = ("eager", "bfloat16", "compiled")


class BenchmarkRunner:
    """State that the benchmarks of one run share. A setting that is None gets the device's default.

    Args:
        scratch_directory: Where generated models, input files and caches are stored.
        dtype: The compute dtype of ovsgg_jax.
        batch_size: The training batch size.
        baseline_modes: The members of `BASELINE_MODES` in which PyTorch baselines run.
    """

    def __init__(
        self,
        scratch_directory: Path,
        dtype: str | None,
        batch_size: int | None,
        baseline_modes: Sequence[str] | None,
    ) -> None:
        self._scratch_directory = scratch_directory
        scratch_directory.mkdir(parents=True, exist_ok=True)
        os.environ.update(OVSGG_CACHE=str(scratch_directory / "cache"), HF_HUB_OFFLINE="1")
        os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
        self.platform, self._device_description = call_function("roofline:describe_device")
        self.is_cpu = self.platform == "cpu"
        self.dtype = dtype or ("float32" if self.is_cpu else "bfloat16")
        self.batch_size = batch_size or (1 if self.is_cpu else 4)
        default_modes = {"cpu": BASELINE_MODES[:1], "gpu": BASELINE_MODES}.get(self.platform, ())
        self._baseline_modes = default_modes if baseline_modes is None else baseline_modes
        self.call_cached = functools.cache(lambda function, *arguments: function(*arguments))

    def describe_device(self) -> str:
        """Returns the device name, the dtype and the measured matmul throughput."""
        throughput = f"{self._flops_per_second / 1e9:,.0f} GFLOP/s"
        return f"{self._device_description}, in {self.dtype}. Large matmuls run at {throughput}."

    def compute_roofline_seconds(self, flop_count: float) -> float:
        """Returns the time that `flop_count` operations take at the device's matmul throughput."""
        return flop_count / self._flops_per_second

    def generate_files(self, writer_reference: str, *arguments: Any) -> Path:
        """Returns a directory of generated files, which is written on first use.

        `writer_reference` is the "module:function" that writes them, given the directory and `arguments`.
        """
        name = "-".join([writer_reference.partition(":")[2], *map(_format_argument, arguments)])
        directory = self._scratch_directory / name
        if not directory.exists():
            temporary_directory = self.create_directory()
            call_function(writer_reference, temporary_directory, *arguments)
            temporary_directory.rename(directory)
        return directory

    def create_directory(self) -> Path:
        """Returns a new empty directory inside the scratch directory."""
        return Path(tempfile.mkdtemp(prefix="run-", dir=self._scratch_directory))

    def time_baseline(
        self, name: str, workload_reference: str, *arguments: Any, repeat: bool = True
    ) -> dict[str, Timing]:
        """Returns the timings of a PyTorch workload by label, one for each execution mode.

        Args:
            name: The baseline's label in the table.
            workload_reference: The "module:function" that builds the workload from a mode and `arguments`.
            repeat: If false, measures the time to the first result, and only in the first mode, which has
                the shortest start-up.
        """
        time_function = time_workload if repeat else _time_startup
        device = "cpu" if self.is_cpu else "cuda"
        return {
            name if mode == "eager" else f"{name}, {mode}": self.call_cached(
                time_function, workload_reference, (device, mode), *arguments
            )
            for mode in self._baseline_modes[: None if repeat else 1]
        }

    def time_cold_and_warm_start(self, run_process: Callable[[], Timing]) -> tuple[Timing, Timing]:
        """Returns the start-up time of `run_process` with an empty cache, and then with a filled one."""
        with self.use_empty_cache():
            return run_process().to_startup_timing(), run_process().to_startup_timing()

    @contextlib.contextmanager
    def use_empty_cache(self) -> Iterator[None]:
        """Points OVSGG_CACHE at an empty temporary directory, for the subprocesses that start meanwhile."""
        previous_cache = os.environ["OVSGG_CACHE"]
        with tempfile.TemporaryDirectory(dir=self._scratch_directory) as empty_cache:
            os.environ["OVSGG_CACHE"] = empty_cache
            try:
                yield
            finally:
                os.environ["OVSGG_CACHE"] = previous_cache

    @functools.cached_property
    def _flops_per_second(self) -> float:
        return call_function("roofline:measure_matmul_throughput", self.dtype)


def _time_startup(workload_reference: str, *arguments: Any) -> Timing:
    return time_workload(workload_reference, *arguments, repeat=False).to_startup_timing()


def _format_argument(argument: Any) -> str:
    if isinstance(argument, Path):
        return argument.name
    return "x".join(map(str, argument)) if isinstance(argument, tuple) else str(argument)
