"""Tests the parsing of triplets from a language model's reply."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.language.triplet_extraction import parse_triplet_reply


@pytest.mark.parametrize(
    "reply",
    [
        "(man, sitting on, park bench)\n(dog, near, man)",
        "Sure! As (subject, predicate, object):\n1. (Man, sitting on, park bench)\n2. ( dog , near , man ).",
        '```json\n[["man", "sitting_on", "park bench"], ["dog", "near", "man"], ["dog", "near", "man"]]\n```',
        "- (**man**, sitting on, park bench)\n- (man, old)\n- (dog, near, man)\n- (dog, holding, ba",
    ],
)
def test_parse_triplet_reply_accepts_common_formats(reply):
    expected = [("man", "sitting on", "park bench"), ("dog", "near", "man")]
    assert parse_triplet_reply(reply) == expected


def test_parse_triplet_reply_distinguishes_empty_from_malformed():
    replies = ("None.", "[]", "", "None of my business", "(a, , b)")
    assert [parse_triplet_reply(reply) for reply in replies] == [[], [], None, None, None]


@given(st.text("ab ,()[]\n\"'_"))
def test_parse_triplet_reply_returns_only_complete_triplets(reply):
    for triplet in parse_triplet_reply(reply) or []:
        assert len(triplet) == 3 and all(name and name == name.strip() for name in triplet)
