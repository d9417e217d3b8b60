"""A synthetic dataset of colored shapes, on which the `tiny` presets train in a minute or two."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ovsgg_jax.graphs import Box, Node, Relation, SceneGraph, write_graphs
from ovsgg_jax.storage.files import write_file_atomically

IMAGE_SIZE = 64
# The color and the vertex count of each class.
SHAPE_STYLES = {
    "red circle": ((240, 40, 40), 32),
    "green square": ((40, 220, 60), 4),
    "blue hexagon": ((60, 80, 255), 6),
    "yellow circle": ((250, 230, 40), 32),
    "white square": ((250, 250, 250), 4),
    "purple hexagon": ((220, 60, 240), 6),
}
NOVEL_OBJECTS, NOVEL_PREDICATES = ("white square", "purple hexagon"), ("below",)
SPLIT_SIZES = {"pretraining": 2000, "train": 2000, "validation": 50, "test": 200}


def shapes_file(directory: Path, split: str) -> Path:
    """Returns the graph file of a split, and generates it with its images on first use.

    Args:
        directory: Where the dataset is stored.
        split: A key of `SPLIT_SIZES`. Each split has its own random seed.
    """
    path = directory / f"{split}.jsonl"
    if not path.exists():
        (directory / split).mkdir(parents=True, exist_ok=True)
        graphs = _generate_scenes(directory / split, SPLIT_SIZES[split], seed=list(SPLIT_SIZES).index(split))
        with write_file_atomically(path) as temporary_path:
            write_graphs(temporary_path, graphs)
    return path


def _generate_scenes(directory: Path, image_count: int, seed: int) -> Iterator[SceneGraph]:
    """Saves `image_count` images in `directory`, and yields their graphs."""
    rng = np.random.default_rng(seed)
    for index in range(image_count):
        nodes, path = _sample_shapes(rng), directory / f"{index}.png"
        _render_image(nodes).save(path, compress_level=1)
        yield SceneGraph(str(path), IMAGE_SIZE, IMAGE_SIZE, nodes, tuple(_compute_relations(nodes)))


def _sample_shapes(rng: np.random.Generator) -> tuple[Node, ...]:
    """Returns three or four shapes that do not overlap."""
    names = rng.choice(list(SHAPE_STYLES), rng.integers(3, 5), replace=False).tolist()
    boxes: list[Box] = []
    while len(boxes) < len(names):
        side = int(rng.integers(14, 20))
        x, y = rng.integers(IMAGE_SIZE - side + 1, size=2).tolist()
        if all(x >= x2 or y >= y2 or x + side <= x1 or y + side <= y1 for x1, y1, x2, y2 in boxes):
            boxes.append((x, y, x + side, y + side))
    return tuple(map(Node, names, boxes))


def _compute_relations(nodes: tuple[Node, ...]) -> Iterator[Relation]:
    """Yields the spatial relations. Shapes that are diagonal to each other have none."""
    centers = [np.add(node.box[:2], node.box[2:]) / 2 for node in nodes]
    for subject, object_ in itertools.permutations(range(len(nodes)), 2):
        dx, dy = centers[object_] - centers[subject]
        if abs(dx) > 1.5 * abs(dy):
            yield Relation(subject, "left of" if dx > 0 else "right of", object_)
        elif abs(dy) > 1.5 * abs(dx):
            yield Relation(subject, "above" if dy > 0 else "below", object_)


def _render_image(nodes: tuple[Node, ...]) -> Image.Image:
    # The classifier receives no coordinates, and a model this small cannot infer them, so a color gradient
    # in the background encodes the position.
    rows, columns = np.indices((IMAGE_SIZE, IMAGE_SIZE)) * 120 // IMAGE_SIZE
    image = Image.fromarray(np.stack([columns, rows, np.full_like(rows, 40)], axis=-1).astype(np.uint8))
    drawing = ImageDraw.Draw(image)
    for node in nodes:
        (x1, y1, x2, y2), (color, vertex_count) = node.box, SHAPE_STYLES[node.name]
        radius = (x2 - x1 - 1) / 2 * (2**0.5 if vertex_count == 4 else 1)
        drawing.regular_polygon(((x1 + x2 - 1) / 2, (y1 + y2 - 1) / 2, radius), vertex_count, fill=color)
    return image
