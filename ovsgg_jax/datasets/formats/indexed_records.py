"""Helpers for JSON annotations that store columns of per-image values, and class indices instead of names."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ovsgg_jax.datasets.formats.json_records import read_json_array, validate_record
from ovsgg_jax.errors import InputError, prefix_errors
from ovsgg_jax.graphs import Box, Node, Relation, SceneGraph
from ovsgg_jax.graphs.scene_graph import Name
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

IndexTriplet = tuple[int, int, int]
"""The indices of a subject box, an object box and a predicate."""

_MISSING = object()


@dataclasses.dataclass(frozen=True)
class ClassTable:
    """The class names of a dataset, by index.

    Attributes:
        objects: The object classes.
        predicates: The predicates.
        first_index: The index of the first entry of both. It is 1 if 0 means the background.
    """

    objects: Sequence[str]
    predicates: Sequence[str]
    first_index: int = 0

    def build_nodes(self, boxes: Sequence[Box], class_indices: Sequence[int]) -> tuple[Node, ...]:
        """Returns a node for each of `boxes`. Raises InputError if `class_indices` has another length."""
        if len(boxes) != len(class_indices):
            raise InputError(f"it has {len(boxes)} boxes, but {len(class_indices)} object classes")
        names = (self._get_name(self.objects, index, "object class") for index in class_indices)
        return tuple(map(Node, names, boxes))

    def build_relations(self, triplets: Iterable[IndexTriplet], node_count: int) -> tuple[Relation, ...]:
        """Returns a relation for each of `triplets`, among `node_count` nodes.

        Raises:
            InputError: If an index is out of range.
        """
        relations = []
        for subject, object_, predicate in triplets:
            if not (0 <= subject < node_count and 0 <= object_ < node_count):
                raise InputError(
                    f"the relation {[subject, object_, predicate]} refers to a missing box. The image has "
                    f"{node_count} boxes, and a relation is [subject, object, predicate]"
                )
            relations.append(Relation(subject, self.get_predicate(predicate), object_))
        return tuple(relations)

    def get_predicate(self, index: int) -> str:
        """Returns the predicate with `index`. Raises InputError if there is none."""
        return self._get_name(self.predicates, index, "predicate")

    def _get_name(self, names: Sequence[str], index: int, kind: str) -> str:
        if not 0 <= index - self.first_index < len(names):
            last_index = self.first_index + len(names) - 1
            raise InputError(f"the {kind} {index} is not in the range {self.first_index} to {last_index}")
        return names[index - self.first_index]


def read_class_names(path: Path, key: str) -> list[str]:
    """Returns the names in the array `key` of the JSON file `path`, with spaces instead of underscores."""
    return [name.replace("_", " ") for _, name in read_json_array(path, Name, key)]


def read_json_columns(path: Path, keys: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Streams parallel arrays of a JSON object as rows of (location for error messages, values by key).

    Args:
        path: The JSON file.
        keys: The top-level keys of the arrays.

    Raises:
        InputError: If an array is missing, or shorter than another.
    """
    columns = ((value for _, value in read_json_array(path, object, key)) for key in keys)
    for number, values in enumerate(itertools.zip_longest(*columns, fillvalue=_MISSING), start=1):
        if _MISSING in values:
            raise InputError(
                f"{path}: {', '.join(keys)} must have equal lengths, but {keys[values.index(_MISSING)]} has "
                f"only {number - 1:,} entries"
            )
        yield f"{path}, record {number}", dict(zip(keys, values, strict=True))


def parse_records[Record](
    records: Iterable[tuple[str, Any]],
    schema: type[Record],
    build_graph: Callable[[Record], SceneGraph],
    log: ValidationLog,
) -> Iterator[SceneGraph]:
    """Yields the graph of each valid record.

    Args:
        records: Pairs of a location for error messages and a JSON value.
        schema: The type that pydantic validates each value against.
        build_graph: Converts a validated record, and raises InputError if it is invalid.
        log: Receives the error of each skipped record, as in `skip_invalid`.
    """
    adapter = TypeAdapter(schema)

    def parse_record(record: tuple[str, Any]) -> SceneGraph:
        location, value = record
        validated_record = validate_record(adapter, value, location)
        with prefix_errors(location):
            return build_graph(validated_record)

    return skip_invalid(records, parse_record, log)
