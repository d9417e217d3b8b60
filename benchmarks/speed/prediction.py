"""Benchmarks of prediction, through the Python API and through `ovsgg predict`.

The layout scorer predicts relations from class names and boxes. The visual scorer, which is the default
model, adds image features. A cold start has an empty compilation and weight cache, and a warm start does not.
"""

from functools import partial
from pathlib import Path

from benchmarks.speed.runner import BenchmarkRunner
from benchmarks.speed.settings import BOXES_PER_IMAGE, DEFAULT_IMAGE_SIZE, STREAMED_BATCH_COUNT, ImageSize
from benchmarks.speed.table import BenchmarkResult, Benchmarks
from benchmarks.speed.timing import (
    CLI_MODULE,
    Timing,
    call_function,
    divide_timings,
    time_command,
    time_workload,
)
from benchmarks.speed.training import generate_visual_scorer, train_frozen_encoder_model

_METHOD_LABELS = {
    "ovsgtr": "OvSGTR Swin-T",
    "visual": "Default model",
    "finetune": "Fine-tuned",
    "dpa": "DPA-SGG",
}
_BACKBONE_LABELS = {"swint": "Swin-T", "swinb": "Swin-B"}
_SMALL_IMAGE_SIZE, _LARGE_IMAGE_SIZE = (480, 640), (800, 1333)
_CLASS_COUNT, _PREDICATE_COUNT = 150, 50
_OVSGTR_CASES = (
    ("swint", DEFAULT_IMAGE_SIZE, _CLASS_COUNT),
    ("swint", _SMALL_IMAGE_SIZE, _CLASS_COUNT),
    ("swint", _LARGE_IMAGE_SIZE, _CLASS_COUNT),
    ("swint", (437, 911), 37),
    ("swint", DEFAULT_IMAGE_SIZE, 5),
    ("swint", DEFAULT_IMAGE_SIZE, 1200),
    ("swinb", _SMALL_IMAGE_SIZE, _CLASS_COUNT),
    ("swinb", _LARGE_IMAGE_SIZE, _CLASS_COUNT),
)
_FROZEN_ENCODER_CASES = (
    ("visual", _SMALL_IMAGE_SIZE, 5),
    ("visual", _SMALL_IMAGE_SIZE, _CLASS_COUNT),
    ("visual", _SMALL_IMAGE_SIZE, 1200),
    ("visual", _LARGE_IMAGE_SIZE, _CLASS_COUNT),
    ("visual", (3000, 4000), _CLASS_COUNT),
    ("finetune", _SMALL_IMAGE_SIZE, _CLASS_COUNT),
    ("finetune", _SMALL_IMAGE_SIZE, 1200),
    ("dpa", _SMALL_IMAGE_SIZE, _CLASS_COUNT),
    ("dpa", _SMALL_IMAGE_SIZE, 1200),
)
_MAX_BASELINE_IMAGE_COUNT = 20
_ACCELERATOR_BATCH_SIZE = 16
_INTERFACES = "Python", "command"
# Unlike VG150's predicates, the default ones need no sentence encoder.
_DEFAULT_CLASSES_INTERFACE = "Python with its default classes"
_HOST_METRICS = "wall time", "CPU time of the main thread", "CPU time of the workers"


def list_benchmarks(runner: BenchmarkRunner) -> Benchmarks:
    """Yields the prediction benchmarks for the device of `runner`."""
    for backbone, image_size, class_count in _OVSGTR_CASES:
        name = _format_name(f"OvSGTR {_BACKBONE_LABELS[backbone]}", image_size, class_count)
        yield name, partial(_time_ovsgtr, runner, backbone, image_size, class_count)
    batch_size = runner.batch_size if runner.is_cpu else _ACCELERATOR_BATCH_SIZE
    if batch_size > 1:
        name = _format_name(_METHOD_LABELS["ovsgtr"], DEFAULT_IMAGE_SIZE, _CLASS_COUNT)
        yield (
            f"{name}, per image at batch size {batch_size}",
            partial(_time_ovsgtr, runner, "swint", DEFAULT_IMAGE_SIZE, _CLASS_COUNT, batch_size),
        )
    for method in ("visual", "ovsgtr"):
        for metric_name in _HOST_METRICS:
            name = f"{_METHOD_LABELS[method]}, host code per 600x1000 image, {metric_name}"
            yield name, partial(_time_host_code, runner, method, metric_name)
    for method, image_size, class_count in _FROZEN_ENCODER_CASES:
        name = _format_name(_METHOD_LABELS[method], image_size, class_count)
        yield name, partial(_time_frozen_encoder_model, runner, method, image_size, class_count)
    name = _format_name("Layout scorer", _SMALL_IMAGE_SIZE, _CLASS_COUNT)
    yield name, partial(_time_frozen_encoder_model, runner, "layout", _SMALL_IMAGE_SIZE, _CLASS_COUNT)
    yield "Default model, exported archive, 480x640, 150 classes", partial(_time_archive, runner)
    for method, label in _METHOD_LABELS.items():
        for interface in (*_INTERFACES, _DEFAULT_CLASSES_INTERFACE) if method == "visual" else _INTERFACES:
            yield (
                f"{label}, {interface}, cold start",
                partial(_time_startup, runner, method, interface, False),
            )
            yield f"{label}, {interface}, warm start", partial(_time_startup, runner, method, interface, True)
        for image_count in (20, 200) if method == "visual" else (4,):
            name = f"{label}, command, per image of {image_count} with mixed sizes"
            yield name, partial(_time_directory, runner, method, image_count)


def _format_name(label: str, image_size: ImageSize, class_count: int) -> str:
    return f"{label}, Python, {image_size[0]}x{image_size[1]}, {class_count:,} classes"


def _time_ovsgtr(
    runner: BenchmarkRunner, backbone: str, image_size: ImageSize, class_count: int, batch_size: int = 1
) -> BenchmarkResult:
    timing = time_workload(
        "predictor:build_prediction_workload",
        runner.generate_files("random_ovsgtr:write_ovsgtr_model", backbone),
        runner.dtype,
        runner.generate_files("inputs:write_annotated_images", 1, image_size),
        class_count,
        image_size,
        batch_size,
    )
    class_counts = class_count, _PREDICATE_COUNT
    baselines = runner.time_baseline(
        "Grounding DINO",
        "grounding_dino:build_forward_workload",
        runner.generate_files("baseline_models:write_grounding_dino", backbone),
        (image_size,),
        class_counts,
        batch_size,
    )
    flop_count = sum(call_function("roofline:count_ovsgtr_flops", backbone, image_size, class_counts))
    return BenchmarkResult(
        timing.divide_by(1 if batch_size == 1 else batch_size * STREAMED_BATCH_COUNT),
        divide_timings(baselines, batch_size),
        runner.compute_roofline_seconds(flop_count),
    )


def _time_host_code(runner: BenchmarkRunner, method: str, metric_name: str) -> BenchmarkResult:
    batch_size = max(runner.batch_size, 2)  # With 1, images are preprocessed one at a time.
    timing = runner.call_cached(
        time_workload,
        "host_code:build_host_workload",
        _generate_model(runner, method),
        runner.generate_files("inputs:write_annotated_images", 1, DEFAULT_IMAGE_SIZE),
        _CLASS_COUNT,
        DEFAULT_IMAGE_SIZE if method == "ovsgtr" else None,
        batch_size,
    )
    seconds = (timing.seconds, *timing.first_result)[_HOST_METRICS.index(metric_name)]
    return BenchmarkResult(timing._replace(seconds=seconds).divide_by(batch_size * STREAMED_BATCH_COUNT))


def _time_archive(runner: BenchmarkRunner) -> BenchmarkResult:
    image_directory = runner.generate_files("inputs:write_annotated_images", 1, _SMALL_IMAGE_SIZE)
    archive_directory = runner.generate_files("archive:write_archive", _generate_model(runner, "visual"))
    timing = time_workload("archive:build_archive_workload", archive_directory, image_directory)
    baselines = _time_onnx_runtime(runner, image_directory, _CLASS_COUNT)
    return BenchmarkResult(timing, baselines, _compute_encoder_roofline(runner, "visual"))


def _time_frozen_encoder_model(
    runner: BenchmarkRunner, method: str, image_size: ImageSize, class_count: int
) -> BenchmarkResult:
    image_directory = runner.generate_files("inputs:write_annotated_images", 1, image_size)
    arguments = _generate_model(runner, method), runner.dtype, image_directory, class_count
    timing = time_workload("predictor:build_prediction_workload", *arguments)
    baselines = _time_baselines(runner, method, image_directory, class_count)
    if method != "dpa":
        baselines |= _time_onnx_runtime(runner, image_directory, class_count)
    return BenchmarkResult(timing, baselines, _compute_encoder_roofline(runner, method))


def _time_onnx_runtime(runner: BenchmarkRunner, image_directory: Path, class_count: int) -> dict[str, Timing]:
    if not runner.is_cpu:
        return {}
    owlvit_directory = runner.generate_files("baseline_models:write_owlvit")
    onnx_directory = runner.generate_files("encoders:write_owlvit_onnx", owlvit_directory, class_count)
    arguments = "onnx_runtime:build_owlvit_workload", onnx_directory, image_directory
    return {"OWL-ViT, ONNX Runtime": runner.call_cached(time_workload, *arguments)}


def _time_startup(runner: BenchmarkRunner, method: str, interface: str, is_warm: bool) -> BenchmarkResult:
    image_directory = runner.generate_files("inputs:write_annotated_images", 1, _LARGE_IMAGE_SIZE)
    cold_timing, warm_timing = runner.call_cached(
        _time_cold_and_warm_start, runner, method, interface, image_directory
    )
    baselines = _time_baselines(runner, method, image_directory, _CLASS_COUNT, repeat=False)
    if is_warm and method == "visual":  # Like a warm start, ONNX Runtime reads a model converted earlier.
        onnx_timings = _time_onnx_runtime(runner, image_directory, _CLASS_COUNT)
        baselines |= {name: timing.to_startup_timing() for name, timing in onnx_timings.items()}
    return BenchmarkResult(warm_timing if is_warm else cold_timing, baselines)


def _time_cold_and_warm_start(
    runner: BenchmarkRunner, method: str, interface: str, image_directory: Path
) -> tuple[Timing, Timing]:
    model_directory = _generate_model(runner, method)  # Generating it must not fill the empty cache.
    if interface == "command":
        return runner.time_cold_and_warm_start(partial(_time_command, runner, method, image_directory))
    class_count = None if interface == _DEFAULT_CLASSES_INTERFACE else _CLASS_COUNT
    arguments = model_directory, runner.dtype, image_directory, class_count
    return runner.time_cold_and_warm_start(
        partial(time_workload, "predictor:build_prediction_workload", *arguments, repeat=False)
    )


def _time_directory(runner: BenchmarkRunner, method: str, image_count: int) -> BenchmarkResult:
    """Times the entire process, including visualizations, after a run that fills the compilation cache."""
    _time_command(runner, method, runner.generate_files("inputs:write_annotated_images", 4, None))
    image_directory = runner.generate_files("inputs:write_annotated_images", image_count, None)
    timing = _time_command(runner, method, image_directory)
    baselines = {}
    if image_count <= _MAX_BASELINE_IMAGE_COUNT:
        baselines = _time_baselines(runner, method, image_directory, _CLASS_COUNT, repeat=False)
    roofline_seconds = None if method == "ovsgtr" else _compute_encoder_roofline(runner, method)
    return BenchmarkResult(
        timing.divide_by(image_count), divide_timings(baselines, image_count), roofline_seconds
    )


def _time_command(runner: BenchmarkRunner, method: str, image_directory: Path) -> Timing:
    inputs = [image_directory / "graphs.jsonl", "--given-objects"] if method == "dpa" else [image_directory]
    return time_command(
        CLI_MODULE,
        "predict",
        *inputs,
        f"--model={_generate_model(runner, method)}",
        f"--dtype={runner.dtype}",
        f"--out={runner.create_directory()}",
        "--objects=vg150",
        "--predicates=vg150",
    )


def _generate_model(runner: BenchmarkRunner, method: str) -> Path:
    if method == "ovsgtr":
        return runner.generate_files("random_ovsgtr:write_ovsgtr_model", "swint")
    if method == "layout":
        return runner.generate_files("baseline_models:write_owlvit")
    if method == "visual":
        return generate_visual_scorer(runner)
    return train_frozen_encoder_model(runner, method).workdir


def _time_baselines(
    runner: BenchmarkRunner, method: str, image_directory: Path, class_count: int, repeat: bool = True
) -> dict[str, Timing]:
    time_baseline = partial(runner.time_baseline, repeat=repeat)
    if method == "ovsgtr":
        return time_baseline(
            "Grounding DINO",
            "grounding_dino:build_forward_workload",
            runner.generate_files("baseline_models:write_grounding_dino", "swint"),
            call_function("inputs:compute_resized_sizes", image_directory),
            (class_count, _PREDICATE_COUNT),
        )
    if method == "dpa":
        clip_directory = runner.generate_files("baseline_models:write_clip")
        return time_baseline("CLIP", "encoders:build_clip_workload", clip_directory, image_directory)
    owlvit_directory = runner.generate_files("baseline_models:write_owlvit")
    return time_baseline(
        "OWL-ViT", "encoders:build_owlvit_workload", owlvit_directory, image_directory, class_count
    )


def _compute_encoder_roofline(runner: BenchmarkRunner, method: str) -> float:
    if method == "dpa":  # It encodes the image and a crop of each box.
        writer_reference, pass_count = "baseline_models:write_clip", 1 + BOXES_PER_IMAGE
    else:
        writer_reference, pass_count = "baseline_models:write_owlvit", 1
    flop_count = runner.call_cached(
        call_function, "roofline:count_image_encoder_flops", runner.generate_files(writer_reference)
    )
    if method in ("visual", "finetune"):
        dinov2_directory = runner.generate_files("baseline_models:write_dinov2")
        flop_count += runner.call_cached(call_function, "roofline:count_dinov2_flops", dinov2_directory)
    return runner.compute_roofline_seconds(pass_count * flop_count)
