"""Converts an image to an exported detector's input arrays.

An export contains one named program, a serialized `jax.export` function, for each set of input shapes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .geometry import (
    ImageSize,
    compute_resized_size,
    compute_tile_boxes,
    convert_to_pixel_box,
    pad_to_size_bucket,
    select_size_bucket,
)
from .resampling import BICUBIC, BILINEAR, resize_image

if TYPE_CHECKING:
    from jaxtyping import Float, UInt8

Signatures = dict[str, tuple[jax.ShapeDtypeStruct, ...]]  # the input shapes of each program, by name
FULL_IMAGE_BOX = np.array([0, 0, 1, 1], np.float32)
_SQUARE_PROGRAM = "squares"


@dataclasses.dataclass(frozen=True)
class SquarePreprocessing:
    """OWL-ViT's inputs: the image or its tiles resized to squares, each tile's box, and the aspect ratio."""

    image_size: int
    tile_panoramas: bool

    def get_signatures(self) -> Signatures:
        """Returns the input shapes of the only program. With tiling, the number of tiles is symbolic."""
        (tile_count,) = jax.export.symbolic_shape("tiles") if self.tile_panoramas else (1,)
        tiles = jax.ShapeDtypeStruct((tile_count, self.image_size, self.image_size, 3), np.uint8)
        tile_boxes = jax.ShapeDtypeStruct((tile_count, 4), np.float32)
        return {_SQUARE_PROGRAM: (tiles, tile_boxes, jax.ShapeDtypeStruct((), np.float32))}

    def build_inputs(self, image: UInt8[np.ndarray, "height width 3"]) -> tuple[str, tuple[np.ndarray, ...]]:
        """Returns the name of the program for `image`, and its inputs."""
        tile_boxes = compute_tile_boxes(*image.shape[:2]) if self.tile_panoramas else None
        if tile_boxes is None:
            tile_boxes = FULL_IMAGE_BOX[None]
        tiles = np.stack([self._build_tile(image, box) for box in tile_boxes])
        return _SQUARE_PROGRAM, (tiles, tile_boxes, compute_aspect_ratio(image))

    def _build_tile(
        self, image: UInt8[np.ndarray, "height width 3"], box_xyxy: Float[np.ndarray, "4"]
    ) -> UInt8[np.ndarray, "size size 3"]:
        return crop_and_resize(image, box_xyxy, self.image_size)


@dataclasses.dataclass(frozen=True)
class PaddedSquarePreprocessing(SquarePreprocessing):
    """OWLv2's inputs: those of OWL-ViT, but each tile keeps its aspect ratio and is padded to a square."""

    def _build_tile(
        self, image: UInt8[np.ndarray, "height width 3"], box_xyxy: Float[np.ndarray, "4"]
    ) -> UInt8[np.ndarray, "size size 3"]:
        x1, y1, x2, y2 = convert_to_pixel_box(box_xyxy, *image.shape[:2])
        size = compute_fitted_size(y2 - y1, x2 - x1, self.image_size)
        return pad_to_square(resize_image(image[y1:y2, x1:x2], size, BILINEAR))


@dataclasses.dataclass(frozen=True)
class BucketPreprocessing:
    """Grounding DINO's inputs: the fields of a `PaddedImage`, padded to one of `size_buckets`."""

    short_side: int
    long_side: int
    query_count: int
    size_buckets: Sequence[ImageSize]

    def get_signatures(self) -> Signatures:
        """Returns the input shapes of each size bucket's program."""
        size = jax.ShapeDtypeStruct((2,), np.int32)
        return {
            _format_program_name(bucket): (jax.ShapeDtypeStruct((*bucket, 3), np.uint8), size, size)
            for bucket in self.size_buckets
        }

    def build_inputs(self, image: UInt8[np.ndarray, "height width 3"]) -> tuple[str, tuple[np.ndarray, ...]]:
        """Returns the name of the program for `image`, and its inputs."""
        size = compute_resized_size(image.shape[0], image.shape[1], self.short_side, self.long_side)
        bucket = select_size_bucket(size, self.size_buckets)
        inputs = pad_to_size_bucket(resize_image(image, size, BILINEAR), bucket, self.query_count)
        return _format_program_name(bucket), inputs


Preprocessing = SquarePreprocessing | BucketPreprocessing

# For each `kind` in the manifest: its class, and the manifest key of each field in order. The export format
# fixes these strings, so they differ from the class and field names.
_MANIFEST_SCHEMAS: dict[str, tuple[type[Preprocessing], tuple[str, ...]]] = {
    "Squares": (SquarePreprocessing, ("side", "divides_panoramas")),
    "PaddedSquares": (PaddedSquarePreprocessing, ("side", "divides_panoramas")),
    "Canvases": (BucketPreprocessing, ("short_side", "long_side", "queries", "shapes")),
}


def serialize_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Returns the manifest's entry for `preprocessing`."""
    for kind, (preprocessing_class, keys) in _MANIFEST_SCHEMAS.items():
        if type(preprocessing) is preprocessing_class:
            return {"kind": kind} | dict(zip(keys, dataclasses.astuple(preprocessing), strict=True))
    raise TypeError(f"{type(preprocessing).__name__} has no manifest schema")


def deserialize_preprocessing(entry: dict[str, Any]) -> Preprocessing:
    """Returns the preprocessing that the manifest's `entry` describes."""
    preprocessing_class, keys = _MANIFEST_SCHEMAS[entry["kind"]]
    return preprocessing_class(*(entry[key] for key in keys))


def crop_and_resize(
    image: UInt8[np.ndarray, "height width 3"], box_xyxy: Float[np.ndarray, "4"], size: int
) -> UInt8[np.ndarray, "size size 3"]:
    """Crops the normalized `box_xyxy` from `image`, and resizes it bicubically to `size` x `size`."""
    x1, y1, x2, y2 = convert_to_pixel_box(box_xyxy, *image.shape[:2])
    return resize_image(image[y1:y2, x1:x2], (size, size), BICUBIC)


def compute_fitted_size(height: int, width: int, long_side: int) -> ImageSize:
    """Returns (`height`, `width`) scaled to a long side of `long_side`, and at least 1x1."""
    scale = long_side / max(height, width)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def pad_to_square(image: UInt8[np.ndarray, "height width 3"]) -> UInt8[np.ndarray, "side side 3"]:
    """Pads `image` with zeros at the bottom or right."""
    height, width = image.shape[:2]
    side = max(height, width)
    return np.pad(image, [(0, side - height), (0, side - width), (0, 0)])


def compute_aspect_ratio(image: UInt8[np.ndarray, "height width 3"]) -> Float[np.ndarray, ""]:
    """Returns the width of `image` divided by its height."""
    return np.array(image.shape[1] / image.shape[0], np.float32)


def _format_program_name(bucket: ImageSize) -> str:
    return f"{bucket[0]}x{bucket[1]}"
