"""Packed texts, against each text encoded separately by a NumPy transformer."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.models.text_packing import pack_texts, pad_token_ids
from ovsgg_jax.weights.dual_encoder import embed_token_ids
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from tests.methods.dpa.reference import compute_text_embedding

TEXTS = st.lists(st.lists(st.integers(-2, 2), min_size=1, max_size=9).map(tuple), min_size=1, max_size=60)


@pytest.fixture(scope="module")
def encoder():
    return load_dual_encoder("random-clip")


def unpack_texts(chunks, text_indices):
    """Yields the token ids that each text's last token attends to."""
    for text_index in text_indices:
        chunk_index, index_in_chunk = divmod(text_index, chunks.output_indices.shape[1])
        output_index = chunks.output_indices[chunk_index, index_in_chunk]
        range_starts, range_ends = chunks.attention_ranges[chunk_index].T
        attention_mask = (range_starts <= output_index) & (output_index <= range_ends)
        assert chunks.positions[chunk_index, attention_mask].tolist() == list(range(attention_mask.sum()))
        yield tuple(chunks.ids[chunk_index, attention_mask])


@given(texts=TEXTS, chunk_length=st.integers(9, 40))
def test_pack_texts_limits_attention_to_each_text(encoder, texts, chunk_length):
    config = dataclasses.replace(encoder.config.text, max_length=9)
    chunks, text_indices = pack_texts(pad_token_ids(texts), config, chunk_length)
    assert list(unpack_texts(chunks, text_indices)) == texts
    subset_chunks, _ = pack_texts(pad_token_ids(texts[::2]), config, chunk_length)
    assert len(subset_chunks.ids) <= len(chunks.ids)


@pytest.mark.parametrize("causal", [True, False])
def test_embed_token_ids_matches_unpacked_reference(encoder, causal):
    rng = np.random.default_rng(0)
    config = dataclasses.replace(encoder.config.text, max_length=12, causal=causal)
    params = encoder.params["text"]
    position_embeddings = params["positions"]["embedding"][:12]
    params = params | {"positions": {"embedding": position_embeddings}}
    learned_embeddings = rng.normal(size=(3, 32)).astype(np.float32)
    texts = [(*rng.integers(-3, 3, rng.integers(12)).tolist(), 256) for _ in range(150)]

    actual = embed_token_ids(config, params, pad_token_ids(texts), learned_embeddings)

    expected = [compute_text_embedding(config, params, learned_embeddings, text) for text in texts]
    np.testing.assert_allclose(actual, expected, atol=2e-6)
