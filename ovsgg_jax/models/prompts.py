"""Tokenization and encoding of class names into OvSGTR's text prompt.

A phrase is one class name with the period that follows it. `EdgeConfig.kind` defines the text, classifier
and frequency heads.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from tokenizers import Tokenizer

from ovsgg_jax.compilation import lazy_jit
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.names import normalize_name
from ovsgg_jax.models.inputs import PADDING, Prompt
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import OvSGTR
from ovsgg_jax.ops.padding import ceil_divide, round_up

MAX_TOKENS = 4096
MAX_NAME_TOKENS = 64
# The official implementation starts a new [CLS] ... [SEP] segment after this many names, and those special
# tokens affect every score.
_NAMES_PER_SEGMENT = 151
# Lengths are padded to these multiples, so that similar vocabularies share a compiled program.
_TOKEN_MULTIPLE = 64
_NAME_MULTIPLE = 32
_NO_NAME = -1

Labels = Int[np.ndarray | Array, "padded_names"]


class PromptTokens(NamedTuple):
    """A tokenized prompt before BERT. `Prompt` documents the fields that the two share."""

    ids: Int[np.ndarray, "tokens"]
    positions: Int[np.ndarray, "tokens"]
    phrase_ids: Int[np.ndarray, "tokens"]
    is_predicate: Bool[np.ndarray, "tokens"]
    name_indices: Int[np.ndarray, "tokens"]  # into the objects or predicates; -1 for separators and padding


def tokenize_prompt(
    tokenizer: Tokenizer, objects: Sequence[str], predicates: Sequence[str], min_length: int = 0
) -> PromptTokens:
    """Tokenizes each list as `[CLS] name . name . [SEP]`. A period within a name does not end its phrase.

    Args:
        tokenizer: BERT's tokenizer.
        objects: The object class names.
        predicates: The predicate names.
        min_length: The minimum length after padding.

    Raises:
        InputError: If the prompt has more than `MAX_TOKENS` tokens, or `tokenize_class_name` rejects a name.
    """
    rows = []
    phrases = [
        (is_predicate, name_index, token_ids)
        for is_predicate, names in enumerate((objects, predicates))
        for name_index, token_ids in _iterate_phrases(tokenizer, names)
    ]
    for phrase_id, (is_predicate, name_index, token_ids) in enumerate(phrases):
        for position, token_id in enumerate(token_ids):
            is_separator = position == len(token_ids) - 1
            rows.append(
                (token_id, position, phrase_id, is_predicate, _NO_NAME if is_separator else name_index)
            )
    if len(rows) > MAX_TOKENS:
        raise InputError(
            f"these {len(objects) + len(predicates):,} names have {len(rows):,} tokens, and the limit is "
            f"{MAX_TOKENS:,}; use fewer names"
        )
    rows += [(0, 0, PADDING, False, _NO_NAME)] * max(-len(rows) % _TOKEN_MULTIPLE, min_length - len(rows))
    ids, positions, phrase_ids, predicate_flags, name_indices = np.array(rows, np.int32).T
    return PromptTokens(ids, positions, phrase_ids, predicate_flags.astype(bool), name_indices)


def compute_prompt_length(phrase_token_count: int, *name_counts: int) -> int:
    """Returns the padded length of a prompt.

    Args:
        phrase_token_count: The number of tokens in all names and their periods.
        *name_counts: The number of names in each list.
    """
    special_token_count = sum(2 * ceil_divide(name_count, _NAMES_PER_SEGMENT) for name_count in name_counts)
    return int(round_up(phrase_token_count + special_token_count, _TOKEN_MULTIPLE))


def tokenize_class_name(tokenizer: Tokenizer, name: str) -> list[int]:
    """Returns the ids that `tokenizer` gives the lowercased `name`, without special tokens.

    Raises:
        InputError: If `name` has no known token, or more than `MAX_NAME_TOKENS` tokens.
    """
    token_ids = tokenizer.encode(name.lower(), add_special_tokens=False).ids
    return _check_name_tokens(name, token_ids, tokenizer.token_to_id("[UNK]") or 0)


def tokenize_class_names(tokenizer: Tokenizer, names: Iterable[str]) -> Iterator[list[int]]:
    """Yields `tokenize_class_name(tokenizer, name)` for each of `names`, but tokenizes each word only once.

    The result is the same because no token of BERT spans a space.
    """
    tokenize_word = functools.cache(lambda word: tokenizer.encode(word, add_special_tokens=False).ids)
    unknown_id = tokenizer.token_to_id("[UNK]") or 0
    for name in names:
        token_ids = [token_id for word in name.lower().split(" ") for token_id in tokenize_word(word)]
        yield _check_name_tokens(name, token_ids, unknown_id)


def _check_name_tokens(name: str, token_ids: list[int], unknown_id: int) -> list[int]:
    if token_ids.count(unknown_id) == len(token_ids):
        raise InputError(f"the name {name!r} has no token in the model's vocabulary")
    if len(token_ids) > MAX_NAME_TOKENS:
        raise InputError(
            f"the name {name[:40]!r}... has {len(token_ids)} tokens; the limit is {MAX_NAME_TOKENS}"
        )
    return token_ids


def _iterate_phrases(tokenizer: Tokenizer, names: Sequence[str]) -> Iterator[tuple[int, list[int]]]:
    """Yields the name index and the token ids of each phrase. [CLS] and [SEP] are phrases of their own."""
    cls_id, sep_id, period_id = (tokenizer.token_to_id(token) or 0 for token in ("[CLS]", "[SEP]", "."))
    for start in range(0, len(names), _NAMES_PER_SEGMENT):
        yield _NO_NAME, [cls_id]
        for index, name in enumerate(names[start : start + _NAMES_PER_SEGMENT], start):
            yield index, [*tokenize_class_name(tokenizer, name), period_id]
        yield _NO_NAME, [sep_id]


def encode_prompt(
    model: OvSGTR,
    params: Params,
    tokenizer: Tokenizer,
    objects: Sequence[str],
    predicates: Sequence[str],
    trained_objects: Sequence[str] = (),
    trained_predicates: Sequence[str] = (),
) -> Prompt:
    """Tokenizes a vocabulary and runs BERT on it.

    Args:
        model: The network.
        params: The parameters of `model`.
        tokenizer: BERT's tokenizer.
        objects: The object class names.
        predicates: The predicate names.
        trained_objects: The object classes of a frequency head, in the order of its labels.
        trained_predicates: The predicate classes of a classifier or frequency head, likewise.

    Raises:
        InputError: If a name is not in the edge head's fixed list of classes, or tokenization fails.
    """
    kind = model.config.edges.kind
    object_labels = _look_up_labels(objects, trained_objects if kind == "frequency" else objects, "objects")
    predicate_labels = _look_up_labels(
        predicates, predicates if kind == "text" else trained_predicates, "predicates"
    )
    tokens = tokenize_prompt(tokenizer, objects, predicates if kind == "text" else ())
    return encode_tokens(model, params["bert"], tokens, object_labels, predicate_labels)


def encode_tokens(
    model: OvSGTR, bert_params: Params, tokens: PromptTokens, object_labels: Labels, predicate_labels: Labels
) -> Prompt:
    """Runs BERT on a tokenized prompt. It can be called under `jit`, as in a training step.

    Args:
        model: The network.
        bert_params: The "bert" subtree of its parameters.
        tokens: The result of `tokenize_prompt`.
        object_labels: Becomes `Prompt.object_labels`. Its length is the padded number of object names.
        predicate_labels: Becomes `Prompt.predicate_labels`, likewise.
    """
    token_ids, positions, phrase_ids, is_predicate, name_indices = tokens
    fields = {
        "positions": positions,
        "phrase_ids": phrase_ids,
        "is_predicate": is_predicate,
        "object_tokens": (name_indices == np.arange(len(object_labels))[:, None]) & ~is_predicate,
        "predicate_tokens": (name_indices == np.arange(len(predicate_labels))[:, None]) & is_predicate,
        "object_labels": object_labels,
        "predicate_labels": predicate_labels,
    }
    return Prompt(_run_bert(model, bert_params, token_ids, positions, phrase_ids), **jax.device_put(fields))


def _look_up_labels(
    names: Sequence[str], class_names: Sequence[str], category: str
) -> Int[np.ndarray, "padded_names"]:
    """Returns the 1-based index of each of `names` in `class_names`, padded with zeros."""
    label_by_key = {normalize_name(name): label for label, name in enumerate(class_names, 1)}
    if unknown_names := [name for name in names if normalize_name(name) not in label_by_key]:
        raise InputError(
            f"this model has a fixed list of {len(class_names)} {category}, which does not include "
            f"{', '.join(unknown_names)}; use a model with a text head, such as ovsgtr-ovdr-swint"
        )
    labels = [label_by_key[normalize_name(name)] for name in names]
    return np.array(labels + [0] * (-len(names) % _NAME_MULTIPLE), np.int32)


@lazy_jit(static_argnums=[0])
def _run_bert(
    model: OvSGTR, params: Params, *inputs: Int[Array, "tokens"]
) -> Float[Array, "tokens text_dim"]:
    return model.bind({"params": {"bert": params}}).bert(*inputs)
