"""Benchmarks of the training step of each config, run through `python -m ovsgg_jax.main`.

The configs `ovd`, `ovr` and `ovdr` are OvSGTR with novel objects, novel predicates and both. The layout
scorer predicts relations from class names and boxes, and the visual scorer adds image features.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.speed.runner import BenchmarkRunner
from benchmarks.speed.settings import BOXES_PER_IMAGE, DEFAULT_IMAGE_SIZE
from benchmarks.speed.table import BenchmarkResult, Benchmarks
from benchmarks.speed.timing import TRAINER_MODULE, Timing, call_function, time_command, time_workload

_IMAGE_COUNT = 100  # enough to contain every class
_FROZEN_ENCODER_BATCH_SIZES = {
    "finetune": 16,
    "ovsgtr_owlvit": 16,
    "pretrain:owlvit": 16,
    "layout": 512,
    "visual": 256,
    "dpa": 2,
}
_CONFIGS_WITH_DISTILLATION = ("ovr", "ovdr")
# The numbers of object and predicate classes in each config's prompt.
_CLASS_COUNTS = {
    "closed": (150, 0),
    "ovd": (105, 0),
    "ovr": (150, 35),
    "ovdr": (105, 35),
    "pretrain": (150, 50),
}


class TimedTrainingRun(NamedTuple):
    step_timing: Timing
    workdir: Path


def list_benchmarks(runner: BenchmarkRunner) -> Benchmarks:
    """Yields the training benchmarks for the batch size of `runner`."""
    for config_name in _CLASS_COUNTS:
        name = f"Step of {config_name}:swint, 600x1000, batch size {runner.batch_size}"
        yield name, partial(_time_ovsgtr, runner, config_name)
    yield "Matcher within a step of ovdr:swint", partial(_time_matcher, runner)
    for config_name, batch_size in _FROZEN_ENCODER_BATCH_SIZES.items():
        name = f"Step of {config_name}, batch size {batch_size}"
        yield name, partial(_time_frozen_encoder_step, runner, config_name)
    yield (
        "Step of dpa, batch size 8, without the trainer",
        partial(_time_dpa, runner, "dpa:build_jax_step_workload", "dpa:build_pytorch_step_workload"),
    )
    yield (
        "DPA-SGG prompt embeddings, 30 classes and 50 predicates",
        partial(_time_dpa, runner, "dpa:build_jax_prompt_workload", "dpa:build_pytorch_prompt_workload"),
    )


def train_frozen_encoder_model(runner: BenchmarkRunner, config_name: str) -> TimedTrainingRun:
    """Returns a short training run of `config_name`, whose encoders are frozen. `runner` caches it."""
    return runner.call_cached(_train_frozen_encoder_model, runner, config_name)


def generate_visual_scorer(runner: BenchmarkRunner) -> Path:
    """Returns the directory of the default model on encoders with random weights, which `runner` caches."""
    encoder_directories = (
        runner.generate_files(f"baseline_models:write_{name}")
        for name in ("owlvit", "dinov2", "sentence_encoder")
    )
    return runner.generate_files("baseline_models:write_visual_scorer", *encoder_directories)


def _train_frozen_encoder_model(runner: BenchmarkRunner, config_name: str) -> TimedTrainingRun:
    settings: dict[str, Any] = {
        "data.train": runner.generate_files("inputs:write_annotated_images", 24, (480, 640)) / "graphs.jsonl",
        "batch_size": _FROZEN_ENCODER_BATCH_SIZES[config_name],
    }
    if config_name == "dpa":
        clip_directory = runner.generate_files("baseline_models:write_clip")
        # `model.towers` names the frozen image and text encoders.
        settings |= {"model.towers": clip_directory, "data.split": "closed"}
        return _run_trainer(runner, config_name, 1, settings)
    owlvit_directory = runner.generate_files("baseline_models:write_owlvit")
    if config_name == "layout":
        # The optional files: `data.extra` has partially annotated graphs, `data.wording` text-only triplets.
        settings |= {"model.text_encoder": owlvit_directory, "data.extra": "", "data.wording": ""}
    elif config_name == "finetune":
        settings |= {"start": generate_visual_scorer(runner)}  # `start` is the initial checkpoint.
    elif config_name == "visual":
        settings |= {
            "start": owlvit_directory,  # the packaged layout scorer, with this text encoder
            "model.detector": owlvit_directory,
            "model.image_encoder": runner.generate_files("baseline_models:write_dinov2"),
            "model.sentence_encoder": runner.generate_files("baseline_models:write_sentence_encoder"),
            "data.actions": "",  # the optional graphs that annotate only human actions
        }
    else:
        settings |= {"model.detector": owlvit_directory}
    return _run_trainer(runner, config_name, 50, settings)


def _time_frozen_encoder_step(runner: BenchmarkRunner, config_name: str) -> BenchmarkResult:
    return BenchmarkResult(train_frozen_encoder_model(runner, config_name).step_timing)


def _time_ovsgtr(runner: BenchmarkRunner, config_name: str) -> BenchmarkResult:
    baselines = _time_ovsgtr_baselines(runner, config_name)
    backbone_flops, detector_flops, _ = call_function(
        "roofline:count_ovsgtr_flops", "swint", DEFAULT_IMAGE_SIZE, _CLASS_COUNTS[config_name]
    )
    # The backward pass costs two forward passes, and the teacher one more. The backbone is frozen.
    detector_pass_count = 4 if config_name in _CONFIGS_WITH_DISTILLATION else 3
    flop_count = runner.batch_size * (backbone_flops + detector_pass_count * detector_flops)
    timing = runner.call_cached(_time_ovsgtr_step, runner, config_name)
    return BenchmarkResult(timing, baselines, runner.compute_roofline_seconds(flop_count))


def _time_ovsgtr_baselines(runner: BenchmarkRunner, config_name: str) -> dict[str, Timing]:
    model_directory = runner.generate_files("baseline_models:write_grounding_dino", "swint")
    has_teacher = config_name in _CONFIGS_WITH_DISTILLATION
    # The baseline's step is slow, so configs share one timing, which uses the shortest of their prompts.
    step_arguments = (
        "grounding_dino:build_step_workload",
        model_directory,
        DEFAULT_IMAGE_SIZE,
        _CLASS_COUNTS["ovdr" if has_teacher else "ovd"],
        runner.batch_size,
    )
    baselines: dict[str, Any] = {}
    if has_teacher:
        baselines |= runner.time_baseline("Grounding DINO step with teacher", *step_arguments, True)
    if not has_teacher or config_name == "ovdr":
        baselines |= runner.time_baseline("Grounding DINO step", *step_arguments, False)
    if config_name == "ovdr":
        baselines |= runner.time_baseline(
            "Grounding DINO forward pass",
            "grounding_dino:build_forward_workload",
            model_directory,
            (DEFAULT_IMAGE_SIZE,),
            (150, 50),
            runner.batch_size,
        )
    return baselines


def _time_ovsgtr_step(runner: BenchmarkRunner, config_name: str) -> Timing:
    data_directory = runner.generate_files("inputs:write_annotated_images", _IMAGE_COUNT, DEFAULT_IMAGE_SIZE)
    settings = {
        "start": runner.generate_files("random_ovsgtr:write_ovsgtr_model", "swint"),
        "model.dtype": runner.dtype,
        "data.train": data_directory / "graphs.jsonl",
        "data.short_side": DEFAULT_IMAGE_SIZE[0],
        "data.long_side": DEFAULT_IMAGE_SIZE[1],
        "data.crop": False,
        "data.rescale": False,
        "batch_size": runner.batch_size,
        "compare_every": 0,  # disables the periodic comparison with the teacher
    }
    return _run_trainer(runner, f"{config_name}:swint", 1 if runner.is_cpu else 10, settings).step_timing


def _run_trainer(
    runner: BenchmarkRunner, config_name: str, log_every: int, settings: dict[str, Any]
) -> TimedTrainingRun:
    settings = settings | {"steps": 4 * log_every, "log_every": log_every, "validate_every": 10_000}
    overrides = [f"--config.{key}={value}" for key, value in settings.items()]
    workdir = runner.create_directory()
    timing = time_command(
        TRAINER_MODULE, f"--config={config_name}", f"--workdir={workdir}", *overrides, line_prefix="step "
    )
    return TimedTrainingRun(timing.divide_by(log_every), workdir)


def _time_matcher(runner: BenchmarkRunner) -> BenchmarkResult:
    """Matches the student's encoder and six decoder outputs, and the teacher's, on correlated costs."""
    timing = time_workload("matching:build_jax_workload", 8 * runner.batch_size, BOXES_PER_IMAGE, True)
    return BenchmarkResult(timing, {"Full step": runner.call_cached(_time_ovsgtr_step, runner, "ovdr")})


def _time_dpa(runner: BenchmarkRunner, jax_reference: str, pytorch_reference: str) -> BenchmarkResult:
    clip_directory = runner.generate_files("baseline_models:write_clip")
    timing = time_workload(jax_reference, clip_directory)
    baselines = runner.time_baseline("CLIP", pytorch_reference, clip_directory)
    if "CLIP" in baselines and runner.is_cpu:
        actual, expected = timing.first_result, baselines["CLIP"].first_result
        if not math.isclose(actual, expected, rel_tol=1e-4):
            raise RuntimeError(f"{jax_reference} returned {actual}, but {pytorch_reference} {expected}")
    return BenchmarkResult(timing, baselines)
