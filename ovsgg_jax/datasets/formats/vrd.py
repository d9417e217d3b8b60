"""Reads the Visual Relationship Detection (VRD) dataset (Lu et al., 2016)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ovsgg_jax.datasets.formats.image_lookup import read_image_size
from ovsgg_jax.datasets.formats.json_records import read_json_array, read_json_object
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Box, Node, Relation, SceneGraph
from ovsgg_jax.graphs.scene_graph import Name
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

NodeTriplet = tuple[Node, str, Node]
"""A subject with its box, a predicate, and an object with its box."""


@dataclass
class _VrdObject:
    category: int
    bbox: Box  # y1, y2, x1, x2


@dataclass
class _VrdRelation:
    subject: _VrdObject
    predicate: int
    object: _VrdObject


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads VRD's annotations and class lists from `files`."""
    log = ValidationLog()
    split_files = files.find_files(train=["annotations_train.json"], test=["annotations_test.json"])
    class_files = files.require_file("objects.json"), files.require_file("predicates.json")
    splits = {split: _build_graphs(path, *class_files, files, log) for split, path in split_files.items()}
    return SourceDataset("VRD", splits, log=log)


def read_vrd_triplets(
    annotations_path: Path, objects_path: Path, predicates_path: Path, log: ValidationLog | None = None
) -> Iterator[tuple[str, list[NodeTriplet]]]:
    """Returns the file name and the triplets of each image.

    Args:
        annotations_path: annotations_train.json or annotations_test.json.
        objects_path: The JSON list of object class names.
        predicates_path: The JSON list of predicate names.
        log: If set, invalid records are skipped and logged. Otherwise the first raises InputError.
    """
    names = {
        path: [name for _, name in read_json_array(path, Name)] for path in (objects_path, predicates_path)
    }

    def get_name(index: int, path: Path, field: str) -> str:
        if not 0 <= index < len(names[path]):
            raise InputError(
                f"{field}: {index} is out of range. {path.name} has {len(names[path])} names, from 0"
            )
        return names[path][index]

    def build_node(entry: _VrdObject, field: str) -> Node:
        y1, y2, x1, x2 = entry.bbox
        if x2 < x1 or y2 < y1:
            raise InputError(
                f"{field}.bbox: {list(entry.bbox)} is inverted. VRD has [ymin, ymax, xmin, xmax]"
            )
        return Node(get_name(entry.category, objects_path, f"{field}.category"), (x1, y1, x2, y2))

    def build_triplet(relation: _VrdRelation, field: str) -> NodeTriplet:
        predicate = get_name(relation.predicate, predicates_path, f"{field}.predicate")
        subject = build_node(relation.subject, f"{field}.subject")
        return subject, predicate, build_node(relation.object, f"{field}.object")

    def parse_record(record: tuple[str, str, list[_VrdRelation]]) -> tuple[str, list[NodeTriplet]]:
        location, image_name, relations = record
        return image_name, [
            build_triplet(relation, f"{location}: [{index}]") for index, relation in enumerate(relations)
        ]

    return skip_invalid(read_json_object(annotations_path, list[_VrdRelation], log=log), parse_record, log)


def build_graph_from_triplets(
    image_id: str, width: int, height: int, triplets: Iterable[NodeTriplet]
) -> SceneGraph:
    """Builds a graph for a source without object ids. Nodes with equal names and boxes become one object.

    Args:
        image_id: The graph's `id`. Its `image` is None.
        width: The image's width in pixels.
        height: The image's height in pixels.
        triplets: The relations.
    """
    node_indices: dict[Node, int] = {}

    def add_node(node: Node) -> int:
        return node_indices.setdefault(node, len(node_indices))

    relations = tuple(
        Relation(add_node(subject), predicate, add_node(object_)) for subject, predicate, object_ in triplets
    )
    return SceneGraph(None, width, height, tuple(node_indices), relations, id=image_id)


def _build_graphs(
    annotations_path: Path, objects_path: Path, predicates_path: Path, files: FileIndex, log: ValidationLog
) -> Iterator[SceneGraph]:
    def build_graph(record: tuple[str, list[NodeTriplet]]) -> SceneGraph:
        image_name, triplets = record
        image_path = files.find_image(image_name)
        try:
            size = read_image_size(image_path)
        except InputError:
            if not files.requires_images:
                raise
            size = 1, 1  # A placeholder. `ovsgg prepare` reports the unreadable image when it decodes it.
        return replace(build_graph_from_triplets(image_name, *size, triplets), image=image_path)

    records = read_vrd_triplets(annotations_path, objects_path, predicates_path, log)
    return skip_invalid(records, build_graph, None if files.requires_images else log)
