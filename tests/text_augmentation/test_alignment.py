"""Tests the mapping of words to class names, and the detection of novel predicates in text.

`dpa` and `ovr` are the novel predicate splits of DPA-SGG and OvSGTR. `delta` is the threshold on the WordNet
distance between a word and a class name.
"""

from collections import Counter

import pytest

from ovsgg_jax.graphs import SPLITS, VG150_OBJECTS, VG150_PREDICATES
from ovsgg_jax.language.wordnet import compute_noun_distance, compute_predicate_distance
from ovsgg_jax.text_augmentation.alignment import NovelPredicateMatcher, VocabularyAligner, match_voice
from ovsgg_jax.text_augmentation.vocabulary import TrainingVocabulary


def build_vg150_vocabulary(split):
    novel = SPLITS[split].novel_predicates
    base = tuple(predicate for predicate in VG150_PREDICATES if predicate not in novel)
    return TrainingVocabulary(VG150_OBJECTS, base, novel, Counter())


def test_wordnet_distances_follow_wu_palmer_similarity(wordnet):
    # "Carnivore" is at depth 12, and "dog" and "cat" are each two levels below it.
    assert compute_noun_distance("dogs", "Cat") == pytest.approx(1 - 2 * 12 / (14 + 14))
    expected = 1 - wordnet.synset("rest.v.01").wup_similarity(wordnet.synset("stand.v.01"))
    assert compute_predicate_distance("rests on", "standing on") == pytest.approx(expected)
    assert (
        compute_predicate_distance("standing in", "standing on")
        == compute_predicate_distance("sit on", "on")
        == 1
    )
    assert (compute_noun_distance("zorb", "Zorb"), compute_noun_distance("zorb", "dog")) == (0, 1)


def test_aligner_maps_nouns_to_nearest_class(wordnet):
    expected = {
        **{"shoes": "shoe", "hands": "hand", "leaves": "leaf", "women": "woman", "men": "men"},
        **{"old red bicycles": "bike", "road": "street", "cellphone": "phone", "zorb": None},
    }
    aligner = VocabularyAligner(build_vg150_vocabulary("dpa"), 0.5)
    assert {word: aligner.align_object(word) for word in expected} == expected


def test_aligner_maps_predicates_to_nearest_class(wordnet):
    expected = {
        **{"sit on": "sitting on", "is riding": "riding", "have": "has", "underneath": "under"},
        **{"lie on": "lying on", "lay on": "laying on", "wears": "wears", "part of": "part of"},
        **{"tie to": "attached to", "beside": None},
    }
    aligner = VocabularyAligner(build_vg150_vocabulary("dpa"), 0.5)
    assert {word: aligner.align_predicate(word) for word in expected} == expected


def test_aligner_requires_distance_strictly_below_delta(wordnet):
    assert compute_predicate_distance("rest on", "standing on") == 0.2
    aligned = [
        VocabularyAligner(build_vg150_vocabulary("dpa"), delta).align_predicate("rest on")
        for delta in (0.2, 0.21)
    ]
    assert aligned == [None, "standing on"]


def test_match_voice_swaps_subject_and_object():
    assert match_voice(("cup", "held by", "man"), "holding") == ("man", "holding", "cup")
    assert match_voice(("man", "holds", "cup"), "held by") == ("cup", "held by", "man")
    assert match_voice(("man", "holds", "cup"), "holding") == ("man", "holds", "cup")


@pytest.mark.parametrize(
    ("split", "text", "expected"),
    [
        ("dpa", "A dog LYING ON a bed.", True),
        ("dpa", "A dog lies on a bed.", True),
        ("dpa", "A dog lying down on a bed.", True),
        ("dpa", "A man walking slowly in a park.", True),
        ("dpa", "A sign that said stop.", True),
        ("dpa", "Wheels are parts of a car.", True),
        ("dpa", "The man ate a pizza", True),
        ("dpa", "A wheel is a part of the bus.", True),
        ("dpa", "The wheel of a bus, alongside a cat and a dog.", False),
        ("ovr", "A cat in front of the door, wearing a hat.", False),
        ("ovr", "A cat is sitting on the mat.", False),
        ("ovr", "A cat sitting on a mat on the floor.", True),
        ("ovr", "A cat wears a hat.", True),
    ],
)
def test_novel_predicate_matcher_detects_inflected_forms(split, text, expected):
    assert NovelPredicateMatcher(build_vg150_vocabulary(split)).has_novel_predicate(text) == expected
