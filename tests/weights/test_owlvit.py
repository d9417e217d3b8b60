"""Conversion, caching and outputs of a small random OWL-ViT saved by transformers, without a network."""

import dataclasses
import itertools
import json
import shutil
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import transformers

from ovsgg_jax.errors import InputError
from ovsgg_jax.models.owlvit import OwlViT
from ovsgg_jax.storage.cache import ArrayCache
from ovsgg_jax.weights import dual_encoder, dual_encoder_loading
from ovsgg_jax.weights.owlvit import load_owlvit
from tests.unoptimized_jit import unoptimized_jit
from tests.weights.checkpoint_builders import assert_same_params
from tests.weights.transformers_models import (
    IMAGE,
    MERGES,
    NAMES,
    UNUSUAL_TEXTS,
    VOCABULARY,
    save_owlvit,
    write_bpe_files,
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The saved directory, and transformers' output for IMAGE and NAMES."""
    directory = tmp_path_factory.mktemp("owlvit")
    return directory, save_owlvit(directory)


@pytest.fixture(scope="module")
def expected_text_embeddings(checkpoint):
    return checkpoint[1].text_embeds[0]


@pytest.fixture(scope="module")
def encoder(checkpoint):
    return load_owlvit(checkpoint[0])


@pytest.fixture(scope="module")
def float32_output(encoder):
    return detect_objects(encoder, jnp.float32)


@pytest.fixture
def model_directory(checkpoint, tmp_path, monkeypatch):
    """A copy of the checkpoint that a test may modify, with an empty cache."""
    monkeypatch.setenv("OVSGG_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(checkpoint[0], tmp_path / "model")


@pytest.fixture
def embed_chunks_spy():
    with mock.patch.object(dual_encoder, "_embed_chunks", wraps=dual_encoder._embed_chunks) as spy:
        yield spy


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def detect_objects(encoder, dtype):
    apply_model = unoptimized_jit(OwlViT(encoder.config, dtype).apply)
    return jax.device_get(apply_model({"params": encoder.params}, encoder.resize_image(IMAGE)))


def omit_default_field(model_directory):
    path = model_directory / "config.json"
    config = json.loads(path.read_text())
    del config["vision_config"]["hidden_act"]
    path.write_text(json.dumps(config))


def embed_without_cache(encoder, texts):
    return dataclasses.replace(encoder).embed_texts(texts)


def test_owlvit_matches_transformers(encoder, float32_output, checkpoint):
    expected, text_embeddings = checkpoint[1], encoder.embed_texts(NAMES)
    assert_close(text_embeddings, expected.text_embeds[0])
    assert_close(float32_output.features, expected.image_embeds.reshape(16, 24))
    assert_close(float32_output.boxes, expected.pred_boxes[0])
    assert_close(float32_output.compute_logits(text_embeddings), expected.logits[0], 1e-4)


def test_owlvit_in_bfloat16_approximates_float32(encoder, float32_output):
    output = detect_objects(encoder, jnp.bfloat16)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(output)} == {"float32"}
    assert 0 < np.abs(output.boxes - float32_output.boxes).max() < 0.02
    assert_close(output.embeddings, float32_output.embeddings, 0.02)


def test_tokenizer_matches_transformers(encoder, checkpoint):
    reference = transformers.AutoTokenizer.from_pretrained(checkpoint[0])
    for text in (*UNUSUAL_TEXTS, *NAMES):
        assert encoder.tokenizer.encode(text).ids == reference(text).input_ids, text


@pytest.mark.parametrize("has_tokenizer_file", [True, False])
def test_first_load_builds_tokenizer_of_transformers_without_importing_it(
    model_directory, monkeypatch, has_tokenizer_file
):
    expected = json.loads(transformers.CLIPTokenizer(VOCABULARY, MERGES).backend_tokenizer.to_str())
    if not has_tokenizer_file:
        (model_directory / "tokenizer.json").unlink()
        write_bpe_files(model_directory)
    monkeypatch.setitem(sys.modules, "transformers", None)
    actual = json.loads(load_owlvit(model_directory).tokenizer.to_str())
    for key in ("normalizer", "pre_tokenizer", "model", "post_processor"):  # Stored checksums cover these.
        assert actual[key] == expected[key]


def test_concurrent_first_loads_convert_once(model_directory):
    read_params = dual_encoder_loading.read_dual_encoder_params
    with (
        mock.patch.object(dual_encoder_loading, "read_dual_encoder_params", wraps=read_params) as spy,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(load_owlvit, [model_directory] * 4))
    assert spy.call_count == 1


def test_tokenizer_treats_literal_end_token_as_text(encoder):
    assert encoder.tokenizer.encode("<|endoftext|>").ids.count(VOCABULARY["<|endoftext|>"]) == 1


def test_embed_texts_is_independent_of_other_texts(encoder, expected_text_embeddings, embed_chunks_spy):
    bigrams = ["".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=2)]
    texts = [*bigrams, *NAMES, "cat"]
    embeddings = embed_without_cache(encoder, texts)
    assert embed_chunks_spy.call_count > 1
    assert_close(embeddings[len(bigrams) : -1], expected_text_embeddings)
    for index in (0, 127, 128, 400, 675, -1):
        assert_close(embed_without_cache(encoder, [texts[index]])[0], embeddings[index])
    assert len({call.args[2].ids.shape for call in embed_chunks_spy.call_args_list}) == 1


def test_embed_texts_shares_common_prefix(encoder, embed_chunks_spy):
    embed_without_cache(encoder, [f"a photo of a {letter}" for letter in string.ascii_lowercase])
    assert embed_chunks_spy.call_count == 1


def test_embed_texts_accepts_empty_list(encoder):
    assert encoder.embed_texts([]).shape == (0, 16)


@pytest.mark.parametrize(
    ("text", "message"), [("x" * 15, "'x{15}' is too long.* 17 tokens.* at most 16"), ("caf\udce9", "UTF-8")]
)
def test_embed_texts_rejects_long_or_invalid_text(encoder, text, message):
    with pytest.raises(InputError, match=message):
        encoder.embed_texts(["cat", text])


def test_second_load_reuses_conversion_and_text_embeddings(model_directory, embed_chunks_spy):
    embeddings = load_owlvit(model_directory).embed_texts(NAMES)
    with mock.patch.object(dual_encoder_loading, "read_dual_encoder_params", side_effect=AssertionError):
        encoder = load_owlvit(model_directory)
    np.testing.assert_array_equal(encoder.embed_texts(NAMES[::-1]), embeddings[::-1])
    assert embed_chunks_spy.call_count == 1
    assert all(leaf.ctypes.data % 64 == 0 for leaf in jax.tree.leaves(encoder.params))


def test_changed_weights_invalidate_cached_text_embeddings(model_directory, tmp_path):
    original = load_owlvit(model_directory)
    embeddings = original.embed_texts(NAMES)
    path, key = model_directory / "model.safetensors", "owlvit.text_projection.weight"
    tensors = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(tensors | {key: -tensors[key]}, path)

    changed = load_owlvit(model_directory)

    assert_close(changed.embed_texts(NAMES), -embeddings)
    assert_close(dataclasses.replace(changed, params=original.params).embed_texts(NAMES), embeddings)
    assert len(list(tmp_path.glob("cache/**/params.npy"))) == 1


def test_add_text_embeddings_merges_and_evicts_oldest(tmp_path, monkeypatch):
    monkeypatch.setattr(dual_encoder, "MAX_CACHED_TEXTS", 3)
    cache = ArrayCache(tmp_path)
    for keys in ("abc", "ad"):
        dual_encoder.add_text_embeddings(cache, {key: np.array([ord(key)]) for key in keys})
    assert dual_encoder.load_text_embeddings(cache) == {key: [ord(key)] for key in "cad"}


@pytest.mark.parametrize("pattern", ["params.npy", "texts.npz", "tokenizer.json", "configs/*.json"])
def test_load_owlvit_rebuilds_corrupt_cache_file(model_directory, tmp_path, pattern):
    omit_default_field(model_directory)  # Only an incomplete config is cached.
    embeddings = load_owlvit(model_directory).embed_texts(NAMES)
    (path,) = tmp_path.glob(f"cache/**/{pattern}")
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[: size // 2])
    assert_close(load_owlvit(model_directory).embed_texts(NAMES), embeddings)
    assert path.stat().st_size == size


def test_load_owlvit_tolerates_unwritable_cache(model_directory, tmp_path, expected_text_embeddings):
    (tmp_path / "cache").write_text("a file instead of the directory")
    encoder = load_owlvit(model_directory)
    weights_path = model_directory / "model.safetensors"
    weights_path.write_bytes(bytes(weights_path.stat().st_size))  # The parameters must not be views of it.
    assert_close(encoder.embed_texts(NAMES), expected_text_embeddings)


def test_load_owlvit_downloads_hub_model_once(model_directory, encoder, expected_text_embeddings):
    write_bpe_files(model_directory)
    with mock.patch(
        "huggingface_hub.hf_hub_download", side_effect=lambda _, file: model_directory / file
    ) as download:
        load_owlvit("nobody/owlvit")
        cached_encoder = load_owlvit("nobody/owlvit")
    file_names = [call.args[1] for call in download.call_args_list]
    assert file_names == ["config.json", "vocab.json", "merges.txt", "model.safetensors"]
    assert_same_params(cached_encoder.params, encoder.params)
    assert_close(cached_encoder.embed_texts(NAMES), expected_text_embeddings)


def test_load_owlvit_reports_connection_error_in_one_line():
    offline = mock.patch("huggingface_hub.hf_hub_download", side_effect=ConnectionError)
    with offline, pytest.raises(InputError, match=r"^cannot download .*Check the connection.*pass its path$"):
        load_owlvit("nobody/absent")


@pytest.mark.parametrize("source", ["", "./absent", "/no/such/directory"])
def test_load_owlvit_rejects_nonexistent_source(source):
    with pytest.raises(InputError, match="is neither a directory nor a Hugging Face repository name"):
        load_owlvit(source)


@pytest.mark.parametrize(
    ("file_name", "old", "new", "message"),
    [
        ("config.json", b'"owlvit"', b'"bert"', "model_type 'bert'"),
        ("config.json", b"quick_gelu", b"relu", "hidden_act"),
        ("config.json", b'"vocab_size": 516', b'"vocab_size": 99', "vocab_size=99"),
        ("config.json", b'"patch_size": 8', b'"patch_size": "large"', r"config\.json is .*patch_size"),
        ("tokenizer.json", b"startoftext", b"start", "is not CLIP's"),
        ("tokenizer.json", b"{", b"[", r"tokenizer\.json is corrupt"),
        ("model.safetensors", b"box_head.dense0.bias", b"box_head.dense9.bias", "1 missing: box_head.dense0"),
        ("model.safetensors", b"F32", b"???", "is corrupt"),
    ],
)
def test_load_owlvit_rejects_invalid_file(model_directory, file_name, old, new, message):
    path = model_directory / file_name
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=message):
        load_owlvit(model_directory)


def test_load_owlvit_names_missing_tokenizer_files(model_directory):
    (model_directory / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"is missing vocab\.json, merges\.txt"):
        load_owlvit(model_directory)


def test_first_load_needs_no_torch_and_runs_no_remote_code(model_directory):
    omit_default_field(model_directory)  # A complete config needs no transformers.
    marker = model_directory / "executed"
    (model_directory / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    auto_map = '{"auto_map": {"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.Tokenizer", null]},'
    for path in (model_directory / "config.json", model_directory / "tokenizer_config.json"):
        path.write_text(path.read_text().replace("{", auto_map, 1))
    script = (
        "import sys; sys.modules['torch'] = None; "
        "from ovsgg_jax.weights.owlvit import load_owlvit; load_owlvit(sys.argv[1])"
    )

    result = subprocess.run([sys.executable, "-c", script, model_directory], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "PyTorch" not in result.stderr
    assert not marker.exists()


@pytest.mark.usefixtures("encoder")
def test_second_load_imports_no_conversion_library(checkpoint):
    script = (
        "import sys; from ovsgg_jax.weights.owlvit import load_owlvit; load_owlvit(sys.argv[1]); "
        "print({'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, checkpoint[0]], text=True) == "set()\n"
