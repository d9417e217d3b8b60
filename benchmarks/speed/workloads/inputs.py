"""Synthetic images, annotations and texts."""

import csv
import itertools
from pathlib import Path

import numpy as np

from benchmarks.speed.settings import BOXES_PER_IMAGE, ImageSize
from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.datasets.photos import sample_photo as get_sample_image_path
from ovsgg_jax.export.runtime.geometry import compute_resized_size
from ovsgg_jax.graphs import (
    VG150_OBJECTS,
    VG150_PREDICATES,
    Node,
    Relation,
    SceneGraph,
    read_graphs,
    write_graphs,
)

_MIXED_SIZES = ((480, 640), (1333, 800), (1024, 1024), (1080, 1920))
_RELATIONS_PER_IMAGE, _CAPTIONS_PER_IMAGE, _SENTENCES_PER_TEXT = 12, 5, 3
_TEXT_PREDICATES = (
    "sitting on",
    "holding",
    "next to",
    "standing behind",
    "wearing",
    "looking at",
    "under",
    "riding",
)


def write_annotated_images(directory: Path, image_count: int, image_size: ImageSize | None) -> None:
    """Writes `image_count` distinct images, graphs.jsonl and captions.csv in `directory`.

    The images have mixed sizes if `image_size` is None.
    """
    rng, sample_image = np.random.default_rng(0), open_image(get_sample_image_path())
    sizes = itertools.islice(itertools.cycle([image_size] if image_size else _MIXED_SIZES), image_count)
    graphs = []
    for index, (height, width) in enumerate(sizes):
        image_path = directory / f"{index}.jpg"
        sample_image.rotate(index / 10).resize((width, height)).save(image_path, quality=90)
        corners = (np.sort(rng.random((BOXES_PER_IMAGE, 2, 2)), axis=1) * (width, height)).tolist()
        names = np.roll(VG150_OBJECTS, index * BOXES_PER_IMAGE)[:BOXES_PER_IMAGE].tolist()
        objects = tuple(
            Node(name, (*top_left, *bottom_right))
            for name, (top_left, bottom_right) in zip(names, corners, strict=True)
        )
        relations = tuple(
            Relation(subject, str(rng.choice(VG150_PREDICATES)), subject + 1)
            for subject in range(_RELATIONS_PER_IMAGE)
        )
        graphs.append(SceneGraph(str(image_path), width, height, objects, relations))
    write_graphs(directory / "graphs.jsonl", graphs)
    rows = [
        (f"{index}.jpg", _generate_sentence(rng))
        for index in range(image_count)
        for _ in range(_CAPTIONS_PER_IMAGE)
    ]
    with (directory / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])


def write_texts(directory: Path, text_count: int) -> None:
    """Writes texts.txt, with `text_count` lines, in `directory`."""
    rng = np.random.default_rng(0)
    lines = (" ".join(_generate_sentence(rng) for _ in range(_SENTENCES_PER_TEXT)) for _ in range(text_count))
    (directory / "texts.txt").write_text("\n".join(lines))


def compute_resized_sizes(directory: Path) -> tuple[ImageSize, ...]:
    """Returns the sizes to which OvSGTR resizes the images of `directory`/graphs.jsonl."""
    graphs = read_graphs(directory / "graphs.jsonl")
    return tuple(compute_resized_size(graph.height, graph.width, 800, 1333) for graph in graphs)


def _generate_sentence(rng: np.random.Generator) -> str:
    subject_name, object_name = rng.choice(VG150_OBJECTS, 2, replace=False)
    return f"A small {subject_name} is {rng.choice(_TEXT_PREDICATES)} the {object_name}."
