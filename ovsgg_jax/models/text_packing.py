"""Sequence packing for the text encoder, so that one compiled program encodes any texts.

Texts are packed into chunks of a fixed length. In a causal encoder a token's output depends only on the
preceding tokens, so texts share their common prefixes, and a chunk is a trie of tokens in depth-first order.
A prompt then costs about 3 tokens instead of 20.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ovsgg_jax.models.clip import TextEncoder, TextEncoderConfig, l2_normalize
from ovsgg_jax.models.layers import Params

CHUNK_TOKENS = 256
NO_TOKEN = np.iinfo(np.int32).min  # pads a row of token ids

TokenIds = tuple[int, ...]
"""A tokenized text, with its special tokens. The id `-1 - k` refers to learned embedding `k`."""


class PackedChunks(NamedTuple):
    """Packed texts.

    Attributes:
        ids: The token ids.
        positions: Each token's position within its text.
        attention_ranges: The first and the last index of the tokens that attend to each token.
        output_indices: The index of each text's last token, padded with -1.
    """

    ids: Int[np.ndarray, "*chunks chunk_length"]
    positions: Int[np.ndarray, "*chunks chunk_length"]
    attention_ranges: Int[np.ndarray, "*chunks chunk_length 2"]
    output_indices: Int[np.ndarray, "*chunks texts"]

    def pad_chunks(self, chunk_count: int) -> "PackedChunks":
        """Appends empty chunks, up to `chunk_count` in total."""

        def pad_array(array: np.ndarray, value: int) -> np.ndarray:
            pad_widths = [(0, chunk_count - len(array))] + [(0, 0)] * (array.ndim - 1)
            return np.pad(array, pad_widths, constant_values=value)

        return PackedChunks(*map(pad_array, self, (0, 0, 0, -1)))


def pad_token_ids(texts: Sequence[TokenIds]) -> Int[np.ndarray, "texts max_length"]:
    """Stacks the tokenized `texts` into one array, padded with `NO_TOKEN`."""
    lengths = np.array(list(map(len, texts)))
    token_ids = np.full((len(texts), lengths.max()), NO_TOKEN, np.int32)
    token_ids[np.arange(token_ids.shape[1]) < lengths[:, None]] = list(itertools.chain.from_iterable(texts))
    return token_ids


def pack_texts(
    token_ids: Int[np.ndarray, "texts max_length"],
    config: TextEncoderConfig,
    chunk_length: int = CHUNK_TOKENS,
) -> tuple[PackedChunks, Int[np.ndarray, "texts"]]:
    """Packs texts into chunks. A subset of the texts never needs more chunks than the full set.

    Args:
        token_ids: The result of `pad_token_ids`.
        config: The text encoder's config. Prefixes are shared only if it is causal.
        chunk_length: The number of tokens in a chunk. It is raised to `config.max_length` if that is larger.

    Returns:
        The chunks, and each text's index into their flattened `output_indices`.
    """
    chunk_length = max(chunk_length, config.max_length)
    if not config.causal:
        token_ids = _pad_with_end_token(token_ids, config.max_length)
    order = np.lexsort(token_ids.T[::-1])
    token_ids, text_count, columns = token_ids[order], len(token_ids), np.arange(token_ids.shape[1])
    lengths = (token_ids != NO_TOKEN).sum(axis=1)
    prefix_lengths = np.zeros(text_count, int)  # of the prefix shared with the preceding text
    if config.causal:
        common_lengths = (token_ids[1:] == token_ids[:-1]).cumprod(axis=1).sum(axis=1)
        prefix_lengths[1:] = np.minimum(common_lengths, lengths[1:])
    max_texts = chunk_length // (2 if config.causal else config.max_length)  # per chunk
    chunk_starts = _find_chunk_starts(lengths, prefix_lengths, chunk_length, max_texts)
    chunk_count = len(chunk_starts)
    prefix_lengths[chunk_starts] = 0

    chunk_indices = np.searchsorted(chunk_starts, np.arange(text_count), side="right") - 1
    end_offsets = np.cumsum(lengths - prefix_lengths)
    end_offsets -= (end_offsets - lengths)[chunk_starts][chunk_indices]
    is_valid = columns < lengths[:, None]
    is_new = (columns >= prefix_lengths[:, None]) & is_valid
    # These index the concatenation of all chunks. A shared token inherits its index from the preceding text.
    flat_indices = np.where(
        is_new, (chunk_indices * chunk_length + end_offsets - lengths)[:, None] + columns, 0
    )
    flat_indices = np.maximum.accumulate(flat_indices)
    last_token_indices = flat_indices[np.arange(text_count), lengths - 1] % chunk_length

    ids, positions, range_ends = np.zeros((3, chunk_count * chunk_length), np.int32)
    ids[flat_indices[is_new]] = token_ids[is_new]
    positions[flat_indices[is_new]] = np.nonzero(is_new)[1]
    np.maximum.at(range_ends, flat_indices[is_valid], last_token_indices.repeat(lengths))
    range_starts = np.arange(len(ids), dtype=np.int32) % chunk_length - (0 if config.causal else positions)

    text_indices = np.empty(text_count, np.int32)
    text_indices[order] = chunk_indices * max_texts + np.arange(text_count) - chunk_starts[chunk_indices]
    output_indices = np.full(chunk_count * max_texts, -1, np.int32)
    output_indices[text_indices[order]] = last_token_indices
    arrays = ids, positions, np.column_stack([range_starts, range_ends]), output_indices
    return PackedChunks(*(array.reshape(chunk_count, -1, *array.shape[1:]) for array in arrays)), text_indices


def _pad_with_end_token(
    token_ids: Int[np.ndarray, "texts max_length"], length: int
) -> Int[np.ndarray, "texts length"]:
    """SigLIP was trained on texts padded with their end token, and pools at the last position."""
    end_tokens = token_ids[np.arange(len(token_ids)), (token_ids != NO_TOKEN).sum(axis=1) - 1]
    token_ids = np.pad(token_ids, [(0, 0), (0, length - token_ids.shape[1])], constant_values=NO_TOKEN)
    return np.where(token_ids == NO_TOKEN, end_tokens[:, None], token_ids)


def _find_chunk_starts(
    lengths: Int[np.ndarray, "texts"],
    prefix_lengths: Int[np.ndarray, "texts"],
    chunk_length: int,
    max_texts: int,
) -> Int[np.ndarray, "chunks"]:
    """Fills chunks greedily, and returns the index of the first text in each."""
    end_offsets, starts = np.cumsum(lengths - prefix_lengths), [0]
    while (start := starts[-1]) < len(lengths):
        stop = int(
            np.searchsorted(end_offsets, end_offsets[start] - lengths[start] + chunk_length, side="right")
        )
        starts.append(min(stop, start + max_texts))
    return np.array(starts[:-1])


def encode_chunks(
    config: TextEncoderConfig,
    params: Params,
    chunks: PackedChunks,
    learned_embeddings: Float[Array, "learned_tokens dim"] | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, "chunks texts projection_dim"]:
    """Returns the L2-normalized embedding at each of `chunks.output_indices`.

    Args:
        config: The text encoder's config.
        params: The text encoder's parameters.
        chunks: The packed texts.
        learned_embeddings: The input vectors that negative token ids refer to.
        dtype: The dtype of the matmuls.
    """
    encoder = TextEncoder(config, dtype).bind({"params": params})

    def encode_chunk(chunk: PackedChunks) -> Array:
        embeddings = encoder.token_embedding(jnp.maximum(chunk.ids, 0))
        if learned_embeddings is not None and len(learned_embeddings):
            is_learned = chunk.ids[:, None] < 0
            embeddings = jnp.where(is_learned, learned_embeddings[jnp.maximum(-1 - chunk.ids, 0)], embeddings)
        query_indices, ranges = jnp.arange(len(embeddings))[:, None], chunk.attention_ranges
        attention_mask = (query_indices >= ranges[:, 0]) & (query_indices <= ranges[:, 1])
        outputs = encoder.encode_embeddings(embeddings, jnp.asarray(chunk.positions), attention_mask)
        return l2_normalize(outputs[chunk.output_indices])

    return jax.vmap(encode_chunk)(chunks)
