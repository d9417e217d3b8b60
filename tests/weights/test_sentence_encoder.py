"""The sentence encoder against the transformers library."""

import numpy as np
import pytest
import torch
import transformers

from ovsgg_jax.errors import InputError
from ovsgg_jax.weights import sentence_encoder
from ovsgg_jax.weights.ovsgtr_model import load_bert_tokenizer
from ovsgg_jax.weights.sentence_encoder import MINILM, SentenceEncoder
from tests.weights.transformers_models import UNUSUAL_TEXTS, randomize_parameters

# These texts fill several packed sequences, and one text has the maximum length.
TEXTS = ["sitting astride", "on " * 126, *UNUSUAL_TEXTS, "held by"]


def compute_reference_embeddings(model, encode_text):
    """Runs `model` on each of `TEXTS` separately, so that no padding or packing is involved."""
    with torch.no_grad():
        means = [model(torch.tensor([encode_text(text)])).last_hidden_state[0].mean(0) for text in TEXTS]
    return torch.nn.functional.normalize(torch.stack(means)).numpy()


@pytest.fixture(scope="module")
def reference_model():
    config = transformers.BertConfig(
        hidden_size=16, intermediate_size=24, num_attention_heads=2, num_hidden_layers=2
    )
    return randomize_parameters(transformers.BertModel(config))


@pytest.fixture(scope="module")
def source(reference_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bert")
    reference_model.save_pretrained(directory)
    return str(directory)


def test_embed_texts_matches_transformers(source, reference_model):
    tokenizer = load_bert_tokenizer()
    expected = compute_reference_embeddings(reference_model, lambda text: tokenizer.encode(text).ids)
    np.testing.assert_allclose(SentenceEncoder(source).embed_texts(TEXTS), expected, atol=1e-5)


@pytest.mark.slow
def test_published_minilm_matches_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    expected = compute_reference_embeddings(transformers.BertModel.from_pretrained(MINILM), tokenizer.encode)
    np.testing.assert_allclose(SentenceEncoder().embed_texts(TEXTS), expected, atol=1e-5)


def test_embed_texts_reuses_cached_embeddings(source, monkeypatch):
    expected = SentenceEncoder(source).embed_texts(["on", "under"])
    np.testing.assert_allclose(
        SentenceEncoder(source).embed_texts(["under", "on"]), expected[::-1], atol=1e-6
    )
    monkeypatch.setattr(sentence_encoder, "_sum_token_states", None)
    np.testing.assert_array_equal(SentenceEncoder(source).embed_texts(["on", "under"]), expected)


def test_embed_texts_accepts_empty_list(source):
    assert SentenceEncoder(source).embed_texts([]).shape == (0, 16)


@pytest.mark.parametrize(("text", "message"), [("on " * 127, "it has 129 tokens"), ("\udcff", "udcff")])
def test_embed_texts_rejects_invalid_text(text, message, source):
    with pytest.raises(InputError, match=message):
        SentenceEncoder(source).embed_texts([text])


def test_sentence_encoder_rejects_invalid_source_on_first_use():
    encoder = SentenceEncoder("minilm")
    with pytest.raises(InputError, match=f"such as {MINILM}"):
        encoder.embed_texts(["on"])


def test_sentence_encoder_rejects_other_vocabulary(tmp_path):
    transformers.BertConfig(vocab_size=100).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="vocab_size"):
        SentenceEncoder(str(tmp_path)).embed_texts(["on"])
