"""Prompts sampled from vocabularies that are too large for one prompt."""

import itertools
import string
from collections import Counter

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ovsgg_jax.datasets import targets
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Node, Relation, SceneGraph, normalize_name
from ovsgg_jax.methods.ovsgtr.data import name_sampling
from ovsgg_jax.methods.ovsgtr.data.augmentation import AugmentationConfig
from ovsgg_jax.methods.ovsgtr.data.batches import OvSGTRBatchSource
from ovsgg_jax.methods.ovsgtr.data.name_sampling import NameSampler, PromptSampler, build_annotated_samplers
from ovsgg_jax.methods.ovsgtr.data.sampled_prompts import SampledPromptBuilder
from ovsgg_jax.models.inputs import PADDING
from ovsgg_jax.models.prompts import tokenize_class_names
from ovsgg_jax.weights.ovsgtr_model import load_bert_tokenizer

WORDS = tuple(map("".join, itertools.islice(itertools.product(string.ascii_lowercase, repeat=4), 200_000)))


def build_graph(image_path, object_names, predicate):
    nodes = tuple(Node(name, (index, 0, index + 9, 9)) for index, name in enumerate(object_names))
    return SceneGraph(str(image_path), 64, 64, nodes, (Relation(0, predicate, 1),))


def decode_names(tokenizer, tokens, row, is_predicate):
    """Returns the objects or the predicates in one `row` of a batch of `tokens`."""
    token_mask, name_indices = tokens.is_predicate[row] == is_predicate, tokens.name_indices[row]
    return [
        tokenizer.decode(tokens.ids[row, token_mask & (name_indices == index)].tolist())
        for index in range(name_indices[token_mask].max() + 1)
    ]


@given(
    name_count=st.integers(1, 60),
    sample_size=st.integers(3, 70),
    by_rank=st.booleans(),
    seed=st.integers(0, 99),
)
def test_sample_names_includes_required_names_without_duplicates(name_count, sample_size, by_rank, seed):
    rng, names = np.random.default_rng(seed), WORDS[:name_count]
    required_names = rng.choice(names, 3).tolist()
    sample = NameSampler(names, sample_size, by_rank=by_rank).sample_names(
        map(str.upper, required_names), rng
    )
    assert len(set(sample)) == len(sample) == min(sample_size, name_count)
    assert set(required_names) <= set(sample) <= set(names)


@pytest.mark.parametrize(
    ("by_rank", "weights"), [(False, [1, 1, 1, 1]), (True, np.diff(np.log(range(1, 6))))]
)
def test_sample_names_follows_uniform_or_rank_distribution(by_rank, weights):
    sampler, rng = NameSampler("abcd", 1, by_rank=by_rank), np.random.default_rng(0)
    counts = Counter(sampler.sample_names((), rng)[0] for _ in range(5000))
    np.testing.assert_allclose([counts[name] / 5000 for name in "abcd"], weights / np.sum(weights), atol=0.02)


def test_build_annotated_samplers_fits_graph_with_most_classes():
    graphs = [build_graph("", WORDS[:9], "on"), build_graph("", WORDS[9:11], "in")]
    samplers = build_annotated_samplers(graphs, WORDS[:11], ("in", "on"), 4)
    assert [sampler.sample_size for sampler in samplers] == [9, 2]


def test_batch_source_samples_fixed_shape_prompts_from_200_000_names(tmp_path, monkeypatch):
    image_path = tmp_path / "image.png"
    Image.new("RGB", (64, 64)).save(image_path)
    graphs = [
        build_graph(image_path, WORDS[index * 999 : index * 999 + 2 + index % 3], f"{WORDS[index]} on")
        for index in range(200)
    ]
    predicates, tokenizer = tuple(f"{word} on" for word in WORDS[:5000]), load_bert_tokenizer()
    teacher_sampler = NameSampler(("under", "by", "near"), 2)
    sampler = PromptSampler(*build_annotated_samplers(graphs, WORDS, predicates, 80), teacher_sampler)
    prompt_builder = SampledPromptBuilder(sampler, tokenizer, graphs)

    def build_source(rows=None):
        augmentation = AugmentationConfig(64, 64, crop=False, rescale=False)
        options = {"query_count": 16, "batch_size": 4, "step_count": 9, "seed": 0, "rows": rows}
        return OvSGTRBatchSource(
            graphs, WORDS, predicates, augmentation, prompt_builder=prompt_builder, **options
        )

    normalized_names = []
    for module in (name_sampling, targets):
        monkeypatch.setattr(
            module, "normalize_name", lambda name: normalized_names.append(name) or normalize_name(name)
        )
    batches = list(build_source().iterate_from(0, thread_count=0))
    # The number of calls for each image is independent of the vocabulary size.
    assert len(normalized_names) < 9 * 4 * 200
    assert len({str(jax.tree.map(np.shape, batch)) for batch in batches}) == 1
    assert np.mean([batch.tokens.phrase_ids == PADDING for batch in batches]) < 0.2
    assert np.array_equal(build_source(rows=[2, 3])[5].tokens.ids, batches[5].tokens.ids[2:])

    # `triplet` returns a relation's three names.
    annotated_triplets, sampled_objects = {graph.triplet(graph.relations[0]) for graph in graphs}, set()
    for batch, row in itertools.product(batches, range(4)):
        prompt_objects = decode_names(tokenizer, batch.tokens, row, is_predicate=False)
        prompt_predicates = decode_names(tokenizer, batch.tokens, row, is_predicate=True)
        subject, object_ = (prompt_objects[index] for index in batch.targets.class_indices[row, :2])
        assert (subject, prompt_predicates[batch.edges[row, 0, 1]], object_) in annotated_triplets
        assert (len(set(prompt_objects)), len(set(prompt_predicates))) == (80, 82)
        assert set(prompt_predicates[80:]) < {"under", "by", "near"}
        sampled_objects |= set(prompt_objects)
    assert len(sampled_objects) > 2700


def test_prompt_builder_rejects_untokenizable_name_before_sampling():
    graphs = [build_graph("", WORDS[:2], "on")]
    sampler = PromptSampler(
        *build_annotated_samplers(graphs, (*WORDS[:99], "🐈"), ("on",), 4), NameSampler((), 0)
    )
    with pytest.raises(InputError, match="🐈"):
        SampledPromptBuilder(sampler, load_bert_tokenizer(), graphs)


def test_tokenize_class_names_equals_tokenizing_whole_names():
    tokenizer, rng = load_bert_tokenizer(), np.random.default_rng(0)
    substrings = [
        "St.",
        "Café",
        "t-shirt",
        "zxqv",
        " ",
        "  ",
        "\t",
        "\x1c",
        "\u00a0",
        "\u0301",
        "猫",
        "[SEP]",
        "'s",
    ]
    names = ["".join(rng.choice(substrings, 5)) + " cat" for _ in range(300)]
    expected = [tokenizer.encode(name.lower(), add_special_tokens=False).ids for name in names]
    assert list(tokenize_class_names(tokenizer, names)) == expected
