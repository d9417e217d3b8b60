"""Shared by the formats that derive from Visual Genome: its box format, and its image metadata."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import AliasChoices, Field, FiniteFloat, PositiveInt

from ovsgg_jax.datasets.images import has_aspect_ratio, read_image_header
from ovsgg_jax.graphs import Box, SceneGraph

IMAGE_DATA_FILE = "image_data.json"
_MAX_COORDINATE_RATIO = 1.05  # of a coordinate to the image side; boxes can extend slightly beyond the image


@dataclass
class XywhBox:
    """A box as its top-left corner and its size, in pixels."""

    x: FiniteFloat
    y: FiniteFloat
    w: Annotated[FiniteFloat, Field(ge=0)]
    h: Annotated[FiniteFloat, Field(ge=0)]

    @property
    def xyxy(self) -> Box:
        return self.x, self.y, self.x + self.w, self.y + self.h


@dataclass
class ImageMetadata:
    """One entry of image_data.json."""

    image_id: int
    width: PositiveInt
    height: PositiveInt
    file_name: Annotated[str | None, Field(validation_alias=AliasChoices("file_name", "filename"))] = None
    url: str | None = None  # Visual Genome has one for every image.

    @property
    def image_name(self) -> str:
        return self.file_name or f"{self.image_id}.jpg"


def correct_image_size(graph: SceneGraph, corrected: Counter[str], *, scale_boxes: bool) -> SceneGraph:
    """Replaces the size of `graph` with that of its image file, as image_data.json has some wrong sizes.

    If the boxes do not fit the file's size either, the graph is returned unchanged, and `ovsgg prepare`
    reports the image as unusable.

    Args:
        graph: A graph with the size from image_data.json.
        corrected: Receives the count of corrections.
        scale_boxes: Whether the source stores boxes relative to the longer side, instead of in pixels.
    """
    declared_size = graph.width, graph.height
    if graph.image is None or (header := read_image_header(graph.image)) is None:
        return graph
    # A size that matches only before EXIF rotation is not corrected: the boxes would not fit after rotation.
    if declared_size in (header.oriented_size, header.stored_size):
        return graph
    width, height = header.oriented_size
    if has_aspect_ratio(graph, width, height):  # The file is a scaled copy, which needs no correction.
        return graph
    scale = max(width, height) / max(declared_size) if scale_boxes else 1
    boxes = [tuple(scale * value for value in node.box) for node in graph.objects]
    if any(x2 > _MAX_COORDINATE_RATIO * width or y2 > _MAX_COORDINATE_RATIO * height for *_, x2, y2 in boxes):
        return graph
    corrected["image sizes that differed from the image file"] += 1
    nodes = tuple(
        replace(node, box=(x1, y1, x2, y2))
        for node, (x1, y1, x2, y2) in zip(graph.objects, boxes, strict=True)
    )
    return replace(graph, width=width, height=height, objects=nodes)
