"""Loads a BERT sentence encoder, such as all-MiniLM-L6-v2, and embeds short texts by mean pooling."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from tokenizers import Tokenizer

from ovsgg_jax.compilation import lazy_jit
from ovsgg_jax.errors import InputError
from ovsgg_jax.models.bert import Bert, BertConfig
from ovsgg_jax.models.layers import Params
from ovsgg_jax.storage.cache import ArrayCache
from ovsgg_jax.storage.hashing import hash_repr
from ovsgg_jax.weights.conversion import StateDict, convert_state_dict
from ovsgg_jax.weights.conversion_cache import load_converted_model
from ovsgg_jax.weights.dual_encoder import tokenize_text
from ovsgg_jax.weights.official_key_map import map_bert
from ovsgg_jax.weights.ovsgtr_model import load_bert_tokenizer
from ovsgg_jax.weights.transformers_checkpoint import BertSchema
from ovsgg_jax.weights.transformers_config import read_transformers_config

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Texts are packed into sequences of this many tokens, so that one compiled program encodes any list.
_SEQUENCE_LENGTH = 128
_PADDING_SEGMENT = -1
_IGNORED_KEYS = r"bert\.(embeddings\.position_ids|pooler\..*)"


class SentenceEncoder:
    """A sentence encoder with the vocabulary of bert-base-uncased. Its weights load on first use.

    Args:
        source: A repository name on the Hugging Face Hub, or a directory in the format of transformers.
    """

    def __init__(self, source: str = MINILM) -> None:
        self._source = source

    def embed_texts(self, texts: Sequence[str]) -> Float[np.ndarray, "texts embed_dim"]:
        """Returns the unit-length embeddings of `texts`. Each list is cached on disk.

        Raises:
            InputError: If a text is too long or is not valid Unicode, or the encoder cannot be loaded.
        """
        *_, directory = self._model
        key = f"texts/{hash_repr(list(map(str, texts)))}"
        return ArrayCache(directory).get_or_compute(key, lambda: self._compute_embeddings(texts))

    @functools.cached_property
    def _model(self) -> tuple[BertConfig, Params, Path]:
        def convert(state_dict: StateDict, config: BertConfig) -> Params:
            prefixed = {f"bert.{key}": tensor for key, tensor in state_dict.items()}
            token_ids = np.zeros(1, np.int32)
            shapes = jax.eval_shape(lambda: Bert(config).init(jax.random.key(0), *[token_ids] * 3))
            return convert_state_dict(
                prefixed, map_bert("params", "bert"), shapes, _IGNORED_KEYS, self._source
            )

        def read_config(path: Path) -> BertConfig:
            return read_transformers_config(path, BertSchema).build_config()

        return load_converted_model(self._source, MINILM, read_config, convert)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_bert_tokenizer()

    def _compute_embeddings(self, texts: Sequence[str]) -> Float[np.ndarray, "texts embed_dim"]:
        config, variables, _ = self._model
        variables = jax.device_put(variables)
        sums = [np.zeros((0, config.embed_dim), np.float32)]
        for sequence in _pack_texts(list(map(self._tokenize_text, texts))):
            rows = [
                (token_id, position, segment)
                for segment, token_ids in enumerate(sequence)
                for position, token_id in enumerate(token_ids)
            ]
            rows += [(0, 0, _PADDING_SEGMENT)] * (_SEQUENCE_LENGTH - len(rows))
            sums.append(np.asarray(_sum_token_states(config, variables, *np.array(rows).T))[: len(sequence)])
        embeddings = np.concatenate(sums)
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    def _tokenize_text(self, text: str) -> Sequence[int]:
        token_ids = tokenize_text(self._tokenizer, text)
        if len(token_ids) > _SEQUENCE_LENGTH:
            raise InputError(
                f"{text!r} is too long: it has {len(token_ids)} tokens, and the text encoder reads at most "
                f"{_SEQUENCE_LENGTH}. Use a short English name"
            )
        return token_ids


def _pack_texts(texts: list[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
    """Groups consecutive tokenized `texts` into sequences of at most `_SEQUENCE_LENGTH` tokens."""
    sequence: list[Sequence[int]] = []
    for token_ids in texts:
        if sum(map(len, sequence)) + len(token_ids) > _SEQUENCE_LENGTH:
            yield sequence
            sequence = []
        sequence.append(token_ids)
    if sequence:
        yield sequence


@lazy_jit(static_argnums=[0])
def _sum_token_states(
    config: BertConfig,
    variables: Params,
    token_ids: Int[Array, "tokens"],
    positions: Int[Array, "tokens"],
    segments: Int[Array, "tokens"],
) -> Float[Array, "tokens embed_dim"]:
    """Returns, in row i, the sum of the last hidden states of the tokens of segment (text) i."""
    with jax.default_matmul_precision("highest"):  # All devices share the cached results.
        states = jnp.asarray(Bert(config).apply(variables, token_ids, positions, segments))
        return jax.nn.one_hot(segments, len(segments)).T @ states
