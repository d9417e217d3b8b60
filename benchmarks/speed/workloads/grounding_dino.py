"""The Grounding DINO baseline from transformers. It predicts no relations. Inputs are on the device."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import GroundingDinoForObjectDetection

from benchmarks.speed.settings import BOXES_PER_IMAGE, ClassCounts, ImageSize, build_object_classes
from benchmarks.speed.workloads.pytorch import ExecutionMode, enable_tensorfloat32, prepare_model, use_mode
from ovsgg_jax.graphs import VG150_PREDICATES


def build_forward_workload(
    mode: ExecutionMode,
    model_directory: Path,
    image_sizes: Sequence[ImageSize],
    class_counts: ClassCounts,
    batch_size: int = 1,
) -> Callable[[], None]:
    """Returns a workload that runs a forward pass on `batch_size` images of each of `image_sizes`.

    Args:
        mode: The PyTorch device and compilation setting.
        model_directory: A checkpoint in the format of transformers.
        image_sizes: The size of each batch's images.
        class_counts: The numbers of object classes and predicates in the prompt.
        batch_size: The number of images per forward pass.
    """
    batches = [_build_inputs(mode, model_directory, size, class_counts, batch_size) for size in image_sizes]
    model = prepare_model(_load_model(model_directory, batches[0]), mode)

    def run_workload() -> None:
        with use_mode(mode):
            for inputs in batches:
                model(**inputs)

    return run_workload


def build_step_workload(
    mode: ExecutionMode,
    model_directory: Path,
    image_size: ImageSize,
    class_counts: ClassCounts,
    batch_size: int,
    has_teacher: bool,
) -> Callable[[], None]:
    """Returns a workload that runs one training step, with a teacher's forward pass if `has_teacher`.

    As in OvSGTR's training, both backbones are frozen and the detector has no dropout.

    Args:
        mode: The PyTorch device and compilation setting.
        model_directory: A checkpoint in the format of transformers.
        image_size: The size of the images.
        class_counts: The numbers of object classes and predicates in the prompt.
        batch_size: The number of images per step.
        has_teacher: Whether the step includes a teacher's forward pass.
    """
    enable_tensorfloat32()
    inputs = _build_inputs(mode, model_directory, image_size, class_counts, batch_size)
    student = _load_model(model_directory, inputs, auxiliary_loss=True, dropout=0.0).train()
    for backbone in (student.model.backbone, student.model.text_backbone):
        backbone.requires_grad_(False)
    student = prepare_model(student, mode)
    teacher = prepare_model(_load_model(model_directory, inputs), mode) if has_teacher else None
    optimizer = torch.optim.AdamW([param for param in student.parameters() if param.requires_grad], 1e-5)
    targets = {
        "class_labels": torch.arange(BOXES_PER_IMAGE),
        "boxes": 0.2 + 0.4 * torch.rand(BOXES_PER_IMAGE, 4),
    }
    labels = [{key: value.to(mode[0]) for key, value in targets.items()}] * batch_size

    def run_workload() -> None:
        if teacher is not None:
            with use_mode(mode):
                teacher(**inputs)
        with use_mode(mode, enable_gradients=True):
            loss = student(**inputs, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()

    return run_workload


def _build_inputs(
    mode: ExecutionMode,
    model_directory: Path,
    image_size: ImageSize,
    class_counts: ClassCounts,
    batch_size: int,
) -> dict[str, torch.Tensor]:
    (object_count, predicate_count), device = class_counts, mode[0]
    prompt = ". ".join(build_object_classes(object_count) + VG150_PREDICATES[:predicate_count]) + "."
    token_ids = Tokenizer.from_file(str(model_directory / "tokenizer.json")).encode(prompt).ids
    return {
        "pixel_values": torch.randn(batch_size, 3, *image_size).to(device),
        "input_ids": torch.tensor([token_ids] * batch_size).to(device),
    }


def _load_model(model_directory: Path, inputs: dict[str, torch.Tensor], **overrides: Any) -> Any:
    # The default `max_text_len` would truncate the prompt to 256 tokens.
    return GroundingDinoForObjectDetection.from_pretrained(
        model_directory, max_text_len=inputs["input_ids"].shape[1], **overrides
    )
