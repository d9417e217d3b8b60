"""Reads the grounded captions that OvSGTR's authors released, such as coco_train2017_triple.json.

A grounded caption is stored as its parsed triplets, with a detected box for each noun phrase. Boxes are
normalized to [0, 1], which an image size of 1x1 indicates.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import FiniteFloat

from ovsgg_jax.datasets.formats.json_records import read_json_array
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Box, Node, Relation, SceneGraph
from ovsgg_jax.graphs.scene_graph import Name

_COORDINATE_TOLERANCE = 0.5  # How far a normalized coordinate may lie outside [0, 1].


@dataclass
class _GroundedRecord:
    """One image. Each list has one entry per caption."""

    image_id: int | str
    relations: list[list[tuple[Name, Name, Name]]]  # subject, object, predicate
    phrases: list[list[Name]]
    boxes: list[list[Box]]
    scores: list[list[FiniteFloat]]


def read_grounded_captions(path: Path) -> Iterator[SceneGraph]:
    """Yields one graph per record of `path`, with size 1x1, an `id` and no `image`.

    The objects of different captions are not merged.

    Raises:
        InputError: If the file has no boxes, or a record is invalid.
    """
    location, first_record = next(read_json_array(path, dict))
    if "boxes" not in first_record:
        raise InputError(
            f"{location} has no boxes, so its captions are not grounded. Pass the captions themselves, "
            "such as COCO's captions_train2017.json, and they will be parsed and grounded"
        )
    for location, record in read_json_array(path, _GroundedRecord):
        try:
            yield _build_graph(record)
        except ValueError as error:
            reason = (
                error
                if isinstance(error, InputError)
                else "its relations, phrases, boxes or scores differ in length"
            )
            raise InputError(f"{location}: {reason}") from None


def _build_graph(record: _GroundedRecord) -> SceneGraph:
    nodes: list[Node] = []
    relations: list[Relation] = []
    for triplets, phrases, boxes, scores in zip(
        record.relations, record.phrases, record.boxes, record.scores, strict=True
    ):
        node_indices = {phrase: index for index, phrase in enumerate(phrases, len(nodes))}
        nodes += (_build_node(*fields) for fields in zip(phrases, boxes, scores, strict=True))
        relations += (
            Relation(node_indices[subject], predicate, node_indices[object_])
            for subject, object_, predicate in triplets
            if subject in node_indices and object_ in node_indices and subject != object_
        )
    return SceneGraph(None, 1, 1, tuple(nodes), tuple(relations), record.image_id)


def _build_node(name: str, box: Box, score: float) -> Node:
    if (
        box[2] < box[0]
        or box[3] < box[1]
        or min(box) < -_COORDINATE_TOLERANCE
        or max(box) > 1 + _COORDINATE_TOLERANCE
    ):
        raise InputError(f"the box {list(box)} is not [x1, y1, x2, y2] in normalized coordinates")
    return Node(name, box, score)
