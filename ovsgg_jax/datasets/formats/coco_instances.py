"""Reads COCO instances and detection results, and the `rel_annotations` of the SGG-Benchmark toolkit."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter

from ovsgg_jax.datasets.formats.geometry import convert_xywh_to_box, rasterize_polygons
from ovsgg_jax.datasets.formats.grouping import RecordGroups
from ovsgg_jax.datasets.formats.image_lookup import ImageLookup, read_image_size
from ovsgg_jax.datasets.formats.json_records import read_json_array, validate_record
from ovsgg_jax.errors import InputError, prefix_errors
from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.graphs.masks import Mask
from ovsgg_jax.graphs.scene_graph import Name
from ovsgg_jax.graphs.validation import MAX_COORDINATE_RATIO, MAX_IMAGE_SIDE, ValidationLog, skip_invalid

CocoId = Annotated[int | str, Field(union_mode="left_to_right")]  # "7" is read as 7.
_Length = Annotated[FiniteFloat, Field(ge=0)]
_ImageSide = Annotated[PositiveInt, Field(le=MAX_IMAGE_SIDE)]
_SourceId = int | str | None  # `coco_writer` stores the original id in `source_id` if it differs from `id`.
_NO_SOURCE_ID = ""
_MIN_POLYGON_COORDINATES = 6


@dataclass(kw_only=True)
class _Image:
    id: CocoId
    file_name: str | None
    width: _ImageSide | None = None
    height: _ImageSide | None = None
    frame: NonNegativeInt | None = None
    timestamp: FiniteFloat | None = None
    source_id: _SourceId = _NO_SOURCE_ID


@dataclass
class _Category:
    id: CocoId
    name: Name


@dataclass(kw_only=True)
class _Annotation:
    id: CocoId | None = None
    category_id: CocoId
    bbox: tuple[FiniteFloat, FiniteFloat, _Length, _Length]
    score: FiniteFloat | None = None
    track_id: int | str | None = None
    iscrowd: bool | None = False
    segmentation: list[list[FiniteFloat]] | Mask | list[FiniteFloat] | None = None
    keypoints: Any = None
    source_id: _SourceId = _NO_SOURCE_ID


@dataclass
class _RelationAnnotation:
    subject_id: CocoId
    predicate_id: CocoId
    object_id: CocoId
    score: FiniteFloat | None = None


@dataclass
class _ImageReference:
    image_id: CocoId


class _Categories(NamedTuple):
    key: str
    names: Mapping[int | str, str]

    def get_name(self, category_id: int | str, location: str) -> str:
        if category_id not in self.names:
            raise InputError(f"{location}: {category_id} is not an id in the {self.key!r} list")
        return self.names[category_id]


_ANNOTATION_SCHEMA, _RELATION_SCHEMA = TypeAdapter(_Annotation), TypeAdapter(_RelationAnnotation)
_IMAGE_REFERENCE_SCHEMA = TypeAdapter(_ImageReference)
_RawRecord = tuple[str, Any]  # A location for error messages, and an unvalidated JSON value.


class InstancesReader:
    """Reads COCO files. An invalid annotation invalidates its image, whose graph would be incomplete.

    Args:
        images: Resolves each `file_name`.
        dropped: Counts the annotations that `SceneGraph` cannot represent, by description.
        log: Receives the invalid records.
    """

    def __init__(self, images: ImageLookup, dropped: Counter[str], log: ValidationLog) -> None:
        self._images, self._dropped, self._log = images, dropped, log

    def read_file(self, path: Path, results_path: Path | None = None) -> Iterator[SceneGraph]:
        """Yields a graph for each entry of `images` in the file at `path`.

        Args:
            path: A file with `images` and `categories`.
            results_path: A list of detection results, which is read instead of the annotations in `path`.
        """
        images = self._read_images(path)
        classes, predicates = _read_categories(path, "categories"), _read_categories(path, "rel_categories")
        if results_path is None:
            annotations = self._group_by_image(path, "annotations", images)
            relations = self._group_by_image(path, "rel_annotations", images)
        else:
            annotations, relations = self._group_by_image(results_path, "", images), RecordGroups()

        def build_graph(entry: tuple[str, _Image]) -> SceneGraph:
            location, image = entry
            with prefix_errors(location):
                image_path = (
                    self._images.resolve_reference(image.file_name, path.parent) if image.file_name else None
                )
                if image.width and image.height:
                    width, height = image.width, image.height
                elif image_path:
                    width, height = read_image_size(image_path)
                else:
                    raise InputError("it has neither a file_name, nor a width and a height")
            records = [
                (location, validate_record(_ANNOTATION_SCHEMA, value, location))
                for location, value in annotations.get_records(image.id)
            ]
            edges = _convert_relations(relations.get_records(image.id), records, predicates)
            nodes = tuple(self._convert_annotation(*record, classes, width, height) for record in records)
            graph = SceneGraph(
                image_path,
                width,
                height,
                nodes,
                edges,
                _get_original_id(image),
                frame=image.frame,
                timestamp=image.timestamp,
            )
            # A crowd region is not one object, but it is retained if a relation refers to it.
            if crowd_indices := {
                index for index in graph.get_unrelated_indices() if records[index][1].iscrowd
            }:
                self._dropped["crowd regions (iscrowd)"] += len(crowd_indices)
                # `keep` selects objects by index.
                return graph.keep(index for index in range(len(nodes)) if index not in crowd_indices)
            return graph

        yield from skip_invalid(images.values(), build_graph, self._log)

    def _read_images(self, path: Path) -> dict[int | str, tuple[str, _Image]]:
        images: dict[int | str, tuple[str, _Image]] = {}
        for location, image in read_json_array(path, _Image, "images", self._log):
            if image.id in images:
                raise InputError(f"{location}: id: an earlier image also has the id {image.id}")
            images[image.id] = location, image
        return images

    def _group_by_image(
        self, path: Path, key: str, images: Mapping[int | str, Any]
    ) -> RecordGroups[_RawRecord]:
        def key_by_image_id(record: _RawRecord) -> tuple[int | str, _RawRecord]:
            location, value = record
            image_id = validate_record(_IMAGE_REFERENCE_SCHEMA, value, location).image_id
            if image_id not in images:
                raise InputError(f"{location}: image_id: {image_id} is not an id in the 'images' list")
            return image_id, record

        groups = RecordGroups[_RawRecord]()
        records = read_json_array(path, object, key, is_optional=True)
        groups.add_records(skip_invalid(records, key_by_image_id, self._log))
        return groups

    def _convert_annotation(
        self, location: str, annotation: _Annotation, classes: _Categories, width: int, height: int
    ) -> Node:
        name = classes.get_name(annotation.category_id, f"{location}: category_id")
        self._dropped["keypoint lists, which graphs do not store"] += bool(annotation.keypoints)
        mask = _convert_segmentation(annotation.segmentation, width, height)
        self._dropped["malformed segmentations"] += mask is None and annotation.segmentation not in (
            None,
            [],
            [[]],
        )
        box = convert_xywh_to_box(*annotation.bbox)
        return Node(name, box, annotation.score, _get_original_id(annotation), annotation.track_id, mask)


def read_image_ids(path: Path) -> Iterator[int | str | None]:
    """Yields the `id` of each graph that the COCO file at `path` contains."""
    return (_get_original_id(image) for _, image in read_json_array(path, _Image, "images", ValidationLog()))


def _get_original_id(record: _Image | _Annotation) -> int | str | None:
    return record.id if record.source_id == _NO_SOURCE_ID else record.source_id


def _read_categories(path: Path, key: str) -> _Categories:
    names: dict[int | str, str] = {}
    # SGG-Benchmark also accepts a list of names, which it numbers from 1.
    schema: Any = _Category | Name
    for number, (location, entry) in enumerate(read_json_array(path, schema, key, is_optional=True), start=1):
        category = _Category(number, entry) if isinstance(entry, str) else entry
        if names.setdefault(category.id, category.name) != category.name:
            raise InputError(f"{location}: id: {category.id} is also the id of {names[category.id]!r}")
    return _Categories(key, names)


def _convert_relations(
    records: Sequence[_RawRecord], annotations: Sequence[tuple[str, _Annotation]], predicates: _Categories
) -> tuple[Relation, ...]:
    indices = {annotation.id: index for index, (_, annotation) in enumerate(annotations)}
    id_counts = Counter(annotation.id for _, annotation in annotations)
    relations = []
    for location, value in records:
        edge = validate_record(_RELATION_SCHEMA, value, location)
        for field, annotation_id in (("subject_id", edge.subject_id), ("object_id", edge.object_id)):
            if id_counts[annotation_id] != 1:
                raise InputError(
                    f"{location}: {field}: {id_counts[annotation_id]} annotations of this image have the id "
                    f"{annotation_id}, expected 1"
                )
        predicate = predicates.get_name(edge.predicate_id, f"{location}: predicate_id")
        relations.append(Relation(indices[edge.subject_id], predicate, indices[edge.object_id], edge.score))
    return tuple(relations)


def _convert_segmentation(segmentation: Any, width: int, height: int) -> Mask | None:
    """Converts a run-length encoding or polygons to a mask. Returns None if no polygon is well-formed."""
    if not segmentation or isinstance(segmentation, Mask):
        return segmentation or None
    limit = MAX_COORDINATE_RATIO * max(width, height)  # Rasterization time grows with the perimeter.
    polygons = [
        polygon
        for polygon in (segmentation if isinstance(segmentation[0], list) else [segmentation])
        if len(polygon) >= _MIN_POLYGON_COORDINATES
        and len(polygon) % 2 == 0
        and -limit < min(polygon) <= max(polygon) < limit
    ]
    return rasterize_polygons(polygons, width, height) if polygons else None
