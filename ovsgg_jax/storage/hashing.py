"""Content hashes and file fingerprints. Stored files contain these values, so they must never change."""

import dataclasses
import hashlib
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

_HASH_LENGTH = 32  # hexadecimal digits; long enough for content-addressed file names
_SHORT_HASH_LENGTH = 16


def compute_sha256(content: bytes | memoryview) -> str:
    """Returns all 64 hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()


def hash_bytes(content: bytes | memoryview) -> str:
    """Returns the first 32 hexadecimal digits of the SHA-256 of `content`."""
    return compute_sha256(content)[:_HASH_LENGTH]


def hash_repr(value: object) -> str:
    """Returns `hash_bytes` of `repr(value)`. See `set_serialized_repr` before renaming a hashed class."""
    return hash_bytes(repr(value).encode())


def hash_values(*values: object) -> str:
    """Returns a 16-digit hash of `ascii(values)`, as stored in result directories."""
    return compute_sha256(ascii(values).encode())[:_SHORT_HASH_LENGTH]


def hash_file(path: str | Path) -> str | None:
    """Returns `hash_bytes` of the content of the local file `path`, or None if it cannot be read."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_HASH_LENGTH]
    except OSError:
        return None


def compute_checksum(values: Iterable[Any]) -> str:
    """Returns a CRC-32 as 8 hexadecimal digits. It is fast enough for all the weights of a model.

    Args:
        values: Arrays contribute their bytes, and other values their `repr`.
    """
    import numpy as np  # Imported here to keep `ovsgg --help` fast.

    crc = 0
    for value in values:
        content = np.ascontiguousarray(value).data if hasattr(value, "shape") else repr(value).encode()
        crc = zlib.crc32(content, crc)
    return f"{crc:08x}"


def get_size_and_mtime(path: str | Path | None) -> tuple[int, int] | None:
    """Returns the size and modification time of `path`, or None if it is None or inaccessible.

    Like make and rsync, resumed runs compare these values, because reading every image would be slow.
    """
    if not path:
        return None
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def get_file_fingerprint(path: Path) -> str:
    """Returns a hash that changes with the size or the modification time of `path`."""
    return hash_values(get_size_and_mtime(path))


def set_serialized_repr[T](class_name: str, /, **field_names: str) -> Callable[[type[T]], type[T]]:
    """Returns a class decorator that fixes the names in the `repr` of a dataclass or a NamedTuple.

    Stored hashes and random seeds are computed from `repr`, so the class and field names in it are part of
    the storage format. Apply this decorator above `@dataclass`.

    Args:
        class_name: The serialized class name.
        field_names: The serialized name of each field whose attribute has another name.

    Example:
        With `@set_serialized_repr("Order", scene_index="number")`, `SceneSpec(scene_index=1)` has the
        `repr` `Order(number=1)`.
    """

    def decorate(cls: Any) -> Any:
        if dataclasses.is_dataclass(cls):
            attributes = [field.name for field in dataclasses.fields(cls) if field.repr]
        else:
            attributes = list(cls._fields)
        if unknown_fields := field_names.keys() - set(attributes):
            raise TypeError(f"field_names of {class_name!r} has unknown fields: {sorted(unknown_fields)}")

        def format_instance(instance: object) -> str:
            fields = (f"{field_names.get(name, name)}={getattr(instance, name)!r}" for name in attributes)
            return f"{class_name}({', '.join(fields)})"

        setattr(cls, "__repr__", format_instance)  # noqa: B010  (type checkers reject method assignment)
        return cls

    return decorate
