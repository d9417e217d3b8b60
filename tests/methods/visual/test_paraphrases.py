"""The paraphrase table, and the resolution of predicates that the packaged model was not trained on.

A phrase is a predicate's canonical form. The resolver maps any predicate to a mixture of trained phrases.
"""

import json
from collections import defaultdict
from importlib.resources import files

import pytest

from ovsgg_jax.language.predicates import parse_predicate
from ovsgg_jax.language.trigram_encoder import embed_trigrams
from ovsgg_jax.methods.visual.paraphrases import ParaphraseResolver, ResolvedPredicate
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.sentence_encoder import SentenceEncoder

SECTIONS = json.loads((files("ovsgg_jax.methods.visual") / "paraphrases.json").read_bytes())
NON_VISUAL_NAMES = [*SECTIONS["non_visual"].split(", "), *SECTIONS["unsupported"].split(", ")]
ENTRIES = [
    (name, target, section == "inverses")
    for section in ("paraphrases", "specializations", "inverses")
    for target, names in SECTIONS[section].items()
    for name in names.split(", ")
]


def get_phrase(name):
    return parse_predicate(name)[0]


@pytest.fixture(scope="module")
def trained_phrases():
    """The packaged model's phrases that were trained with boxes, and those trained on text alone."""
    model = resolve_model("visual")
    phrases, annotated_count = model.layout.phrases, model.config.layout.num_softmax_classes
    # Actions are the predicates that have a binary classifier.
    return phrases[:annotated_count] + model.actions, phrases[annotated_count:]


def test_paraphrase_table_has_no_conflicts():
    targets = defaultdict(set, {get_phrase(name): {None} for name in NON_VISUAL_NAMES})
    for name, target, is_inverse in ENTRIES:
        phrase, is_passive = parse_predicate(name)
        targets[phrase].add((get_phrase(target), is_inverse != is_passive))
    assert not {phrase: values for phrase, values in targets.items() if len(values) > 1}


def test_resolver_maps_each_table_entry_to_its_target(trained_phrases):
    resolver = ParaphraseResolver(*trained_phrases, embed_texts=None)
    for name, target, is_inverse in ENTRIES:
        phrase, is_passive = parse_predicate(name)
        if phrase in trained_phrases[0]:  # Annotations take precedence over the table.
            target, is_inverse = str(phrase), is_passive
        (resolved,) = resolver.resolve_predicates([name])
        assert (resolved.weights, resolved.is_inverse) == ({get_phrase(target): 1}, is_inverse), name
        assert resolved.confidence > 0.9


def test_resolver_gives_zero_confidence_to_negations_and_non_visual_or_unknown_words(trained_phrases):
    names = [*NON_VISUAL_NAMES, "not riding", "is not on", "never holds", "no longer on", "not held by"]
    names += [
        "does not hold",
        "isn't holding",
        "doesn\u2019t touch",
        "cannot reach",
        "florping",
        "wuggles on",
    ]
    resolved_predicates = ParaphraseResolver(*trained_phrases, embed_texts=None).resolve_predicates(names)
    assert [resolved.confidence for resolved in resolved_predicates] == [0] * len(names)


def test_resolver_prefers_annotated_phrase_to_table():
    phrases = list(map(get_phrase, ["riding", "astride", "not touching", "melting"]))
    resolved_predicates = ParaphraseResolver(phrases, [], None).resolve_predicates(
        ["astride", "not touching", "melts"]
    )
    assert resolved_predicates == [ResolvedPredicate({phrase: 1}) for phrase in phrases[1:]]


def test_resolver_classifies_unlisted_phrase_independently_of_others(trained_phrases):
    resolver = ParaphraseResolver(*trained_phrases, embed_trigrams)
    (expected,) = resolver.resolve_predicates(["nibbling away on"])
    _, _, actual = resolver.resolve_predicates(["zooming past", "on", "nibbling away on"])
    assert max(expected.weights, key=expected.weights.get) == get_phrase("eating")
    assert sum(expected.weights.values()) == pytest.approx(1)
    assert actual.weights == pytest.approx(expected.weights, abs=1e-5)
    assert actual.confidence == pytest.approx(expected.confidence, abs=1e-5)


@pytest.mark.slow
def test_resolver_classifies_unlisted_phrases_with_published_encoder(trained_phrases):
    resolver = ParaphraseResolver(*trained_phrases, SentenceEncoder().embed_texts)
    names = ["chowing down on", "gazing intently at", "far underneath", "litigating", "amortizing"]
    *resolved_predicates, first_abstract, second_abstract = resolver.resolve_predicates(names)
    best_phrases = [str(max(resolved.weights, key=resolved.weights.get)) for resolved in resolved_predicates]
    assert best_phrases == ["eating", "looking at", "under"]
    assert first_abstract.confidence == second_abstract.confidence == 0
