"""Reads Open Images V6 relationships, from PySGG's JSON files (Li et al., 2021) or the official CSV files."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import PositiveInt

from ovsgg_jax.datasets.formats.indexed_records import (
    ClassTable,
    IndexTriplet,
    parse_records,
    read_class_names,
)
from ovsgg_jax.datasets.formats.json_records import read_json_array
from ovsgg_jax.datasets.formats.openimages_csv import read_display_names, read_relationship_table
from ovsgg_jax.datasets.formats.published_counts import (
    PublishedCounts,
    check_published_counts,
    drop_graphs_without_relations,
)
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.splits import chain_files, group_dataset_files
from ovsgg_jax.graphs import Box, SceneGraph, ValidationLog
from ovsgg_jax.graphs.scene_graph import Name

PUBLISHED_COUNTS = PublishedCounts(object_classes=601, predicates=30)
_JSON_CLASS_FILE, _CSV_CLASS_FILE = "categories_dict.json", "*class-descriptions*.csv"
_SPLIT_PATTERNS = {
    "train": ["vrd-train-anno.json", "*train*-vrd.csv"],
    "validation": ["vrd-val-anno.json", "*validation*-vrd.csv"],
    "test": ["vrd-test-anno.json", "*test*-vrd.csv"],
}


@dataclass
class _Image:
    img_fn: Name  # The image's id.
    img_size: tuple[PositiveInt, PositiveInt]
    bbox: list[Box]
    det_labels: list[int]
    rel: list[IndexTriplet]


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads the explicitly passed annotation files in `files`, or else vrd-*-anno.json or *-vrd.csv."""
    paths = _find_annotation_files(files)
    dropped, log, classes = Counter[str](), ValidationLog(), None
    if any(path.suffix.lower() == ".json" for path in paths):
        class_file = files.require_file(_JSON_CLASS_FILE)
        classes = ClassTable(read_class_names(class_file, "obj"), read_class_names(class_file, "rel"))

    def read_file(path: Path) -> Iterator[SceneGraph]:
        if classes is not None and path.suffix.lower() == ".json":
            return drop_graphs_without_relations(_read_json_file(path, classes, files, log), dropped)
        names = read_display_names(files.require_file("*class-descriptions-boxable.csv", _CSV_CLASS_FILE))
        return read_relationship_table(path, names, files, dropped, log)

    source = SourceDataset(
        "Open Images V6", chain_files(group_dataset_files(files, paths), read_file), dropped, log=log
    )
    return check_published_counts(source, PUBLISHED_COUNTS, classes)


def _find_annotation_files(files: FileIndex) -> list[Path]:
    explicit_paths = [
        path
        for path in files.explicit_files
        if not (path.match(_JSON_CLASS_FILE) or path.match(_CSV_CLASS_FILE))
    ]
    return explicit_paths or list(files.find_files(**_SPLIT_PATTERNS).values())


def _read_json_file(
    path: Path, classes: ClassTable, files: FileIndex, log: ValidationLog
) -> Iterator[SceneGraph]:
    def build_graph(image: _Image) -> SceneGraph:
        nodes = classes.build_nodes(image.bbox, image.det_labels)
        return SceneGraph(
            None, *image.img_size, nodes, classes.build_relations(image.rel, len(nodes)), image.img_fn
        )

    for graph in parse_records(read_json_array(path, object), _Image, build_graph, log):
        yield replace(graph, image=files.find_image(f"{graph.id}.jpg"))
