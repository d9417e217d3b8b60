"""Converts other formats' boxes and polygons to `Box` and `Mask`."""

from collections.abc import Sequence
from typing import Any

from ovsgg_jax.graphs import Box
from ovsgg_jax.graphs.masks import Mask

COORDINATE_DECIMALS = 6
"""The decimal places of a converted coordinate, so that 0.1 + 0.2 is stored as 0.3."""


def convert_xywh_to_box(x: float, y: float, width: float, height: float) -> Box:
    """Returns the box with the top-left corner (`x`, `y`) and the size (`width`, `height`)."""
    return (
        round(x, COORDINATE_DECIMALS),
        round(y, COORDINATE_DECIMALS),
        round(x + width, COORDINATE_DECIMALS),
        round(y + height, COORDINATE_DECIMALS),
    )


def convert_cxcywh_to_box(center_x: float, center_y: float, width: float, height: float) -> Box:
    """Returns the box with the center (`center_x`, `center_y`) and the size (`width`, `height`)."""
    return convert_xywh_to_box(center_x - width / 2, center_y - height / 2, width, height)


def convert_box_to_xywh(box: Box) -> Box:
    """Returns the top-left corner, the width and the height of `box`."""
    x1, y1, x2, y2 = box
    return x1, y1, round(x2 - x1, COORDINATE_DECIMALS), round(y2 - y1, COORDINATE_DECIMALS)


def compute_bounding_box(xs: Sequence[float], ys: Sequence[float]) -> Box:
    """Returns the smallest box that contains the points with the coordinates `xs` and `ys`."""
    return convert_xywh_to_box(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))


def rasterize_polygons(polygons: Sequence[Sequence[float]], width: int, height: int) -> Mask:
    """Returns the union of polygons as a mask, by COCO's rasterization.

    Args:
        polygons: Each is x1, y1, x2, y2, ... in pixels, with at least three points.
        width: The image's width.
        height: The image's height.
    """
    from faster_coco_eval import mask as coco_mask

    parts: Any = coco_mask.frPyObjects([list(polygon) for polygon in polygons], height, width)
    encoded = coco_mask.merge(parts)
    return Mask((height, width), encoded["counts"].decode())
