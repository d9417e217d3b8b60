"""The geometry of resizing, padding and tiling an image for a detector. Sizes are (height, width)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, Int, UInt8

ImageSize = tuple[int, int]
_STRIDES = (8, 16)  # of Grounding DINO's two finest feature levels, which every variant has

# OWL-ViT's tiling of a panorama, which is an image whose elongation (long side / short side) exceeds
# MAX_UNTILED_ELONGATION. The overlap is in multiples of the image's short side.
MAX_UNTILED_ELONGATION = 2.4
TILE_ELONGATION = 1.5
_TILE_OVERLAP = 0.5
_MAX_TILE_COUNT = 12


def compute_resized_size(height: int, width: int, short_side: int, long_side: int) -> ImageSize:
    """Scales (`height`, `width`) to the largest size within the limits `short_side` and `long_side`."""
    short_length, long_length = sorted((height, width))
    resized_short = (
        short_side
        if short_side * long_length <= long_side * short_length
        else round(long_side * short_length / long_length)
    )
    resized_short = max(resized_short, 1)
    # Rounding the short side can push the long side past `long_side`, and it must still fit a size bucket.
    resized_long = min(resized_short * long_length // short_length, round_up_to_stride(long_side))
    return (resized_short, resized_long) if height <= width else (resized_long, resized_short)


def select_size_bucket(size: Sequence[int], buckets: Sequence[ImageSize]) -> ImageSize:
    """Returns the first of `buckets`, the allowed padded sizes, that can hold an image of `size`."""
    return next(bucket for bucket in buckets if bucket[0] >= size[0] and bucket[1] >= size[1])


def pad_to_size_bucket(
    image: UInt8[np.ndarray, "height width 3"], bucket: ImageSize, query_count: int
) -> tuple[UInt8[np.ndarray, "bucket_height bucket_width 3"], Int[np.ndarray, "2"], Int[np.ndarray, "2"]]:
    """Zero-pads an image at the bottom and right.

    Args:
        image: The resized image.
        bucket: The padded size.
        query_count: The number of image tokens that the detector selects as queries.

    Returns:
        The fields of a `PaddedImage`: the pixels, the unpadded size, and the extent, which is the size of
        the top left region that the detector processes.
    """
    size, pixels = image.shape[:2], np.zeros((*bucket, 3), np.uint8)
    pixels[: size[0], : size[1]] = image
    # If the image has fewer than `query_count` tokens, the detector must process its padding too.
    extent = size if count_image_tokens(size) >= query_count else bucket
    return pixels, np.array(size, np.int32), np.array(extent, np.int32)


def round_up_to_stride(length: float) -> int:
    """Rounds `length` up to a multiple of the finest feature stride."""
    return math.ceil(length / _STRIDES[0]) * _STRIDES[0]


def count_image_tokens(size: Sequence[int]) -> int:
    """Returns the number of tokens in the two finest feature levels of an image of `size`."""
    return sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in _STRIDES)


def compute_tile_boxes(height: int, width: int) -> Float[np.ndarray, "tiles 4"] | None:
    """Returns overlapping normalized xyxy tiles of a `height` x `width` panorama. Other images give None."""
    elongation = max(width, height) / min(width, height)
    if elongation <= MAX_UNTILED_ELONGATION:
        return None
    length_without_overlap = elongation - _TILE_OVERLAP
    tile_count = min(math.ceil(length_without_overlap / (TILE_ELONGATION - _TILE_OVERLAP)), _MAX_TILE_COUNT)
    tile_fraction = max(TILE_ELONGATION, length_without_overlap / tile_count + _TILE_OVERLAP) / elongation
    axis = int(height > width)
    boxes = np.tile(np.array([0, 0, 1, 1], np.float32), (tile_count, 1))
    boxes[:, axis] = np.linspace(0, 1 - tile_fraction, tile_count)
    boxes[:, axis + 2] = np.minimum(boxes[:, axis] + tile_fraction, 1)
    return boxes


def convert_to_pixel_box(
    box_xyxy: Float[np.ndarray, "4"], height: int, width: int
) -> tuple[int, int, int, int]:
    """Converts the normalized `box_xyxy` to pixels, clipped to `height` x `width` and at least 1x1."""
    size = np.array([width, height])
    top_left = np.rint(box_xyxy[:2] * size).clip(0, size - 1)
    bottom_right = np.rint(box_xyxy[2:] * size).clip(top_left + 1, size)
    x1, y1, x2, y2 = map(int, (*top_left, *bottom_right))
    return x1, y1, x2, y2
