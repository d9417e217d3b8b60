"""The base class of the models that `save_model` writes and `load_model` reads."""

import abc
import dataclasses
from pathlib import Path
from typing import Any, ClassVar, Self

from ovsgg_jax.errors import InputError
from ovsgg_jax.models.layers import Params

_STORED_KEY = "stored_key"
NOT_STORED = {_STORED_KEY: None}
"""Field metadata that excludes a field from ovsgg.json."""


def store_as(key: str) -> dict[str, str]:
    """Returns field metadata that stores a field under `key` in ovsgg.json instead of under its name."""
    return {_STORED_KEY: key}


def get_stored_keys(model_class: "type[StoredModel]") -> dict[str, str]:
    """Returns the key in ovsgg.json of each stored field of `model_class`, by field name."""
    keys = {
        field.name: field.metadata.get(_STORED_KEY, field.name) for field in dataclasses.fields(model_class)
    }
    return {name: key for name, key in keys.items() if key is not None}


@dataclasses.dataclass(frozen=True)
class StoredModel(abc.ABC):
    """A trained model: its parameters and everything else that prediction needs.

    A subclass is a frozen dataclass that narrows the type of `config` and adds its own fields. Fields are
    written to ovsgg.json in order, and validated by their type annotations when read. Shared code uses only
    the interface of this class.

    Attributes:
        config: A frozen dataclass of the network's sizes.
        params: The parameters, which are stored in params.safetensors.
        objects: The default object classes.
        predicates: The default predicates.
    """

    kind: ClassVar[str]  # the `model_kind` of its entry in `registry.METHODS`
    description: ClassVar[str]  # for error messages, such as "an OvSGTR"
    # Whether bfloat16 was measured to lower this model's R@50 by under 1 point.
    supports_bfloat16: ClassVar[bool] = False

    config: Any
    params: Params = dataclasses.field(metadata=NOT_STORED)
    objects: tuple[str, ...]
    predicates: tuple[str, ...]

    @abc.abstractmethod
    def get_param_shapes(self) -> Params:
        """Returns the tree of shapes that `params` must have for `config`."""

    def validate_fields(self) -> None:
        """Raises ValueError if the stored fields contradict each other."""
        return

    def write_extra_files(self, directory: Path) -> None:
        """Writes the files of this kind of model, besides ovsgg.json and the parameters, to `directory`."""
        return

    @classmethod
    def read_extra_files(cls, directory: Path) -> dict[str, Any]:
        """Returns the fields that `write_extra_files` wrote to `directory`, by name."""
        return {}

    @property
    def predicts_relations(self) -> bool:
        """False for a standalone detector, which can only initialize training or supply boxes."""
        return True

    def require_class[Model](self, model_class: type[Model], source: str | Path, remedy: str) -> Model:
        """Returns this model, for a caller that accepts only one kind.

        Args:
            model_class: The accepted class.
            source: The name or path that the user gave, for the error message.
            remedy: What the user should pass instead, for the error message.

        Raises:
            InputError: If this model is not a `model_class`.
        """
        if not isinstance(self, model_class):
            raise InputError(f"{source} is {self.description}; {remedy}")
        return self

    def describe_variant(self) -> str:
        """Returns a short description of the architecture variant, or "" if the method has only one."""
        return ""

    def get_split_display_name(self, split_name: str) -> str | None:
        """Returns the text that replaces `split_name` in evaluation reports, or None to keep that name.

        A model uses it to disclose, for example, that its training text mentioned the novel predicates.
        """
        return None

    def get_untuned_model(self) -> Self | None:
        """Returns the model before fine-tuning, if this one is fine-tuned and still contains that model."""
        return None

    def with_feature_cache(self) -> Self:
        """Returns a model that caches its frozen encoder's outputs on disk, if it has such an encoder."""
        return self
