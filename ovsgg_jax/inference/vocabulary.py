"""Encodes object classes and predicates as the padded embeddings that a relation scorer reads."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from ovsgg_jax.errors import InputError
from ovsgg_jax.ops.devices import pad_rows

EmbedTexts = Callable[[Sequence[str]], Float[np.ndarray, "texts text_dim"]]

# Lists are padded to multiples of these, so that most changes of vocabulary need no recompilation.
_OBJECT_COUNT_MULTIPLE = 512
_PREDICATE_COUNT_MULTIPLE = 64
_MAX_NAME_COUNTS = {"objects": 20_000, "predicates": 2_000}


class NameEncoder(Protocol):
    """A model that maps names to its own embeddings, using the text encoder `embed_texts`."""

    def encode_objects(self, names: Sequence[str], embed_texts: EmbedTexts) -> Float[np.ndarray, "names dim"]:
        """Returns a row for each of the object classes `names`."""

    def encode_predicates(
        self, names: Sequence[str], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "names dim"]:
        """Returns a row for each of the predicates `names`."""


class VocabularyEmbeddings(NamedTuple):
    """One embedding for each name, in zero-padded lists.

    `rules` is an optional pytree of further arrays that a model derives from the names, such as which
    predicates entail others.
    """

    objects: Float[Array, "objects name_dim"]
    predicates: Float[Array, "predicates predicate_dim"]
    predicate_mask: Bool[Array, "predicates"]
    rules: Any = None


def embed_vocabulary(
    model: NameEncoder, objects: tuple[str, ...], predicates: tuple[str, ...], embed_texts: EmbedTexts
) -> VocabularyEmbeddings:
    """Encodes `objects` and `predicates` with `model` and `embed_texts`, and puts them on the device."""
    check_name_count(objects, "objects")
    check_name_count(predicates, "predicates")
    object_embeddings, _ = pad_rows(model.encode_objects(objects, embed_texts), _OBJECT_COUNT_MULTIPLE)
    predicate_embeddings, predicate_mask = pad_rows(
        model.encode_predicates(predicates, embed_texts), _PREDICATE_COUNT_MULTIPLE
    )
    return jax.device_put(VocabularyEmbeddings(object_embeddings, predicate_embeddings, predicate_mask))


def check_name_count(names: tuple[str, ...], kind: Literal["objects", "predicates"]) -> None:
    """Raises InputError if `names` has more than `_MAX_NAME_COUNTS[kind]` entries."""
    if len(names) > _MAX_NAME_COUNTS[kind]:
        raise InputError(f"there are {len(names):,} {kind}; the limit is {_MAX_NAME_COUNTS[kind]:,}")
