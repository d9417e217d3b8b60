"""A left-to-right node-link diagram of a scene graph: subject, predicate, object.

Object columns alternate with predicate columns, and every subtree has its own rows. Lines curve only in the
gaps between columns, so a label never overlaps another label or a line.
"""

import graphlib
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from ovsgg_jax.visualization.primitives import LABEL_HEIGHT, Label, Painter, Point, Rectangle

_ROW_HEIGHT, _COLUMN_GAP, _MARGIN = 34, 48, 16
_SUPERSAMPLING_FACTOR = 2
_PREFERRED_MAX_OBJECT_COLUMNS = 4  # An edge points left if that avoids exceeding this count.
_MIN_WIDTH = 360

_Endpoints = tuple[int, int]
"""The left and right nodes of an edge."""


class DiagramEdge(NamedTuple):
    """A relation between the nodes with the indices `subject` and `object`."""

    subject: int
    label: Label
    object: int


class DiagramLayout(NamedTuple):
    """The geometry of a diagram.

    Attributes:
        node_rectangles: The bounds of each node's label.
        edge_rectangles: The bounds of each edge's label.
        edge_lines: For each edge, the polylines from its left node to its label and on to its right node.
    """

    node_rectangles: dict[int, Rectangle]
    edge_rectangles: list[Rectangle]
    edge_lines: list[tuple[list[Point], list[Point]]]

    @property
    def rectangles(self) -> list[Rectangle]:
        return [*self.node_rectangles.values(), *self.edge_rectangles]


def draw_diagram(
    nodes: Mapping[int, Label], edges: Sequence[DiagramEdge], available_size: int = 0
) -> Image.Image:
    """Draws the diagram of a graph.

    Args:
        nodes: The label of each node, by index.
        edges: The edges, in descending order of score.
        available_size: The diagram is enlarged by 1.5 if it then fits in a square with this side, in pixels.
    """
    layout = compute_layout(nodes, edges)
    width = math.ceil(max((rectangle.right for rectangle in layout.rectangles), default=0)) + _MARGIN
    height = math.ceil(max((rectangle.bottom for rectangle in layout.rectangles), default=0)) + _MARGIN
    scale = _SUPERSAMPLING_FACTOR + 1 if 1.5 * max(width, height) <= available_size else _SUPERSAMPLING_FACTOR
    image = Image.new("RGB", (width * scale, height * scale), "white")
    painter = Painter(image, scale)
    for edge, rectangle, lines in zip(edges, layout.edge_rectangles, layout.edge_lines, strict=True):
        left_line, right_line = lines
        # Each line has the color of the node that it touches, so that converging lines can be distinguished.
        subject_color, object_color = nodes[edge.subject].color, nodes[edge.object].color
        points_right = layout.node_rectangles[edge.subject].left < layout.node_rectangles[edge.object].left
        painter.draw_line(left_line, subject_color if points_right else object_color, 1.5, edge.label.dashed)
        painter.draw_line(right_line, object_color if points_right else subject_color, 1.5, edge.label.dashed)
        if points_right:
            painter.draw_arrowhead(right_line[-1], 1, object_color)
        else:  # At the node, the arrowhead would appear to belong to the node's outgoing edges too.
            painter.draw_arrowhead((rectangle.left - 9, rectangle.center_y), -1, object_color)
        painter.draw_text(edge.label, rectangle)
    for node, rectangle in layout.node_rectangles.items():
        painter.draw_boxed_label(nodes[node], rectangle)
    return image.reduce(_SUPERSAMPLING_FACTOR)


def compute_layout(nodes: Mapping[int, Label], edges: Sequence[DiagramEdge]) -> DiagramLayout:
    """Returns the positions of `nodes` and `edges`, which are as in `draw_diagram`."""
    edge_endpoints = _orient_edges(edges)
    node_columns = _assign_columns(edge_endpoints)
    node_rows, edge_rows = _assign_rows(edge_endpoints, node_columns)

    widths: dict[int, int] = defaultdict(int)  # Even grid columns contain objects, and odd ones predicates.
    for node, column in node_columns.items():
        widths[2 * column] = max(widths[2 * column], nodes[node].width)
    for edge, (left_node, _) in zip(edges, edge_endpoints, strict=True):
        grid_column = 2 * node_columns[left_node] + 1
        widths[grid_column] = max(widths[grid_column], edge.label.width)
    strides = (widths[grid_column] + _COLUMN_GAP for grid_column in range(len(widths)))
    column_lefts = list(itertools.accumulate(strides, initial=_MARGIN))

    def center_in_cell(label: Label, grid_column: int, row: float) -> Rectangle:
        left = column_lefts[grid_column] + (widths[grid_column] - label.width) / 2
        return Rectangle.from_label(label, left, _MARGIN + row * _ROW_HEIGHT)

    node_rectangles = {
        node: center_in_cell(nodes[node], 2 * column, node_rows[node])
        for node, column in node_columns.items()
    }
    layout = DiagramLayout(node_rectangles, [], [])
    for index, (left_node, right_node) in enumerate(edge_endpoints):
        grid_column = 2 * node_columns[left_node] + 1
        rectangle = center_in_cell(edges[index].label, grid_column, edge_rows[index])
        left_line = right_line = _route_line(node_rectangles[left_node], rectangle, column_lefts[grid_column])
        if left_node != right_node:
            gap_right = column_lefts[2 * node_columns[right_node]]
            right_line = _route_line(rectangle, node_rectangles[right_node], gap_right)
        layout.edge_rectangles.append(rectangle)
        layout.edge_lines.append((left_line, right_line))
    _add_isolated_nodes(layout, {node: label for node, label in nodes.items() if node not in node_columns})
    return layout


def _orient_edges(edges: Sequence[DiagramEdge]) -> list[_Endpoints]:
    """Chooses the direction of each edge greedily, so that edges with higher scores take precedence."""
    edge_endpoints: list[_Endpoints] = []

    def compute_cost(endpoints: _Endpoints) -> float:
        try:
            return max(
                _PREFERRED_MAX_OBJECT_COLUMNS, max(_assign_columns([*edge_endpoints, endpoints]).values()) + 1
            )
        except graphlib.CycleError:
            return math.inf

    for subject, _, object_ in edges:
        edge_endpoints.append(min((subject, object_), (object_, subject), key=compute_cost))
    return edge_endpoints


def _assign_columns(edge_endpoints: Sequence[_Endpoints]) -> dict[int, int]:
    """Assigns each node to the first column after all of its predecessors."""
    predecessors: dict[int, list[int]] = {node: [] for endpoints in edge_endpoints for node in endpoints}
    for left_node, right_node in edge_endpoints:
        if left_node != right_node:
            predecessors[right_node].append(left_node)
    columns = dict.fromkeys(predecessors, 0)
    for node in graphlib.TopologicalSorter(predecessors).static_order():
        columns[node] = max((columns[predecessor] + 1 for predecessor in predecessors[node]), default=0)
    return columns


def _assign_rows(
    edge_endpoints: Sequence[_Endpoints], columns: Mapping[int, int]
) -> tuple[dict[int, float], dict[int, float]]:
    """Returns the rows of the nodes and edges, from a depth-first search that gives each leaf a new row."""
    node_rows: dict[int, float] = {}
    edge_rows: dict[int, float] = {}
    unused_rows = itertools.count()

    def visit_node(node: int) -> float:
        rows = []
        for index, (left_node, right_node) in enumerate(edge_endpoints):
            if left_node == node:
                is_visited = right_node == node or right_node in node_rows
                edge_rows[index] = next(unused_rows) if is_visited else visit_node(right_node)
                rows.append(edge_rows[index])
        node_rows[node] = (rows[0] + rows[-1]) / 2 if rows else next(unused_rows)
        return node_rows[node]

    def get_last_successor_row(root: int) -> float:
        return max((node_rows.get(right, -1) for left, right in edge_endpoints if left == root), default=-1)

    # To keep the lines short, the next root is the one whose successor has the most recently assigned row.
    while roots := [node for node, column in columns.items() if column == 0 and node not in node_rows]:
        visit_node(max(roots, key=get_last_successor_row))
    return node_rows, edge_rows


def _route_line(left: Rectangle, right: Rectangle, gap_right: float) -> list[Point]:
    """Returns a horizontal polyline with a curve in the column gap that ends at `gap_right`."""
    curve_left, curve_width = gap_right - _COLUMN_GAP + 2, _COLUMN_GAP - 10
    y_offset, fractions = right.center_y - left.center_y, [step / 16 for step in range(17)]
    curve = [
        (curve_left + curve_width * t, left.center_y + y_offset * t * t * (3 - 2 * t)) for t in fractions
    ]
    return [(left.right, left.center_y), *curve, (right.left, right.center_y)]


def _add_isolated_nodes(layout: DiagramLayout, nodes: Mapping[int, Label]) -> None:
    """Appends `nodes` to `layout` in wrapped rows below the connected nodes."""
    rectangles = layout.rectangles
    max_right = max([_MIN_WIDTH, *(rectangle.right for rectangle in rectangles)])
    left, top = _MARGIN, max((rectangle.bottom + LABEL_HEIGHT for rectangle in rectangles), default=_MARGIN)
    for node, label in nodes.items():
        if left > _MARGIN and left + label.width > max_right:
            left, top = _MARGIN, top + _ROW_HEIGHT
        layout.node_rectangles[node] = Rectangle.from_label(label, left, top)
        left += label.width + _ROW_HEIGHT - LABEL_HEIGHT
