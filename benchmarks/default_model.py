"""Times the default model and its baselines on a CPU in alternation, so that load affects all equally.

python -m benchmarks.default_model SCRATCH_DIRECTORY
"""

import argparse
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from tabulate import tabulate

from benchmarks.speed.runner import BenchmarkRunner
from benchmarks.speed.timing import resolve_function, time_workload
from benchmarks.speed.training import generate_visual_scorer

_CLASS_COUNT = 150
_PREDICTION_ROUND_COUNT, _STARTUP_ROUND_COUNT = 20, 5
_IDLE_SECONDS = 0.2  # The thread pools of ONNX Runtime and PyTorch spin after a call.


def run_timers(timers: Mapping[str, Callable[[], float]], round_count: int) -> dict[str, list[float]]:
    """Calls each of `timers` once in each of `round_count` rounds, and returns their seconds by name."""
    rounds = [[timer() for timer in timers.values()] for _ in range(round_count)]
    return dict(zip(timers, np.transpose(rounds).tolist(), strict=True))


def format_time_ratios(seconds_by_name: Mapping[str, list[float]]) -> str:
    """Tabulates each workload's median, and the quartiles of its ratio to the first one in the same round."""
    seconds = np.column_stack(list(seconds_by_name.values()))
    lower, median, upper = np.percentile(seconds / seconds[:, :1], [25, 50, 75], axis=0)
    headers = "Workload", "Seconds", "Ratio to the first row", "Lower quartile", "Upper quartile"
    rows = zip(seconds_by_name, np.median(seconds, axis=0), median, lower, upper, strict=True)
    return tabulate(rows, headers, tablefmt="github", floatfmt=".2f")


def _build_prediction_timer(reference: str, *arguments: object) -> Callable[[], float]:
    """Returns a timer for the workload that `reference` builds from `arguments`, after one warm-up call."""
    run_workload = resolve_function(reference)(*arguments)
    run_workload()

    def time_prediction() -> float:
        time.sleep(_IDLE_SECONDS)
        start_time = time.perf_counter()
        run_workload()
        return time.perf_counter() - start_time

    return time_prediction


def _time_startup(reference: str, *arguments: object) -> float:
    return time_workload(reference, *arguments, repeat=False).startup_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scratch_directory", type=Path, help="caches the generated models between runs")
    runner = BenchmarkRunner(parser.parse_args().scratch_directory.resolve(), "float32", 1, None)
    images = runner.generate_files("inputs:write_annotated_images", 1, (480, 640))
    owlvit, model = runner.generate_files("baseline_models:write_owlvit"), generate_visual_scorer(runner)
    onnx = runner.generate_files("encoders:write_owlvit_onnx", owlvit, _CLASS_COUNT)
    archive = runner.generate_files("archive:write_archive", model)
    onnx_workload = "onnx_runtime:build_owlvit_workload", onnx, images
    pytorch_workload = "encoders:build_owlvit_workload", ("cpu", "eager"), owlvit, images, _CLASS_COUNT
    model_workload = "predictor:build_prediction_workload", model, "float32", images, _CLASS_COUNT
    # With an OWL-ViT directory as the model, the predictor uses the layout scorer.
    layout_workload = "predictor:build_prediction_workload", owlvit, "float32", images, _CLASS_COUNT

    def time_cold_start() -> float:
        with runner.use_empty_cache():
            return _time_startup(*model_workload)

    _time_startup(*model_workload)  # Fills the cache for the warm starts.
    startup_timers: dict[str, Callable[[], float]] = {
        "OWL-ViT in transformers": partial(_time_startup, *pytorch_workload),
        "OWL-ViT in ONNX Runtime": partial(_time_startup, *onnx_workload),
        "Default model, cold start": time_cold_start,
        "Default model, warm start": partial(_time_startup, *model_workload),
    }
    print(format_time_ratios(run_timers(startup_timers, _STARTUP_ROUND_COUNT)), end="\n\n", flush=True)
    prediction_timers = {
        "OWL-ViT in ONNX Runtime": _build_prediction_timer(*onnx_workload),
        "OWL-ViT in transformers": _build_prediction_timer(*pytorch_workload),
        "Layout scorer": _build_prediction_timer(*layout_workload),
        "Default model": _build_prediction_timer(*model_workload),
        "Default model, exported archive": _build_prediction_timer(
            "archive:build_archive_workload", archive, images
        ),
    }
    print(format_time_ratios(run_timers(prediction_timers, _PREDICTION_ROUND_COUNT)))


if __name__ == "__main__":
    main()
