"""Execution modes of the PyTorch baselines."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

type ExecutionMode = tuple[str, str]
"""A device, and "eager" (float32), "bfloat16" (autocast) or "compiled" (autocast and `torch.compile`)."""


def enable_tensorfloat32() -> None:
    """Lets float32 matmuls use TensorFloat-32 on a GPU, as training in ovsgg_jax does."""
    torch.backends.cuda.matmul.allow_tf32 = True


def prepare_model(model: Any, mode: ExecutionMode) -> Any:
    """Moves `model` to the device of `mode`, compiles it if `mode` requires that, and returns it."""
    device, mode_name = mode
    model.to(device)
    if mode_name == "compiled":
        model.compile()
    return model


@contextlib.contextmanager
def use_mode(mode: ExecutionMode, enable_gradients: bool = False) -> Iterator[None]:
    """Applies the autocast of `mode` and `enable_gradients`, and synchronizes the device on exit."""
    device, mode_name = mode
    with (
        torch.set_grad_enabled(enable_gradients),
        torch.autocast(device, torch.bfloat16, enabled=mode_name != "eager"),
    ):
        yield
    torch.get_device_module(device).synchronize()
