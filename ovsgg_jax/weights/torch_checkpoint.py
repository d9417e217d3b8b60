"""Reads the tensors of a PyTorch checkpoint without executing any code from it."""

import argparse
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any

from ovsgg_jax.errors import InputError
from ovsgg_jax.extras import build_missing_extra_error
from ovsgg_jax.weights.conversion import StateDict


def import_torch() -> ModuleType:
    """Returns the `torch` module.

    Raises:
        InputError: If PyTorch is not installed, or is too old to load a checkpoint safely.
    """
    try:
        import torch
    except ImportError:
        raise build_missing_extra_error("convert", "reading a .pth checkpoint needs PyTorch") from None
    if torch.__version__ < "2.6":  # TorchVersion compares as a version, not as a string.
        raise build_missing_extra_error(
            "convert", f"PyTorch {torch.__version__} cannot read a .pth checkpoint safely"
        )
    return torch


def read_state_dict(path: Path) -> StateDict:
    """Returns the model's tensors in float32, from the training checkpoint or the state dict at `path`.

    Raises:
        InputError: If the file is corrupt, would execute code, or contains no state dict.
    """
    torch = import_torch()
    checkpoint = _load_checkpoint(torch, path)
    state_dict = checkpoint.get("model", checkpoint) if isinstance(checkpoint, dict) else None
    if (
        not isinstance(state_dict, dict)
        or not state_dict
        or not all(map(torch.is_tensor, state_dict.values()))
    ):
        raise InputError(f"{path} is a PyTorch file, but contains no state dict")
    return {
        str(key).removeprefix("module."): tensor.detach().float().numpy()
        for key, tensor in state_dict.items()
    }


def _load_checkpoint(torch: ModuleType, path: Path) -> Any:
    # The official checkpoints include the training options, as a Namespace.
    with torch.serialization.safe_globals([argparse.Namespace]):
        is_archive = zipfile.is_zipfile(path)
        try:
            if is_archive and (unsafe_globals := torch.serialization.get_unsafe_globals_in_checkpoint(path)):
                raise InputError(
                    f"{path} is unsafe: loading it would execute {', '.join(sorted(unsafe_globals))}, "
                    "and a checkpoint may contain only tensors and primitive values"
                )
            # Memory mapping avoids reading the optimizer state. Only the ZIP format supports it.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
        except (InputError, PermissionError, MemoryError):
            raise
        except Exception as error:  # The unpickler raises many exception types on arbitrary bytes.
            raise InputError(
                f"{path} is not a PyTorch checkpoint of tensors and primitive values, or is incomplete; "
                "if it was downloaded, download it again"
            ) from error
