"""Tests the layout of the node-link diagram."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.visualization.diagram import DiagramEdge, compute_layout
from ovsgg_jax.visualization.primitives import Label, Rectangle


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 12), st.integers(0, 9)), max_size=25))
def test_layout_labels_overlap_no_label_or_line(edge_specs):
    nodes = {node: Label("w" * (1 + node * 7 % 11), "red") for node in range(12)}
    edges = [
        DiagramEdge(subject, Label("p" * length, "black"), object_) for subject, length, object_ in edge_specs
    ]
    layout = compute_layout(nodes, edges)
    rectangles = layout.rectangles
    assert len(rectangles) == len(nodes) + len(edges)
    assert not any(first.overlaps(second) for first, second in itertools.combinations(rectangles, 2))
    for edge, (left_line, right_line) in zip(edges, layout.edge_lines, strict=True):
        left_node, right_node = sorted(layout.node_rectangles[node] for node in (edge.subject, edge.object))
        assert left_line[0] == (left_node.right, left_node.center_y)
        assert edge.subject == edge.object or right_line[-1] == (right_node.left, right_node.center_y)
        for (x1, y1), (x2, y2) in [*itertools.pairwise(left_line), *itertools.pairwise(right_line)]:
            assert not any(map(Rectangle(x1, min(y1, y2), x2, max(y1, y2)).overlaps, rectangles))


def test_layout_orders_chain_left_to_right():
    label = Label("x", "red")
    edges = [DiagramEdge(1, label, 0), DiagramEdge(2, label, 1)]
    rectangles = compute_layout(dict.fromkeys(range(3), label), edges).node_rectangles
    assert rectangles[2].right < rectangles[1].left < rectangles[1].right < rectangles[0].left
