"""Drawing primitives: rectangles, labels, and solid or dashed lines."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ovsgg_jax.visualization.fonts import select_font

Point = tuple[float, float]
LABEL_HEIGHT = 24
_FONT_SIZE, _LABEL_PADDING = 15, 7
_DASH_LENGTH, _DASH_GAP = 7, 5


class Label(NamedTuple):
    """The text and style of a node or an edge. Novel classes are `dashed`."""

    text: str
    color: str
    dashed: bool = False

    @property
    def width(self) -> int:
        return math.ceil(select_font(self.text, _FONT_SIZE).getlength(self.text)) + 2 * _LABEL_PADDING


class Rectangle(NamedTuple):
    """An axis-aligned rectangle. The y axis points down."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_label(cls, label: Label, left: float, top: float) -> "Rectangle":
        """Returns the bounds of `label` when its top left corner is at (`left`, `top`)."""
        return cls(left, top, left + label.width, top + LABEL_HEIGHT)

    @property
    def center_y(self) -> float:
        return (self.top + self.bottom) / 2

    @property
    def area(self) -> float:
        return (self.right - self.left) * (self.bottom - self.top)

    def overlaps(self, other: "Rectangle") -> bool:
        """Returns whether this rectangle intersects `other`. A shared edge does not count."""
        overlaps_in_x = self.left < other.right and other.left < self.right
        return overlaps_in_x and self.top < other.bottom and other.top < self.bottom


class Painter:
    """Draws on an image in layout units.

    Args:
        image: The image to modify.
        scale: Pixels per layout unit. Drawing at a larger scale and then downsampling antialiases the lines.
    """

    def __init__(self, image: Image.Image, scale: int = 1) -> None:
        self._image_draw, self._scale = ImageDraw.Draw(image), scale

    def draw_line(self, points: Sequence[Point], color: str, width: float, dashed: bool = False) -> None:
        """Draws a polyline through `points`, with the stroke `color` and `width`, and optionally `dashed`."""
        for stroke in _split_into_dashes(points) if dashed else [points]:
            self._image_draw.line(self._to_pixels(stroke), color, round(width * self._scale))

    def draw_outline(self, rectangle: Rectangle, color: str, width: float, dashed: bool = False) -> None:
        """Draws the border of `rectangle`. The other arguments are those of `draw_line`."""
        left, top, right, bottom = rectangle
        points = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
        self.draw_line(points, color, width, dashed)

    def draw_arrowhead(self, tip: Point, direction: int, color: str) -> None:
        """Draws a triangle in `color` at `tip`. It points right if `direction` is 1, and left if it is -1."""
        x, y = tip
        points = [tip, (x - 9 * direction, y - 4.5), (x - 9 * direction, y + 4.5)]
        self._image_draw.polygon(self._to_pixels(points), color)

    def draw_text(self, label: Label, rectangle: Rectangle) -> None:
        """Draws the text of `label`, centered in `rectangle`."""
        center = (rectangle.left + rectangle.right) / 2 * self._scale, rectangle.center_y * self._scale
        font = select_font(label.text, _FONT_SIZE * self._scale)
        self._image_draw.text(center, label.text, label.color, font, anchor="mm")

    def draw_boxed_label(self, label: Label, rectangle: Rectangle) -> None:
        """Draws `label` in `rectangle`: white on its color or, if dashed, colored on white with a border."""
        fill_color = "white" if label.dashed else label.color
        self._image_draw.rectangle(self._to_pixels([rectangle[:2], rectangle[2:]]), fill_color)
        if label.dashed:
            self.draw_outline(rectangle, label.color, 2, dashed=True)
        self.draw_text(label if label.dashed else label._replace(color="white"), rectangle)

    def _to_pixels(self, points: Sequence[Point]) -> list[float]:
        return [value * self._scale for point in points for value in point]


def _split_into_dashes(points: Sequence[Point]) -> list[list[Point]]:
    arc_lengths = [0, *itertools.accumulate(itertools.starmap(math.dist, itertools.pairwise(points)))]
    dash_starts = np.arange(0, arc_lengths[-1], _DASH_LENGTH + _DASH_GAP)
    samples = dash_starts[:, None] + np.linspace(0, _DASH_LENGTH, 3)
    coordinates = [np.interp(samples, arc_lengths, axis) for axis in zip(*points, strict=True)]
    return np.stack(coordinates, axis=-1).tolist()
