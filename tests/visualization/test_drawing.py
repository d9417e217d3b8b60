"""Tests `SceneGraph.draw`, and the graph's other representations: text, notebook output and networkx."""

import io
import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFont

from ovsgg_jax import InputError, Node, Relation, SceneGraph
from ovsgg_jax.visualization.drawing import position_box_labels
from ovsgg_jax.visualization.fonts import select_font
from ovsgg_jax.visualization.primitives import Label, Rectangle

NODES = (Node("man", (10, 10, 40, 50), 0.9), Node("horse", (30, 20, 70, 55)), Node("Man", (60, 5, 75, 15)))
GRAPH = SceneGraph(None, 80, 60, NODES, (Relation(0, "riding", 1, 0.5), Relation(0, "on", 1)))
IMAGE_COLOR = (10, 200, 90)
IMAGE = Image.new("RGB", (80, 60), IMAGE_COLOR)
BACKGROUND_PIXEL = (20, 600)  # No box or label covers this pixel of the drawing.


def test_box_labels_do_not_overlap_and_stay_inside_panel():
    box = Rectangle(290, 0, 310, 20)
    boxes, labels = dict.fromkeys(range(25), box), dict.fromkeys(range(25), Label("person", "red"))
    rectangles = list(position_box_labels(boxes, labels, 320, 320).values())
    assert len(rectangles) == 25
    assert not any(first.overlaps(second) for first, second in itertools.combinations([box, *rectangles], 2))
    assert all(min(rectangle) >= 0 and max(rectangle) <= 320 for rectangle in rectangles)


def test_draw_uses_argument_or_image_file_or_blank_background(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    drawing = replace(GRAPH, image=str(tmp_path / "a.png")).draw()
    assert drawing.getpixel(BACKGROUND_PIXEL) == IMAGE_COLOR
    assert drawing.tobytes() == GRAPH.draw(np.asarray(IMAGE)).tobytes()
    for image_path in (None, str(tmp_path / "missing.png")):
        assert replace(GRAPH, image=image_path).draw().getpixel(BACKGROUND_PIXEL) == (238, 238, 238)


def test_draw_rejects_image_with_other_aspect_ratio():
    with pytest.raises(InputError, match="would be misaligned"):
        GRAPH.draw(IMAGE.rotate(90, expand=True))


def test_draw_dashes_novel_boxes():
    def is_horse_box_dashed(novel):
        top_edge = np.asarray(GRAPH.draw(IMAGE, novel=novel))[207, 560:700]
        return (top_edge == IMAGE_COLOR).all(axis=1).any()

    assert not is_horse_box_dashed(["man"])
    assert is_horse_box_dashed(["HORSE"])
    assert is_horse_box_dashed(lambda name: name == "horse")


@pytest.mark.parametrize("image_size", [(1, 1), (30_000, 10), (10, 30_000)])
def test_draw_bounds_output_size_for_extreme_inputs(image_size):
    nodes = (Node("a\nb\0" * 500, (-1e9, -5, 1e9, 1e9)), Node("$x$ <b>", (0, 0, 0, 0)))
    drawing = SceneGraph(None, *image_size, nodes, (Relation(0, "on", 1),) * 100).draw(novel=lambda _: True)
    assert min(drawing.size) >= 320
    assert max(drawing.size) < 2000


def test_select_font_falls_back_for_missing_glyphs(monkeypatch):
    try:
        ImageFont.truetype("DejaVuSans.ttf")
    except OSError:
        pytest.skip("DejaVu is not installed")
    monkeypatch.setenv("OVSGG_FONT", "DejaVuSerif.ttf")
    assert select_font("café Ω", 15).getname()[0] == "DejaVu Serif"
    assert select_font("כלב", 15).getname()[0] == "DejaVu Sans"


def test_repr_jpeg_returns_drawing():
    assert Image.open(io.BytesIO(GRAPH._repr_jpeg_())).size == GRAPH.draw().size


def test_graph_str_numbers_duplicate_names_and_escapes_control_characters():
    assert str(GRAPH) == "man #1 - riding - horse (0.500)\nman #1 - on - horse\nUnrelated: Man #2"
    graph = SceneGraph(None, 9, 9, (Node("\x1b[2J\n犬", (0, 0, 1, 1)),), (Relation(0, "<b>\u202e", 0),))
    assert str(graph) == r"\x1b[2J\n犬 - <b>\u202e - \x1b[2J\n犬"


def test_to_networkx_preserves_parallel_edges_through_graphml():
    networkx = pytest.importorskip("networkx")
    graph = networkx.parse_graphml("".join(networkx.generate_graphml(GRAPH.to_networkx())), node_type=int)
    assert graph.nodes[0] == {"name": "man", "score": 0.9, "x1": 10, "y1": 10, "x2": 40, "y2": 50}
    assert list(graph.edges(data="predicate")) == [(0, 1, "riding"), (0, 1, "on")]
    assert (len(graph), graph.graph["width"]) == (3, 80)


def test_graphs_package_imports_no_drawing_or_array_library():
    code = "import sys, ovsgg_jax.graphs; print(*{'PIL', 'numpy', 'networkx', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
