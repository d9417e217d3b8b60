"""Reads HICO-DET (Chao et al., 2018) from the JSON files of github.com/fredzzhang/hicodet."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import PositiveInt

from ovsgg_jax.datasets.formats.indexed_records import (
    ClassTable,
    parse_records,
    read_class_names,
    read_json_columns,
)
from ovsgg_jax.datasets.formats.published_counts import PublishedCounts, check_published_counts
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.splits import chain_files, group_dataset_files
from ovsgg_jax.datasets.formats.vrd import build_graph_from_triplets
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Box, Node, SceneGraph, ValidationLog
from ovsgg_jax.graphs.scene_graph import Name

PUBLISHED_COUNTS = PublishedCounts(object_classes=80, predicates=117, images={"train": 37_633, "test": 9_546})


@dataclass
class _Pairs:
    """Parallel lists, with one entry for each pair of a person and an object."""

    boxes_h: list[Box]  # of the human
    boxes_o: list[Box]  # of the object
    object: list[int]
    verb: list[int]


@dataclass
class _Image:
    filenames: Name
    size: tuple[PositiveInt, PositiveInt]
    annotation: _Pairs


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads instances_train2015.json and instances_test2015.json, or the JSON files that `files` names."""
    patterns = {"train": ["instances_train2015.json"], "test": ["instances_test2015.json"]}
    paths = files.explicit_files or list(files.find_files(**patterns).values())
    classes, log = {path: _read_classes(path) for path in paths}, ValidationLog()

    def read_file(path: Path) -> Iterator[SceneGraph]:
        records = read_json_columns(path, ["filenames", "size", "annotation"])
        for graph in parse_records(records, _Image, lambda image: _build_graph(image, classes[path]), log):
            yield replace(graph, image=files.find_image(graph.image or ""))

    source = SourceDataset("HICO-DET", chain_files(group_dataset_files(files, paths), read_file), log=log)
    return check_published_counts(source, PUBLISHED_COUNTS, classes[paths[0]])


def _read_classes(path: Path) -> ClassTable:
    return ClassTable(read_class_names(path, "objects"), read_class_names(path, "verbs"))


def _build_graph(image: _Image, classes: ClassTable) -> SceneGraph:
    pairs = image.annotation
    if len({len(pairs.boxes_h), len(pairs.boxes_o), len(pairs.object), len(pairs.verb)}) > 1:
        raise InputError("annotation: boxes_h, boxes_o, object and verb must have equal lengths")
    subjects = [Node("person", _convert_box(box)) for box in pairs.boxes_h]
    objects = classes.build_nodes(list(map(_convert_box, pairs.boxes_o)), pairs.object)
    triplets = zip(subjects, map(classes.get_predicate, pairs.verb), objects, strict=True)
    graph = build_graph_from_triplets(Path(image.filenames).stem, *image.size, triplets)
    return replace(graph, image=image.filenames)


def _convert_box(box: Box) -> Box:
    """Converts the 1-based indices of the first and last pixels to the coordinates of their outer edges."""
    x1, y1, x2, y2 = box
    return x1 - 1, y1 - 1, x2, y2
