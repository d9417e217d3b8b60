"""Serialized names for the fields of model configs.

A config's serialized form is stored in ovsgg.json, and its `repr` is hashed into the model checksum that
output directories store. Both use the serialized names, so renaming a field does not invalidate those files.
"""

import dataclasses
from typing import Any, ClassVar

import pydantic


def serialize_as(name: str) -> Any:
    """Returns `Annotated` metadata that gives a field of a `SerializableConfig` the serialized `name`."""
    return pydantic.Field(alias=name)


@dataclasses.dataclass(frozen=True, repr=False)
class SerializableConfig:
    """The base class of configs that use `serialize_as`. Declare subclasses with `repr=False`."""

    __pydantic_config__: ClassVar = pydantic.ConfigDict(
        serialize_by_alias=True, extra="forbid", allow_inf_nan=False
    )

    def __repr__(self) -> str:
        items = (
            f"{_get_serialized_name(field)}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if field.repr
        )
        return f"{type(self).__name__}({', '.join(items)})"


def _get_serialized_name(field: dataclasses.Field[Any]) -> str:
    metadata = getattr(field.type, "__metadata__", None)
    return metadata[0].alias if metadata else field.name
