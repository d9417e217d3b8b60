"""Benchmarks of the input pipeline, checkpoints, and the commands other than `predict`.

Most run at two input sizes, a factor of ten apart.
"""

import importlib.util
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed.runner import BenchmarkRunner
from benchmarks.speed.table import BenchmarkResult, Benchmarks
from benchmarks.speed.timing import CLI_MODULE, Timing, divide_timings, time_command, time_workload

_PIPELINE_IMAGE_COUNT = 128
# sgbench is a scene graph evaluation library. It requires NumPy 1, so no extra includes it.
_HAS_SGBENCH = bool(importlib.util.find_spec("sgbench"))


def list_benchmarks(runner: BenchmarkRunner) -> Benchmarks:
    """Yields the benchmarks of the data tools and checkpoints, bound to `runner`."""
    for thread_count in (1, 8):
        name = f"Input pipeline, per image, data.threads={thread_count}"
        yield name, partial(_time_input_pipeline, runner, thread_count)
    for image_count in (10_807, 108_073):
        yield f"prepare vg150, {image_count:,} images", partial(_time_prepare, runner, image_count)
    for image_count in (5, 50):
        yield f"captions, per image of {image_count}", partial(_time_captions, runner, image_count)
    for text_count in (500, 5_000):
        yield f"augment, {text_count:,} texts", partial(_time_augment, runner, text_count)
    for image_count in (2_600, 26_000):
        yield f"evaluate, Python, {image_count:,} images", partial(_time_evaluator, image_count)
        yield (
            f"evaluate, command, {image_count:,} images",
            partial(_time_evaluate_command, runner, image_count),
        )
    yield "convert, Swin-T", partial(_time_convert, runner)
    yield "Checkpoint of Swin-T, save", partial(_time_checkpoint, runner, "checkpoints:build_save_workload")
    yield (
        "Checkpoint of Swin-T, restore",
        partial(_time_checkpoint, runner, "checkpoints:build_restore_workload"),
    )


def _generate_graph_file(runner: BenchmarkRunner) -> Path:
    return runner.generate_files("inputs:write_annotated_images", 100, (480, 640)) / "graphs.jsonl"


def _time_input_pipeline(runner: BenchmarkRunner, thread_count: int) -> BenchmarkResult:
    timing = time_workload(
        "input_pipeline:build_read_workload",
        _generate_graph_file(runner),
        _PIPELINE_IMAGE_COUNT,
        thread_count,
    )
    return BenchmarkResult(timing.divide_by(_PIPELINE_IMAGE_COUNT))


def _time_prepare(runner: BenchmarkRunner, image_count: int) -> BenchmarkResult:
    source_directory = runner.generate_files("vg150:write_vg150", image_count)
    return BenchmarkResult(_time_command_with_output(runner, "prepare", "vg150", source_directory))


def _time_captions(runner: BenchmarkRunner, image_count: int) -> BenchmarkResult:
    owlvit_directory = runner.generate_files("baseline_models:write_owlvit")

    def time_labeling(image_directory: Path) -> Timing:
        options = f"--detector={owlvit_directory}", "--min-score=0"
        caption_path = image_directory / "captions.csv"
        return _time_command_with_output(runner, "captions", caption_path, image_directory, *options)

    # The first run fills the compilation cache.
    time_labeling(runner.generate_files("inputs:write_annotated_images", 4, None))
    image_directory = runner.generate_files("inputs:write_annotated_images", image_count, None)
    baselines = runner.time_baseline(
        "OWL-ViT", "encoders:build_owlvit_workload", owlvit_directory, image_directory, 10, repeat=False
    )
    timing = time_labeling(image_directory)
    return BenchmarkResult(timing.divide_by(image_count), divide_timings(baselines, image_count))


def _time_augment(runner: BenchmarkRunner, text_count: int) -> BenchmarkResult:
    text_path = runner.generate_files("inputs:write_texts", text_count) / "texts.txt"
    clip_directory = runner.generate_files("baseline_models:write_clip")
    # `--towers` names the dual encoder whose tokenizer is used.
    options = f"--texts={text_path}", f"--towers={clip_directory}", "--split=dpa"
    return BenchmarkResult(
        _time_command_with_output(runner, "augment", _generate_graph_file(runner), *options)
    )


def _time_evaluator(image_count: int) -> BenchmarkResult:
    variants = {"sgbench, from scene graphs": True, "sgbench, from arrays": False} if _HAS_SGBENCH else {}
    baselines = {
        name: time_workload("evaluation:build_sgbench_workload", image_count, includes_conversion)
        for name, includes_conversion in variants.items()
    }
    return BenchmarkResult(time_workload("evaluation:build_evaluator_workload", image_count), baselines)


def _time_evaluate_command(runner: BenchmarkRunner, image_count: int) -> BenchmarkResult:
    directory = runner.generate_files("evaluation:write_graph_files", image_count)
    options = (f"--{name}={directory / name}" for name in ("truth", "predictions"))
    return BenchmarkResult(time_command(CLI_MODULE, "evaluate", *options, "--split=ovdr"))


def _time_convert(runner: BenchmarkRunner) -> BenchmarkResult:
    checkpoint_path = runner.generate_files("random_ovsgtr:write_torch_checkpoint", "swint") / "model.pth"
    return BenchmarkResult(_time_command_with_output(runner, "convert", checkpoint_path))


def _time_checkpoint(runner: BenchmarkRunner, workload_reference: str) -> BenchmarkResult:
    """Times Orbax. The roofline time, a lower bound, is that of one raw file of the same size."""
    orbax_timing, raw_timing = (
        time_workload(workload_reference, runner.create_directory(), is_raw) for is_raw in (False, True)
    )
    return BenchmarkResult(orbax_timing, roofline_seconds=raw_timing.seconds)


def _time_command_with_output(runner: BenchmarkRunner, *arguments: Any) -> Timing:
    output_directory = runner.create_directory()
    timing = time_command(CLI_MODULE, *arguments, f"--out={output_directory}")
    shutil.rmtree(output_directory)
    return timing
