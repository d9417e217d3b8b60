"""Reads GQA200, the subset of GQA that Dong et al. (2022) published with their model SHA-GCL."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from ovsgg_jax.datasets.formats.indexed_records import (
    ClassTable,
    IndexTriplet,
    parse_records,
    read_class_names,
    read_json_columns,
)
from ovsgg_jax.datasets.formats.published_counts import (
    PublishedCounts,
    check_published_counts,
    drop_graphs_without_relations,
)
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.graphs import Box, SceneGraph, ValidationLog
from ovsgg_jax.graphs.scene_graph import Name

PUBLISHED_COUNTS = PublishedCounts(object_classes=200, predicates=100)
_EXCLUDED_TEST_RECORD_NUMBER = 5_580  # Counted from 1. SHA-GCL's loader skips it.
_COLUMNS = ("filenames_all", "img_info_all", "gt_boxes_all", "gt_classes_all", "relationships_all")


@dataclass
class _ImageSize:
    width: PositiveInt
    height: PositiveInt


@dataclass
class _ImageRecord:
    filenames_all: Name
    img_info_all: _ImageSize
    gt_boxes_all: list[Box]
    gt_classes_all: list[int]
    relationships_all: list[IndexTriplet]


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads GQA_200_Train.json, GQA_200_Test.json and GQA_200_ID_Info.json from `files`.

    There is no validation split, because SHA-GCL validates on a subset of the test split.
    """
    split_files = files.find_files(train=["GQA_200_Train.json"], test=["GQA_200_Test.json"])
    class_file = files.require_file("GQA_200_ID_Info.json")
    # The first entry of each list is the background.
    object_names, predicates = (
        read_class_names(class_file, key)[1:] for key in ("ind_to_classes", "ind_to_predicates")
    )
    classes = ClassTable(object_names, predicates, first_index=1)
    dropped, log = Counter[str](), ValidationLog()

    def read_records(split: str) -> Iterator[tuple[str, Any]]:
        for record_number, record in enumerate(read_json_columns(split_files[split], _COLUMNS), start=1):
            if split == "test" and record_number == _EXCLUDED_TEST_RECORD_NUMBER:
                dropped["test images that SHA-GCL excludes"] += 1
            else:
                yield record

    def build_graph(image: _ImageRecord) -> SceneGraph:
        nodes = classes.build_nodes(image.gt_boxes_all, image.gt_classes_all)
        relations = classes.build_relations(image.relationships_all, len(nodes))
        file_name, size = image.filenames_all, image.img_info_all
        return SceneGraph(file_name, size.width, size.height, nodes, relations, Path(file_name).stem)

    def read_split(split: str) -> Iterator[SceneGraph]:
        graphs = parse_records(read_records(split), _ImageRecord, build_graph, log)
        for graph in drop_graphs_without_relations(graphs, dropped):
            yield replace(graph, image=files.find_image(graph.image or ""))

    source = SourceDataset("GQA200", {split: read_split(split) for split in split_files}, dropped, log=log)
    return check_published_counts(source, PUBLISHED_COUNTS, classes)
