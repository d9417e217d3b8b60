"""Reads the Panoptic Scene Graph dataset (Yang et al., 2022). Each segment becomes its bounding box."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import PositiveInt

from ovsgg_jax.datasets.formats.indexed_records import (
    ClassTable,
    IndexTriplet,
    parse_records,
    read_class_names,
)
from ovsgg_jax.datasets.formats.json_records import read_json_array
from ovsgg_jax.datasets.formats.published_counts import (
    PublishedCounts,
    check_published_counts,
    drop_graphs_without_relations,
)
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Box, SceneGraph, ValidationLog
from ovsgg_jax.graphs.scene_graph import Name

PUBLISHED_COUNTS = PublishedCounts(object_classes=133, predicates=56, images={"train": 45_697, "test": 2_177})


@dataclass
class _Annotation:
    bbox: Box
    category_id: int
    bbox_mode: Literal[0, "0"] = 0  # Detectron2's XYXY_ABS.


@dataclass
class _Segment:
    id: int  # Its color in the panoptic PNG file.


@dataclass
class _Image:
    image_id: int | str  # Visual Genome's id.
    file_name: Name
    width: PositiveInt
    height: PositiveInt
    annotations: list[_Annotation]
    segments_info: list[_Segment]  # Parallel to `annotations`.
    relations: list[IndexTriplet]


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads psg.json from `files`. `test_image_ids` lists the test split; the rest is the train split."""
    path = files.require_file("psg.json", "*psg*.json", "*.json")
    object_names = read_class_names(path, "thing_classes") + read_class_names(path, "stuff_classes")
    classes = ClassTable(object_names, read_class_names(path, "predicate_classes"))
    test_ids = {str(image_id) for _, image_id in read_json_array(path, object, "test_image_ids")}
    dropped, log = Counter[str](), ValidationLog()

    def build_graph(image: _Image) -> SceneGraph:
        entries, segments = image.annotations, image.segments_info
        if len(entries) != len(segments):
            raise InputError(f"annotations has {len(entries)} entries, but segments_info has {len(segments)}")
        nodes = classes.build_nodes(
            [entry.bbox for entry in entries], [entry.category_id for entry in entries]
        )
        nodes = tuple(replace(node, id=segment.id) for node, segment in zip(nodes, segments, strict=True))
        # OpenPSG, the dataset's reference code, counts a repeated triplet once.
        relations = classes.build_relations(dict.fromkeys(image.relations), len(nodes))
        dropped["repeated relations"] += len(image.relations) - len(relations)
        return SceneGraph(image.file_name, image.width, image.height, nodes, relations, str(image.image_id))

    def is_test_record(record: Any) -> bool:
        return isinstance(record, dict) and str(record.get("image_id")) in test_ids

    def read_split(is_test: bool) -> Iterator[SceneGraph]:
        records = (
            item for item in read_json_array(path, object, "data") if is_test_record(item[1]) == is_test
        )
        for graph in drop_graphs_without_relations(parse_records(records, _Image, build_graph, log), dropped):
            yield replace(graph, image=files.find_image(graph.image or ""))

    splits = {"train": read_split(is_test=False), "test": read_split(is_test=True)}
    return check_published_counts(SourceDataset("PSG", splits, dropped, log=log), PUBLISHED_COUNTS, classes)
