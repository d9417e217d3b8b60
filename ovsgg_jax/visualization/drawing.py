"""Draws a scene graph as two panels: the boxes on the image, and a node-link diagram."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from ovsgg_jax.datasets.images import ImageInput, check_aspect_ratio, load_graph_image, open_image
from ovsgg_jax.errors import InputError, escape_unprintable
from ovsgg_jax.graphs import SceneGraph, normalize_name
from ovsgg_jax.visualization.diagram import DiagramEdge, draw_diagram
from ovsgg_jax.visualization.primitives import LABEL_HEIGHT, Label, Painter, Rectangle

_MAX_IMAGE_WIDTH, _MAX_IMAGE_HEIGHT = 880, 620
_MIN_PANEL_SIZE = 320  # Leaves space for the labels of a very narrow image.
_MAX_UNRELATED_OBJECTS = 12  # objects that are in no relation
_MAX_LABEL_LENGTH = 28
# Distinct hues that are dark enough for white text.
_PALETTE = (
    *("#d62728", "#1667c9", "#1b873a", "#c75b00", "#8737c9", "#00818f", "#cc2a8d"),
    *("#737300", "#8c564b", "#263a96", "#4f5b66", "#8e0f3c", "#0b5c47", "#6a5acd"),
)


class GraphPanels(NamedTuple):
    """The components of a drawing.

    Attributes:
        boxes: The image with the objects' boxes and labels.
        diagram: The node-link diagram.
        captions: Lines of text, such as the number of relations that are drawn.
    """

    boxes: Image.Image
    diagram: Image.Image
    captions: list[str]


def draw_graph(
    graph: SceneGraph,
    image: ImageInput | None = None,
    novel: Iterable[str] | Callable[[str], bool] = (),
    top_k: int = 20,
) -> Image.Image:
    """Implements `SceneGraph.draw`: the panels side by side. The arguments are those of `draw_panels`."""
    return _join_panels(draw_panels(graph, image, novel, top_k, available_size=_MAX_IMAGE_HEIGHT))


def draw_panels(
    graph: SceneGraph,
    image: ImageInput | None,
    novel: Iterable[str] | Callable[[str], bool],
    top_k: int,
    available_size: int = 0,
    labels: Sequence[str] | None = None,
) -> GraphPanels:
    """Draws the panels of a graph as separate images.

    Args:
        graph: The graph to draw.
        image: The background. If None, `graph.image` is loaded, or else the background is blank.
        novel: The class names to draw dashed, or a function that tests a name.
        top_k: The maximum number of relations to draw.
        available_size: The diagram is enlarged if it then fits in a square with this side, in pixels.
        labels: One label for each object. Defaults to `graph.format_labels()`.

    Raises:
        InputError: If `image` cannot be read, or its aspect ratio differs from that of `graph`.
    """
    is_novel = novel if callable(novel) else _build_membership_test(novel)
    nodes, edges = _build_nodes_and_edges(graph, labels or graph.format_labels(), is_novel, top_k)
    captions = [] if graph.relations else ["No relations"]
    for kind, drawn_count, total_count in (
        ("relations", len(edges), len(graph.relations)),
        ("objects", len(nodes), len(graph.objects)),
    ):
        if drawn_count < total_count:
            captions.append(f"{drawn_count} of {total_count} {kind}")
    if any(label.dashed for label in (*nodes.values(), *(edge.label for edge in edges))):
        captions.append("Dashed: not in the training vocabulary")
    if image is not None:
        background = check_aspect_ratio(graph, open_image(image, _MAX_IMAGE_HEIGHT))
    else:
        try:
            background = load_graph_image(graph, _MAX_IMAGE_HEIGHT)
        except InputError:
            background = Image.new("RGB", (1, 1), "#eeeeee")
            captions.append("The image is missing or invalid" if graph.image else "No image")
    boxes_panel = _draw_boxes(graph, background, nodes)
    return GraphPanels(boxes_panel, draw_diagram(nodes, edges, available_size), captions)


def downscale_for_drawing(image: Image.Image) -> Image.Image:
    """Returns a copy of `image` that uses less memory, and still has the resolution of a drawing."""
    return image.reduce(max(min(image.size) // _MAX_IMAGE_HEIGHT, 1))


def position_box_labels(
    boxes: Mapping[int, Rectangle], labels: Mapping[int, Label], width: int, height: int
) -> dict[int, Rectangle]:
    """Positions each label near its box, without overlapping other labels or, if possible, small boxes.

    Args:
        boxes: The box of each node, in panel pixels.
        labels: The label of each node.
        width: The width of the panel.
        height: The height of the panel.

    Returns:
        The bounds of each label. A label for which there is no free position is omitted.
    """
    small_boxes = [box for box in boxes.values() if box.area < (3 * LABEL_HEIGHT) ** 2]
    label_rectangles: dict[int, Rectangle] = {}
    # Small boxes have the fewest adjacent positions, so they are handled first.
    for node in sorted(boxes, key=lambda node: boxes[node].area):
        free_rectangles = (
            candidate
            for obstacles in ([*label_rectangles.values(), *small_boxes], label_rectangles.values())
            for candidate in _generate_label_positions(boxes[node], labels[node].width, width, height)
            if not any(map(candidate.overlaps, obstacles))
        )
        if rectangle := next(free_rectangles, None):
            label_rectangles[node] = rectangle
    return label_rectangles


def _generate_label_positions(
    box: Rectangle, label_width: int, width: int, height: int
) -> Iterator[Rectangle]:
    """Yields candidate label bounds: at the corners of `box`, then on a grid in order of distance."""

    def clamp_to_panel(left: float, top: float) -> Rectangle:
        left, top = max(min(left, width - label_width), 0), max(min(top, height - LABEL_HEIGHT), 0)
        return Rectangle(left, top, left + label_width, top + LABEL_HEIGHT)

    for top in (box.top - LABEL_HEIGHT, box.top, box.bottom, box.bottom - LABEL_HEIGHT):
        yield from (clamp_to_panel(box.left, top), clamp_to_panel(box.right - label_width, top))
    grid = itertools.product(range(0, width, 12), range(0, height, 12))
    target = (box.left + box.right - label_width) / 2, box.top
    yield from itertools.starmap(clamp_to_panel, sorted(grid, key=lambda point: math.dist(point, target)))


def _build_membership_test(names: Iterable[str]) -> Callable[[str], bool]:
    keys = set(map(normalize_name, [names] if isinstance(names, str) else names))
    return lambda name: normalize_name(name) in keys


def _build_nodes_and_edges(
    graph: SceneGraph, labels: Sequence[str], is_novel: Callable[[str], bool], top_k: int
) -> tuple[dict[int, Label], list[DiagramEdge]]:
    relations = graph.relations[:top_k]
    related_indices = dict.fromkeys(index for edge in relations for index in (edge.subject, edge.object))
    drawn_indices = [*related_indices, *graph.get_unrelated_indices()[:_MAX_UNRELATED_OBJECTS]]
    nodes = {
        index: Label(_truncate_label(labels[index]), color, is_novel(graph.objects[index].name))
        for index, color in zip(drawn_indices, itertools.cycle(_PALETTE))
    }
    edges = []
    for edge in relations:
        label = Label(_truncate_label(escape_unprintable(edge.predicate)), "black", is_novel(edge.predicate))
        edges.append(DiagramEdge(edge.subject, label, edge.object))
    return nodes, edges


def _truncate_label(text: str) -> str:
    """Removes the middle of a long `text`, since its end may be an object's number."""
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 9]}...{text[-6:]}"


def _draw_boxes(graph: SceneGraph, image: Image.Image, labels: Mapping[int, Label]) -> Image.Image:
    scale = min(_MAX_IMAGE_WIDTH / graph.width, _MAX_IMAGE_HEIGHT / graph.height)
    width, height = (max(round(size * scale), 1) for size in (graph.width, graph.height))
    panel = Image.new("RGB", (max(width, _MIN_PANEL_SIZE), max(height, _MIN_PANEL_SIZE)), "white")
    origin = (panel.width - width) // 2, (panel.height - height) // 2
    panel.paste(image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2), origin)

    def project_box(node: int) -> Rectangle:
        # The inset keeps the outline visible when a box covers the full image.
        coordinates = zip(graph.objects[node].box, origin * 2, (width, height) * 2, strict=True)
        return Rectangle(
            *(offset + max(min(value * scale, size - 2), 1) for value, offset, size in coordinates)
        )

    boxes, painter = {node: project_box(node) for node in labels}, Painter(panel)
    label_rectangles = position_box_labels(boxes, labels, *panel.size)
    for node in reversed(boxes):
        painter.draw_outline(boxes[node], "white", 5, labels[node].dashed)  # Adds contrast on dark images.
        painter.draw_outline(boxes[node], labels[node].color, 3, labels[node].dashed)
    for node, rectangle in label_rectangles.items():
        box, (x, y) = boxes[node], (rectangle.left, rectangle.center_y)
        nearest_point = min(max(x, box.left), box.right), min(max(y, box.top), box.bottom)
        painter.draw_line([(x, y), nearest_point], labels[node].color, 2)
    for node, rectangle in label_rectangles.items():
        painter.draw_boxed_label(labels[node], rectangle)
    return panel


def _join_panels(panels: GraphPanels) -> Image.Image:
    boxes_panel, diagram, captions = panels
    caption_labels = [Label(caption, "#666666") for caption in captions]
    sidebar_height = diagram.height + LABEL_HEIGHT * len(caption_labels)
    width = boxes_panel.width + max([diagram.width, *(label.width + 18 for label in caption_labels)])
    canvas = Image.new("RGB", (width, max(boxes_panel.height, sidebar_height + 8)), "white")
    sidebar_top = (canvas.height - sidebar_height) // 2
    canvas.paste(boxes_panel, (0, (canvas.height - boxes_panel.height) // 2))
    canvas.paste(diagram, (boxes_panel.width, sidebar_top))
    for row, label in enumerate(caption_labels):
        top = sidebar_top + diagram.height + row * LABEL_HEIGHT
        Painter(canvas).draw_text(label, Rectangle.from_label(label, boxes_panel.width + 9, top))
    return canvas
