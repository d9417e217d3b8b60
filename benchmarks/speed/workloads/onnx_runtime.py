"""The OWL-ViT baseline in ONNX Runtime on the CPU, including image decoding. It does not import PyTorch."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image

ONNX_FILE_NAME = "model.onnx"
_PIXEL_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
_PIXEL_STD = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


def build_owlvit_workload(model_directory: Path, image_directory: Path) -> Callable[[], None]:
    """Returns a workload that detects objects in each JPEG file of `image_directory`.

    `model_directory` is an output of `encoders.write_owlvit_onnx`.
    """
    # Imported here because the PyTorch baselines import this module, and their start-up is timed.
    import onnxruntime

    session = onnxruntime.InferenceSession(model_directory / ONNX_FILE_NAME)

    def run_workload() -> None:
        for path in image_directory.glob("*.jpg"):
            session.run(None, {"pixels": load_pixels(path)})

    return run_workload


def load_pixels(path: Path) -> Float[np.ndarray, "1 3 768 768"]:
    """Returns the image at `path` after OWL-ViT's preprocessing."""
    pixels = np.asarray(Image.open(path).resize((768, 768), Image.Resampling.BICUBIC), np.float32)
    return np.ascontiguousarray(((pixels / 255 - _PIXEL_MEAN) / _PIXEL_STD).transpose(2, 0, 1)[None])
