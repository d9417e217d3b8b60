"""Reads the original Visual Genome release, with its full vocabulary and its region captions."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from ovsgg_jax.datasets.formats import vg150
from ovsgg_jax.datasets.formats.grouping import RecordGroups
from ovsgg_jax.datasets.formats.image_lookup import ImageLookup
from ovsgg_jax.datasets.formats.json_records import read_json_array
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.vg150_hdf5 import TEST_SPLIT
from ovsgg_jax.datasets.formats.vg_common import IMAGE_DATA_FILE, ImageMetadata, XywhBox, correct_image_size
from ovsgg_jax.datasets.reader import SPLIT_NAMES
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

_ImageId = Annotated[int, Field(validation_alias=AliasChoices("image_id", "id"))]


@dataclass
class _VgObject(XywhBox):
    object_id: int
    names: Annotated[str | list[str], Field(validation_alias=AliasChoices("name", "names"))]
    merged_object_ids: list[int] = field(default_factory=list)


@dataclass
class _VgRelationship:
    subject: _VgObject
    predicate: str
    object: _VgObject


@dataclass
class _VgRegion:
    phrase: str


@dataclass
class _ObjectsRecord:
    image_id: _ImageId
    objects: list[_VgObject]


@dataclass
class _RelationshipsRecord:
    image_id: _ImageId
    relationships: list[_VgRelationship]


@dataclass
class _RegionsRecord:
    image_id: _ImageId
    regions: list[_VgRegion]


_SCHEMAS: dict[str, Any] = {
    "objects": _ObjectsRecord,
    "relationships": _RelationshipsRecord,
    "regions": _RegionsRecord,
}


def read_dataset(
    files: FileIndex, validation_image_count: int = vg150.DEFAULT_VALIDATION_IMAGE_COUNT
) -> SourceDataset:
    """Reads Visual Genome. If VG150's HDF5 file is present, its validation and test images are held out.

    Args:
        files: The annotation files and images.
        validation_image_count: The size of VG150's validation split.
    """
    log = ValidationLog()
    dropped, corrected = Counter[str](), Counter[str]()
    image_data_path = files.require_file(IMAGE_DATA_FILE)
    images = [image for _, image in read_json_array(image_data_path, ImageMetadata, log=log)]
    annotation_files = files.find_files(
        objects=["objects.json"],
        relationships=["relationships.json"],
        regions=["region_descriptions.json", "region_graphs.json"],
    )
    held_out_splits, warnings = {}, []
    if files.find_file(*vg150.H5_FILES):
        held_out_splits = _read_held_out_splits(files, validation_image_count)
    elif files.requires_images or any(image.url for image in images):
        warnings = [
            "all images are in the train split, even VG150's test images. To exclude those, add VG-SGG.h5"
        ]
    groups = _group_annotations(annotation_files, {image.image_id for image in images}, log)
    image_lookup = ImageLookup(files)

    def build_graphs(split: str) -> Iterator[SceneGraph]:
        for image in images:
            if held_out_splits.get(image.image_id, "train") != split:
                continue
            records = groups.get_records(image.image_id)
            annotations: dict[str, list[Any]] = {kind: [] for kind in _SCHEMAS}
            for kind, items in records:
                annotations[kind] += items
            nodes, relations = _convert_annotations(
                annotations["objects"], annotations["relationships"], dropped
            )
            captions = tuple(filter(None, (region.phrase.strip() for region in annotations["regions"])))
            dropped["blank captions"] += len(annotations["regions"]) - len(captions)
            dropped["boxes of captions, which graphs do not store"] += len(captions)
            # `ovsgg convert-graphs` also retains an image whose annotation lists are empty.
            if nodes or captions or (records and not files.requires_images):
                if image.file_name:
                    path = image_lookup.resolve_reference(image.file_name, image_data_path.parent)
                else:
                    path = files.find_image(image.image_name)
                graph = SceneGraph(
                    path, image.width, image.height, nodes, relations, image.image_id, captions
                )
                yield correct_image_size(graph, corrected, scale_boxes=False)
            else:
                dropped["images with no annotation"] += 1

    splits = {split: build_graphs(split) for split in SPLIT_NAMES}
    return SourceDataset("Visual Genome", splits, dropped, corrected, warnings=warnings, log=log)


def _read_held_out_splits(files: FileIndex, validation_image_count: int) -> dict[int, str]:
    """Returns the split of each validation and test image of VG150, by image id."""
    arrays, images = vg150.load_arrays_and_images(files)
    validation_rows = vg150.get_split_rows(arrays, validation_image_count)["validation"]
    return {images[row].image_id: "validation" for row in validation_rows} | {
        image.image_id: "test"
        for image, split in zip(images, arrays.split, strict=True)
        if split == TEST_SPLIT
    }


def _group_annotations(
    paths: Mapping[str, Path], image_ids: set[int], log: ValidationLog
) -> RecordGroups[tuple[str, list[Any]]]:
    """Groups the annotations in `paths` by image id. Each record is (key of `paths`, annotation list)."""

    def check_image_id(item: tuple[str, Any]) -> Any:
        location, record = item
        if record.image_id not in image_ids:
            raise InputError(f"{location}: image_id: {record.image_id} is not in {IMAGE_DATA_FILE}")
        return record

    groups = RecordGroups[tuple[str, list[Any]]]()
    for kind, path in paths.items():
        records = skip_invalid(read_json_array(path, _SCHEMAS[kind], log=log), check_image_id, log)
        groups.add_records((record.image_id, (kind, getattr(record, kind))) for record in records)
    return groups


def _convert_annotations(
    objects: list[_VgObject], relationships: list[_VgRelationship], dropped: Counter[str]
) -> tuple[tuple[Node, ...], tuple[Relation, ...]]:
    nodes: list[Node] = []
    node_indices: dict[int, int | None] = {}  # by object id; None for an object without a name

    def add_object(entry: _VgObject) -> None:
        names = [entry.names] if isinstance(entry.names, str) else entry.names
        if names := list(filter(None, map(str.strip, names))):
            node_indices[entry.object_id] = len(nodes)
            nodes.append(Node(names[0], entry.xyxy))
            dropped["additional names of a box"] += len(names) - 1
        else:
            node_indices[entry.object_id] = None
            dropped["boxes with no name"] += 1

    # A relationship repeats its two objects, and may use an id that was later merged into another.
    related_objects = [entry for edge in relationships for entry in (edge.subject, edge.object)]
    for entries in (objects, related_objects):
        for entry in entries:
            if entry.object_id not in node_indices:
                add_object(entry)
        for entry in entries:
            for merged_id in entry.merged_object_ids:
                node_indices.setdefault(merged_id, node_indices[entry.object_id])
    relations = []
    for edge in relationships:
        subject, object_ = node_indices[edge.subject.object_id], node_indices[edge.object.object_id]
        if subject is None or object_ is None or not edge.predicate.strip():
            dropped["relations with a blank name"] += 1
        else:
            relations.append(Relation(subject, edge.predicate.strip(), object_))
    return tuple(nodes), tuple(relations)
