"""Streams and validates the records of JSON files that are too large to load."""

import codecs
import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import ijson
from pydantic import TypeAdapter, ValidationError

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.schema import format_validation_error
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

_get_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def read_json_array[Record](
    path: Path,
    schema: type[Record],
    key: str = "",
    log: ValidationLog | None = None,
    *,
    is_optional: bool = False,
) -> Iterator[tuple[str, Record]]:
    """Yields each item of a JSON array as (location for error messages, record).

    Args:
        path: The JSON file.
        schema: The type that pydantic validates each item against.
        key: The top-level key of the array. If empty, the array is the entire document.
        log: If set, invalid items are skipped and logged, as in `skip_invalid`.
        is_optional: Whether the array may be missing or empty.

    Raises:
        InputError: If the JSON is malformed, or the array is missing or empty.
    """
    adapter = TypeAdapter(schema)

    def read_items() -> Iterator[tuple[str, Any]]:
        record_count = 0
        with _open_json_file(path) as file:
            items = ijson.items(file, f"{key}.item".lstrip("."), use_float=True)
            for record_count, item in enumerate(items, start=1):
                yield (
                    f"{path}, {key} record {record_count}" if key else f"{path}, record {record_count}",
                    item,
                )
        if not record_count and not is_optional:
            raise InputError(f"{path}: expected a list of records" + (f" under {key!r}" if key else ""))

    def parse_item(item: tuple[str, Any]) -> tuple[str, Record]:
        location, value = item
        return location, validate_record(adapter, value, location)

    return skip_invalid(read_items(), parse_item, log)


def read_json_object[Record](
    path: Path, schema: type[Record], key: str = "", log: ValidationLog | None = None
) -> Iterator[tuple[str, str, Record]]:
    """Yields each member of a JSON object as (location for error messages, name, record).

    `path`, `schema`, `key`, `log` and the errors are as in `read_json_array`.
    """
    adapter = TypeAdapter(schema)

    def read_members() -> Iterator[tuple[str, str, Any]]:
        name = None
        with _open_json_file(path) as file:
            for name, value in ijson.kvitems(file, key, use_float=True):
                yield f"{path}, record {name!r}", name, value
        if name is None:
            raise InputError(f"{path}: expected an object of records" + (f" under {key!r}" if key else ""))

    def parse_member(member: tuple[str, str, Any]) -> tuple[str, str, Record]:
        location, name, value = member
        return location, name, validate_record(adapter, value, location)

    return skip_invalid(read_members(), parse_member, log)


def is_json_array(path: Path) -> bool:
    """Returns whether the JSON file at `path` starts with an array."""
    with _open_json_file(path) as file:
        return file.read(1000).lstrip().startswith(b"[")


def read_json_document[Record](path: Path, schema: type[Record]) -> Record:
    """Returns the whole of the JSON file at `path`, validated against `schema`."""
    with _open_json_file(path) as file:
        (value,) = ijson.items(file, "", use_float=True)
    return validate_record(_get_adapter(schema), value, str(path))


@contextlib.contextmanager
def _open_json_file(path: Path) -> Iterator[BinaryIO]:
    """Opens `path` after any byte order mark, and converts parse errors in the block to InputError."""
    with path.open("rb") as file:
        if file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            yield file
        except (ijson.JSONError, UnicodeDecodeError) as error:
            text = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            # The parser reports no line number, but the second line of its message quotes the context.
            reason = " Near: ".join(" ".join(line.split()) for line in text.splitlines()[:2] if line.strip())
            raise InputError(f"{path}: not valid JSON in UTF-8 ({reason})") from None


def validate_record[Record](adapter: TypeAdapter[Record], value: Any, location: str) -> Record:
    """Returns `value` as the type of `adapter`, or raises an InputError that starts with `location`."""
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise InputError(f"{location}: {format_validation_error(error)}") from None
