"""The license texts and model cards that must accompany a copy of this project's code or weights."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import Array

from ovsgg_jax.registry import PACKAGED_MODEL_DIRECTORIES

_MODEL_CARD_FILE = "MODEL_CARD.txt"
_LICENSE_FILES = ("LICENSE", "NOTICE")


def collect_model_cards(weights: Sequence[Array | np.ndarray]) -> dict[str, bytes]:
    """Returns {"MODEL_CARD.txt": content} with the card of each bundled pretrained model in `weights`.

    The result is empty if `weights` contains none of the models that ship with this package.
    """
    cards = [
        (directory / _MODEL_CARD_FILE).read_bytes()
        for directory in PACKAGED_MODEL_DIRECTORIES.values()
        if _contains_model(weights, directory)
    ]
    return {_MODEL_CARD_FILE: b"\n\n".join(cards)} if cards else {}


def read_license_files() -> dict[str, bytes]:
    """Returns the contents of LICENSE and NOTICE by file name, from the checkout or the installed wheel."""
    checkout = Path(__file__).parents[2]
    if all((checkout / name).is_file() for name in ("pyproject.toml", *_LICENSE_FILES)):
        return {name: (checkout / name).read_bytes() for name in _LICENSE_FILES}
    files = importlib.metadata.files("ovsgg-jax") or ()
    return {file.name: file.read_binary() for file in files if file.name in _LICENSE_FILES}


def _contains_model(weights: Sequence[Array | np.ndarray], model_directory: Path) -> bool:
    """Compares tensor values, which also detects a model that was copied or embedded in another one."""
    (params_path,) = model_directory.glob("*.safetensors")
    largest_tensor = max(safetensors.numpy.load_file(params_path).values(), key=np.size)
    return any(
        array.shape == largest_tensor.shape and np.array_equal(array, largest_tensor.astype(array.dtype))
        for array in weights
    )
