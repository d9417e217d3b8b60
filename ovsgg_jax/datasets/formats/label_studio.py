"""Reads Label Studio's JSON export, and the tasks that `label_studio_writer` writes.

In Label Studio's terms, a task is one image, a region is one shape in it, and a control is a labeling widget.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qs, unquote

from pydantic import FiniteFloat, PositiveInt, TypeAdapter

from ovsgg_jax.datasets.formats.geometry import compute_bounding_box
from ovsgg_jax.datasets.formats.image_lookup import ImageLookup, read_image_size, split_url
from ovsgg_jax.datasets.formats.json_records import read_json_array, validate_record
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.splits import chain_files, group_dataset_files
from ovsgg_jax.datasets.photos import SUFFIXES
from ovsgg_jax.errors import InputError, prefix_errors
from ovsgg_jax.graphs import Box, Node, Relation, SceneGraph
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

LOCAL_FILES_PATH = "/data/local-files/"
_UPLOAD_PATH = re.compile(r"/data/upload/\d+/(?P<stored_name>(?:[0-9a-f]{8}-)?(?P<name>.+))")


@dataclass
class _Value:
    """The geometry of a region, in percent of the image, and its labels."""

    x: FiniteFloat | None = None
    y: FiniteFloat | None = None
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None
    rotation: FiniteFloat | None = None  # degrees, clockwise about (x, y)
    points: list[tuple[FiniteFloat, FiniteFloat]] | None = None
    rectanglelabels: list[str] | None = None
    polygonlabels: list[str] | None = None
    labels: list[str] | None = None


@dataclass
class _Result:
    """A region, a control's value for a region, or a relation."""

    type: str
    id: int | str | None = None
    to_name: str | None = None
    item_index: int | None = None
    value: _Value = field(default_factory=_Value)
    original_width: FiniteFloat | None = None
    original_height: FiniteFloat | None = None
    score: FiniteFloat | None = None
    from_id: int | str | None = None
    to_id: int | str | None = None
    direction: Literal["right", "left", "bi"] = "right"
    labels: list[str] | None = None


@dataclass
class _Annotation:
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


@dataclass
class _Task:
    data: dict[str, Any]
    annotations: list[_Annotation] | None = None
    predictions: list[Any] | None = None  # An export lists only their ids.


@dataclass
class _GraphFields:
    """The fields that `label_studio_writer` adds to a task's `data`."""

    image_path: str | None = None
    image_id: int | str | None = None
    image_width: PositiveInt | None = None
    image_height: PositiveInt | None = None


_ANNOTATION_SCHEMA, _FIELDS_SCHEMA = TypeAdapter(_Annotation), TypeAdapter(_GraphFields)


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads the JSON files in `files`. Each is a list of tasks."""
    images, log = ImageLookup(files), ValidationLog()
    dropped, corrected = Counter[str](), Counter[str]()

    def read_file(path: Path) -> Iterator[SceneGraph]:
        def build_graph(record: tuple[str, _Task]) -> SceneGraph | None:
            location, task = record
            with prefix_errors(location):
                if (results := _select_results(task, dropped)) is None:
                    return None
                fields = validate_record(_FIELDS_SCHEMA, task.data, "data")
                image = _find_image(task.data, fields.image_path, path.parent, images)
                graph = SceneGraph(image, *_get_image_size(results, fields, image), id=fields.image_id)
                return _add_results(graph, results, dropped, corrected)

        try:
            yield from filter(None, skip_invalid(read_json_array(path, _Task, log=log), build_graph, log))
        except InputError as error:
            if "data: Field required" in str(error):
                raise InputError(
                    f"{error}. Export as JSON, not as JSON-MIN, which has no relations"
                ) from None
            raise

    splits = chain_files(group_dataset_files(files, files.require_files(".json")), read_file)
    return SourceDataset("Label Studio", splits, dropped, corrected, log=log)


def _select_results(task: _Task, dropped: Counter[str]) -> list[_Result] | None:
    """Returns the results of the preferred annotation of `task`, or None if none was submitted.

    A task without an `annotations` key, as `label_studio_writer` writes it, uses its first prediction.
    """
    if task.annotations is None:
        predictions = task.predictions or [{"result": []}]
        dropped["further predictions of a task"] += len(predictions) - 1
        return validate_record(_ANNOTATION_SCHEMA, predictions[0], "predictions[0]").result
    if not (annotations := [annotation for annotation in task.annotations if not annotation.was_cancelled]):
        dropped["tasks with no submitted annotation"] += 1
        return None
    dropped["earlier annotations of a task"] += len(annotations) - 1
    latest = max(
        reversed(annotations), key=lambda annotation: (annotation.ground_truth, annotation.updated_at or "")
    )
    # A region that was copied from a prediction retains its score, but is now ground truth.
    return [replace(result, score=None) for result in latest.result]


def _find_image(
    data: Mapping[str, Any], original_path: str | None, directory: Path, images: ImageLookup
) -> str | None:
    if original_path and Path(original_path).is_file():
        return original_path
    urls = [data["image"]] if "image" in data else [value for value in data.values() if _is_image_url(value)]
    if len(urls) != 1 or not isinstance(urls[0], str):
        raise InputError(f"data: expected one image, found the keys {', '.join(data):.80}")
    if not (url := urls[0]):
        return None
    url_path, query = split_url(url)
    if url_path.rstrip("/") == LOCAL_FILES_PATH.rstrip("/"):
        references = parse_qs(query).get("d", [url])
    elif upload := _UPLOAD_PATH.fullmatch(unquote(url_path)):
        # Label Studio adds a random prefix to the name of an uploaded file. The second reference uses that
        # prefix as a directory, so that `images` rejects two uploads that match the same local file.
        references = [upload["stored_name"], f"{upload['stored_name'][:8]}/{upload['name']}"]
    else:
        references = [url]
    for reference in references:
        if Path(path := images.resolve_reference(reference, directory)).is_file():
            return path
    return original_path or images.resolve_reference(references[0], directory)


def _is_image_url(value: Any) -> bool:
    return isinstance(value, str) and any(
        text.lower().endswith(SUFFIXES) for text in (value, value.partition("?")[0])
    )


def _get_image_size(results: Sequence[_Result], fields: _GraphFields, image: str | None) -> tuple[int, int]:
    if fields.image_width and fields.image_height:
        return fields.image_width, fields.image_height
    for result in results:
        # The size is 1x1 if the annotation was submitted before the image had loaded.
        if min(width := result.original_width or 0, height := result.original_height or 0) > 1:
            return round(width), round(height)
    if image is None:
        raise InputError("the task has neither an image nor its size")
    return read_image_size(image)


def _add_results(
    graph: SceneGraph, results: Sequence[_Result], dropped: Counter[str], corrected: Counter[str]
) -> SceneGraph:
    """Returns `graph` with the regions and relations in `results`."""
    regions: dict[object, list[_Result]] = {}  # Each control of a region has a result with the region's id.
    for index, result in enumerate(results):
        if result.type != "relation":
            regions.setdefault((index,) if result.id is None else result.id, []).append(result)
    nodes, node_indices, image_keys = list[Node](), dict[object, int](), set()
    for region_id, region_results in regions.items():
        values = [result.value for result in region_results]
        box = next(
            filter(None, (_convert_geometry(value, graph.width, graph.height) for value in values)), None
        )
        labels = (value.rectanglelabels or value.polygonlabels or value.labels or () for value in values)
        names = list(dict.fromkeys(name for group in labels for name in group if name.strip()))
        if box is None or not names:
            dropped["boxes with no label" if box else "results that are not rectangles or polygons"] += 1
            continue
        dropped["additional names of a box"] += len(names) - 1
        corrected["rotated rectangles and polygons, replaced by their bounding box"] += bool(
            values[0].rotation or values[0].points
        )
        image_keys.add((region_results[0].to_name, region_results[0].item_index))
        node_indices[region_id] = len(nodes)
        nodes.append(Node(names[0], box, region_results[0].score))
    if len(image_keys) > 1:
        raise InputError("its regions belong to several images. A graph describes one")

    relations = []
    for result in (result for result in results if result.type == "relation"):
        predicates = [label for label in result.labels or () if label.strip()]
        if result.from_id not in node_indices or result.to_id not in node_indices:
            dropped["relations of dropped regions"] += 1
        elif not predicates:
            dropped["relations with no label"] += 1
        else:
            start, end = node_indices[result.from_id], node_indices[result.to_id]
            pairs = {"right": [(start, end)], "left": [(end, start)], "bi": [(start, end), (end, start)]}
            relations += [
                Relation(subject, predicate, object_)
                for subject, object_ in pairs[result.direction]
                for predicate in predicates
            ]
    return replace(graph, objects=tuple(nodes), relations=tuple(relations))


def _convert_geometry(value: _Value, image_width: int, image_height: int) -> Box | None:
    """Returns the bounding box in pixels of a rectangle or a polygon, or None for another kind of result."""
    scale_x, scale_y = image_width / 100, image_height / 100
    if value.points:
        return compute_bounding_box(
            [x * scale_x for x, _ in value.points], [y * scale_y for _, y in value.points]
        )
    if value.x is None or value.y is None or value.width is None or value.height is None:
        return None
    angle = math.radians(value.rotation or 0)
    offsets = [(dx, dy) for dx in (0, value.width * scale_x) for dy in (0, value.height * scale_y)]
    return compute_bounding_box(
        [value.x * scale_x + dx * math.cos(angle) - dy * math.sin(angle) for dx, dy in offsets],
        [value.y * scale_y + dx * math.sin(angle) + dy * math.cos(angle) for dx, dy in offsets],
    )
