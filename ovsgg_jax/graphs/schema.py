"""Parses the JSON text of one record into a `SceneGraph`, checking its keys and the types of its values.

Unknown keys are ignored, unless that would silently lose a field. A synonym of an absent field is read as
that field, and a key that only resembles the field is an error.
"""

import difflib
import re
from collections.abc import Mapping
from dataclasses import fields as dataclass_fields
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.scene_graph import Node, Relation, SceneGraph
from ovsgg_jax.graphs.validation import check_counts

SCHEMA = TypeAdapter(SceneGraph)
_IDENTIFIER_SCHEMA = TypeAdapter(tuple[str | None, int | str | None, int | None])
RecordFields = dict[str, Any]

_FIELDS: Mapping[type, frozenset[str]] = {
    record_type: frozenset(field.name for field in dataclass_fields(record_type))
    for record_type in (SceneGraph, Node, Relation)
}
# The field that each alternative key means. The keys are in lower case, without separators.
_SYNONYMS = {
    **dict.fromkeys(("relation", "relationship", "relationships", "rels", "edges"), "relations"),
    **dict.fromkeys(
        ("imagepath", "imagefile", "imagename", "img", "imgpath", "filename", "filepath"), "image"
    ),
    **dict.fromkeys(("confidence", "conf", "probability", "prob"), "score"),
    "nodes": "objects",
}
# Optional fields that change a result if a misspelled key is ignored.
_TYPO_CHECKED_FIELDS = ("image", "objects", "relations", "score")
_MIN_TYPO_SIMILARITY = 0.8
_OTHER_FORMAT_KEYS = frozenset(
    ("annotations", "bbox", "bboxes", "boxes", "boxes_1024", "detections", "regions", "shapes")
)
_RELATIONS_KEY = re.compile(
    r"(^|[\W_])(rels?|relation(ship)?s?|triplets?|triples?|edges)($|[\W_])", re.IGNORECASE
)
_SUBJECT_OBJECT_KEYS = (("subject_id", "object_id"), ("sub", "obj"), ("subj", "obj"), ("source", "target"))


def parse_fields(text: str) -> RecordFields:
    """Returns the values of the JSON object `text` under the schema's keys, without checking their types.

    Raises:
        InputError: If `text` is not a JSON object in UTF-8, or an unknown key contains a known field.
    """
    try:
        record = from_json(text.encode())
    except UnicodeEncodeError:
        raise InputError("not UTF-8 text. A graph file is JSON Lines, saved as UTF-8.") from None
    except ValueError as error:
        reason = str(error).replace("line 1 column", "column")  # The parser read only this line.
        raise InputError(f"Invalid JSON: {reason}. A graph file contains one JSON object per line.") from None
    if not isinstance(record, dict):
        raise InputError(
            "not a JSON object. A graph file contains one JSON object per line, with no list around them."
        )
    if not record.keys() <= _FIELDS[SceneGraph]:
        _check_format(record)
        _resolve_keys(record, SceneGraph)
        _check_misplaced_relations(record, "")
        _check_misplaced_fields(record)
    # Exports of data frames write null for an absent value.
    return {key: value for key, value in record.items() if value is not None}


def build_graph(fields: RecordFields) -> SceneGraph:
    """Builds a graph from the result of `parse_fields`. `validation` checks its boxes and indices.

    Raises:
        InputError: If a value in `fields` is missing or has the wrong type, or there are too many items.
    """
    objects, relations = (
        items if isinstance(items := fields.get(key), list) else [] for key in ("objects", "relations")
    )
    check_counts(len(objects), len(relations))
    for key, record_type, items in (("objects", Node, objects), ("relations", Relation, relations)):
        if _has_unknown_keys(items, record_type):
            for index, item in enumerate(items):
                _resolve_keys(item, record_type, f"{key}[{index}].")
                if not relations:
                    _check_misplaced_relations(item, f"{key}[{index}].")
    try:
        return SCHEMA.validate_python(fields)
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


def get_identifiers(fields: RecordFields) -> RecordFields:
    """Returns the validated `image`, `id` and `frame` of `fields`, even if other fields are invalid."""
    keys = "image", "id", "frame"
    try:
        return dict(zip(keys, _IDENTIFIER_SCHEMA.validate_python(tuple(map(fields.get, keys))), strict=True))
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from None


def format_validation_error(error: ValidationError) -> str:
    """Formats the first entry of `error`, as in `objects[2].box[3]: Field required`."""
    first_error = error.errors(include_url=False)[0]
    field = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first_error["loc"])
    reasons = {
        "string_pattern_mismatch": "A name cannot be blank",
        "dataclass_type": "Input should be an object",
    }
    value = first_error["input"]
    detail = f"the keys {', '.join(map(str, value)):.80}" if isinstance(value, dict) else f"{value!r:.60}"
    reason = reasons.get(first_error["type"], first_error["msg"])
    return f"{field.lstrip('.')}: {reason} (found {detail})".removeprefix(": ")


def _has_unknown_keys(items: list[Any], record_type: type) -> bool:
    """Returns whether `items` are all JSON objects, and one has a key that `record_type` does not."""
    try:
        return not set().union(*items) <= _FIELDS[record_type] and all(
            isinstance(item, dict) for item in items
        )
    except TypeError:
        return False


def _check_format(record: RecordFields) -> None:
    if not record.get("objects") and (
        keys := [key for key in record if key in _OTHER_FORMAT_KEYS and record[key]]
    ):
        raise InputError(
            f"this is another format: it has the key '{keys[0]}' but no 'objects'. "
            "A graph lists its 'objects', each with a 'name' and a 'box'."
        )


def _resolve_keys(record: RecordFields, record_type: type, prefix: str = "") -> None:
    """Renames synonyms of absent fields in place. Raises InputError for a key that only resembles one."""
    for key in [key for key in record if key not in _FIELDS[record_type]]:
        field, is_synonym = _match_field(key, record_type)
        if field is None or record.get(field) not in (None, []) or record[key] in (None, []):
            continue
        if not _has_compatible_type(field, record[key], is_synonym):
            continue
        if not is_synonym:
            raise InputError(
                f"{prefix}{key}: unknown key. Rename it to '{field}' if that is meant, or remove it."
            )
        record[field] = record.pop(key)


def _has_compatible_type(field: str, value: Any, is_synonym: bool) -> bool:
    """Whether `value` has a type that `field` could have. `"store": "north"` is not a misspelled score."""
    if field in ("score", "frame"):
        return re.fullmatch(r"[-+.\de]*\d|nan|-?inf", str(value)) is not None
    if field in ("objects", "relations"):
        if isinstance(value, list):
            return is_synonym or isinstance(value[0], dict | list)
        return isinstance(value, dict) or (isinstance(value, str) and value.startswith(("[", "{")))
    return field != "image" or isinstance(value, str)


@lru_cache(maxsize=1024)
def _match_field(key: str, record_type: type) -> tuple[str | None, bool]:
    """Returns the field that an unknown `key` may mean, and whether `key` is a known synonym of it."""
    normalized_key = re.sub(r"[\W_]", "", key.lower())
    fields_by_key = {field.replace("_", ""): field for field in _FIELDS[record_type]}
    fields_by_key |= {synonym: field for synonym, field in _SYNONYMS.items() if field in _FIELDS[record_type]}
    if normalized_key in fields_by_key:
        return fields_by_key[normalized_key], True
    if normalized_key.endswith("id"):  # `image_id` is not a misspelling of `image`.
        return None, False
    # A key such as `rel_score` may or may not be the ranking score.
    if record_type is Relation and normalized_key.endswith("score"):
        return "score", False
    candidates = [name for name, field in fields_by_key.items() if field in _TYPO_CHECKED_FIELDS]
    close_matches = difflib.get_close_matches(normalized_key, candidates, n=1, cutoff=_MIN_TYPO_SIMILARITY)
    return (fields_by_key[close_matches[0]] if close_matches else None), False


def _check_misplaced_relations(record: RecordFields, prefix: str) -> None:
    """Raises if a graph without `relations` contains triplets under some other key."""
    if record.get("relations") and not prefix:
        return
    for key, value in record.items():
        if key != "objects" and isinstance(value, list) and value and _is_triplet(value[0]):
            raise InputError(
                f"{prefix}{key}: unknown key that contains relations. Move them to the graph's "
                "'relations', each with a 'subject', a 'predicate' and an 'object'."
            )


def _check_misplaced_fields(record: RecordFields) -> None:
    """Raises if `objects` or `relations` is absent, and an unknown key contains that field's data."""
    for field in ("objects", "relations"):
        if record.get(field) is not None:
            continue
        for key, value in record.items():
            if key not in _FIELDS[SceneGraph] and _contains_field(field, key, value):
                raise InputError(
                    f"{key}: unknown key that contains {field}. Move them to the graph's '{field}'."
                )


def _contains_field(field: str, key: str, value: Any) -> bool:
    if isinstance(value, dict) and isinstance(value.get(field), list) and value[field]:  # a nested graph
        return True
    first_item = value[0] if isinstance(value, list) and value else None
    if field == "objects":
        return isinstance(first_item, dict) and not {"box", "bbox"}.isdisjoint(first_item)
    if isinstance(first_item, dict) and any(
        subject_key in first_item and object_key in first_item
        for subject_key, object_key in _SUBJECT_OBJECT_KEYS
    ):
        return True
    return (
        bool(value)
        and _RELATIONS_KEY.search(key) is not None
        and _has_compatible_type(field, value, is_synonym=True)
    )


def _is_triplet(value: Any) -> bool:
    if isinstance(value, dict):
        return not {"subject", "predicate", "object", "relation"}.isdisjoint(value)
    return isinstance(value, list) and len(value) == 3 and isinstance(value[1], str)
