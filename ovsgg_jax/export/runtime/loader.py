"""Loads and runs an exported archive, whose format docs/reference/export-format.md describes."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .compiler_options import get_compiler_options
from .preprocessing import (
    FULL_IMAGE_BOX,
    SquarePreprocessing,
    compute_aspect_ratio,
    crop_and_resize,
    deserialize_preprocessing,
)

if TYPE_CHECKING:
    from jaxtyping import UInt8
    from numpy.typing import ArrayLike

FORMAT = "ovsgg-export"
FORMAT_VERSION = 2  # Increase it whenever an archive would need a different loader.
MANIFEST_FILE = "manifest.json"
_EXIF_ORIENTATION_TAG = 0x0112


class ExportedModel:
    """A function from an image to its scene graph.

    Args:
        path: The exported archive.

    Attributes:
        manifest: The contents of manifest.json.
        objects: The object classes that it detects.
        predicates: The predicates that it scores.
    """

    def __init__(self, path: str | Path) -> None:
        with zipfile.ZipFile(path) as archive:
            self.manifest = manifest = json.loads(archive.read(MANIFEST_FILE))
            if manifest["version"] != FORMAT_VERSION:
                raise ValueError(f"{path} has format version {manifest['version']}, not {FORMAT_VERSION}")
            self._preprocessing = deserialize_preprocessing(manifest["views"])  # "views" is its stored key.
            weights = {
                stage: [jax.device_put(np.lib.format.read_array(archive.open(file))) for file in files]
                for stage, files in manifest["weights"].items()
            }
            self._programs = {
                name: jax.tree_util.Partial(
                    self._deserialize_program(name, archive.read(entry["file"])), weights[entry["weights"]]
                )
                for name, entry in manifest["programs"].items()
            }
        self.objects, self.predicates = manifest["objects"], manifest["predicates"]

    def _deserialize_program(self, name: str, content: bytes) -> Any:
        preprocessing = self._preprocessing
        runs_owlvit = (
            isinstance(preprocessing, SquarePreprocessing) and name in preprocessing.get_signatures()
        )
        options = get_compiler_options(prefers_eigen=runs_owlvit)
        return jax.jit(jax.export.deserialize(bytearray(content)).call, compiler_options=options)

    def __call__(self, image: ArrayLike) -> dict[str, Any]:
        """Returns the graph of `image`, an RGB uint8 array, as a dict like a line of a graph file."""
        pixels = _validate_image(image)
        program_name, inputs = self._preprocessing.build_inputs(pixels)
        if size := self.manifest["scorer_image_size"]:
            inputs += (crop_and_resize(pixels, FULL_IMAGE_BOX, size),)
        outputs = self._run_program(program_name, *inputs)
        if crop_size := self.manifest["crop_side"]:
            outputs = self._run_crop_stages(pixels, outputs, crop_size)
        return self._build_graph(outputs, *pixels.shape[:2])

    def _run_program(self, name: str, *inputs: Any) -> Any:
        return jax.device_get(self._programs[name](*inputs))

    def _run_crop_stages(
        self, image: UInt8[np.ndarray, "height width 3"], detections: dict[str, np.ndarray], crop_size: int
    ) -> dict[str, np.ndarray]:
        def embed_box(box_xyxy: np.ndarray) -> np.ndarray:
            return self._run_program("embed", crop_and_resize(image, box_xyxy, crop_size))

        image_embedding = embed_box(FULL_IMAGE_BOX)
        # "corners" and "real" are the format's keys of the xyxy boxes and of their validity mask.
        box_embeddings = [
            embed_box(box_xyxy) if is_valid else np.zeros_like(image_embedding)
            for box_xyxy, is_valid in zip(detections["corners"], detections["real"], strict=True)
        ]
        embeddings = np.stack([image_embedding, *box_embeddings])
        # The program "relate" scores and ranks the object pairs.
        return self._run_program("relate", detections, embeddings, compute_aspect_ratio(image))

    def _build_graph(self, outputs: dict[str, np.ndarray], height: int, width: int) -> dict[str, Any]:
        def get_valid_rows(count_key: str, *columns: np.ndarray) -> zip[tuple[Any, ...]]:
            return zip(*(column[: outputs[count_key]].tolist() for column in columns), strict=True)

        boxes = np.multiply(outputs["boxes"], (width, height) * 2)
        class_indices = outputs["names"]
        objects = get_valid_rows("object_count", class_indices, boxes, outputs["object_scores"])
        triplets = get_valid_rows("triplet_count", outputs["triplets"], outputs["triplet_scores"])
        return {
            "width": width,
            "height": height,
            "objects": [
                {"name": self.objects[class_index], "box": box, "score": score}
                for class_index, box, score in objects
            ],
            "relations": [
                {
                    "subject": subject,
                    "predicate": self.predicates[predicate],
                    "object": object_,
                    "score": score,
                }
                for (subject, predicate, object_), score in triplets
            ],
        }


def _validate_image(image: ArrayLike) -> UInt8[np.ndarray, "height width 3"]:
    # A PIL image in another mode or orientation can have the right shape and dtype but the wrong pixels.
    if (mode := getattr(image, "mode", "RGB")) != "RGB":
        raise ValueError(f'the image is in mode {mode}; call .convert("RGB") on it')
    if hasattr(image, "getexif") and image.getexif().get(_EXIF_ORIENTATION_TAG, 1) > 1:
        raise ValueError("the image is not upright; pass it through PIL.ImageOps.exif_transpose")
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        actual = repr(image) if isinstance(image, str | Path) else f"{pixels.dtype} of shape {pixels.shape}"
        raise ValueError(f"image must be RGB pixels, as uint8 of shape (height, width, 3), not {actual}")
    return pixels
