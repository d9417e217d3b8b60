"""Size buckets: the few shapes to which resized images are padded, to limit recompilation.

All sizes are (height, width). An image token is one position in the detector's feature maps.
"""

import math
from collections.abc import Iterable

import numpy as np
import PIL.Image

from ovsgg_jax.errors import InputError
from ovsgg_jax.export.runtime.geometry import (
    ImageSize,
    count_image_tokens,
    pad_to_size_bucket,
    round_up_to_stride,
)
from ovsgg_jax.models.inputs import PaddedImage

# The sides of each bucket, as multiples of `short_side`. Infinity means `long_side`.
# Square, 4:3 and 3:2 images need almost no padding.
_INFERENCE_SCALES = ((1, 1), (1, 4 / 3), (1, 3 / 2), (1, math.inf))
# Training also samples smaller sizes, and a batch may mix portrait and landscape images.
_TRAINING_SCALES = ((0.8, 1.2), (1.2, 1.2), (1, 4 / 3), (1, math.inf), (math.inf, math.inf))


def compute_inference_buckets(short_side: int, long_side: int, query_count: int) -> list[ImageSize]:
    """Returns the size buckets for inference, smallest first.

    Args:
        short_side: The length in pixels to which an image's short side is resized.
        long_side: The maximum length of its long side.
        query_count: The detector's number of queries. A bucket has at least this many image tokens.

    Raises:
        InputError: If `short_side` exceeds `long_side`, or is too small for `query_count`.
    """
    return _compute_buckets(_INFERENCE_SCALES, short_side, long_side, query_count)


def compute_training_buckets(short_side: int, long_side: int, query_count: int) -> list[ImageSize]:
    """Returns the size buckets for training. The parameters are those of `compute_inference_buckets`."""
    return _compute_buckets(_TRAINING_SCALES, short_side, long_side, query_count)


def resize_and_pad(
    image: PIL.Image.Image, size: ImageSize, bucket: ImageSize, query_count: int
) -> PaddedImage:
    """Resizes `image` to `size`, and pads its bottom and right to `bucket` for `query_count` queries."""
    pixels = np.asarray(image.resize(size[::-1], PIL.Image.Resampling.BILINEAR))
    return PaddedImage(*pad_to_size_bucket(pixels, bucket, query_count))  # type: ignore[arg-type]


def _compute_buckets(
    scales: Iterable[tuple[float, float]], short_side: int, long_side: int, query_count: int
) -> list[ImageSize]:
    """Returns a bucket for both orientations of each pair in `scales`."""
    if not 0 < short_side <= long_side:
        raise InputError(f"the short side, {short_side}, must be from 1 to the long side, {long_side}")
    if count_image_tokens((round_up_to_stride(short_side),) * 2) < query_count:
        raise InputError(
            f"a short side of {short_side} pixels is too small for a model of {query_count} queries"
        )

    def compute_side(scale: float) -> int:
        return round_up_to_stride(min(scale * short_side, long_side))

    buckets = {
        (compute_side(height_scale), compute_side(width_scale))
        for pair in scales
        for height_scale, width_scale in (pair, pair[::-1])
    }
    usable_buckets = (bucket for bucket in buckets if count_image_tokens(bucket) >= query_count)
    return sorted(usable_buckets, key=lambda bucket: (math.prod(bucket), bucket))
