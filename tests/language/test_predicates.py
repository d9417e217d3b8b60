"""Tests predicate normalization."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.layout import VARIANTS_PATH
from ovsgg_jax.language.predicates import Phrase, mirror_phrase, parse_predicate
from ovsgg_jax.language.synonyms import PREPOSITION_SYNONYMS, VERB_SYNONYMS


@pytest.mark.parametrize(
    ("spellings", "verb", "preposition"),
    [
        ("ride, rides, riding, rode, Is  Riding, rides on", "riding", ""),
        ("sit on, sits on, sat on, sitting_on, seated upon", "sitting", "on"),
        ("lie on, lies on, lying on, lay on, laying on", "lying", "on"),
        ("carry, carries, carried, carrying", "carrying", ""),
        ("watch, watches, watched", "watching", ""),
        ("use, uses, used", "using", ""),
        ("feed, feeds, fed", "feeding", ""),
        ("swing, swings, swinging", "swinging", ""),
        ("hug, hugs, hugged, hugging", "hugging", ""),
        ("kiss, kisses, kissed", "kissing", ""),
        ("ski on, skis on, skied on", "skiing", "on"),
        ("parked by, parks by", "parking", "by"),
        ("in the front of, in-front-of, is directly in front of", "", "in front of"),
        ("taller than, is taller than", "", "taller than"),
    ],
)
def test_parse_predicate_normalizes_inflections(spellings, verb, preposition):
    assert set(map(parse_predicate, spellings.split(", "))) == {(Phrase(verb, preposition), False)}


@pytest.mark.parametrize(("passive", "active"), [("worn by", "wear"), ("is being pulled by", "pulls")])
def test_parse_predicate_converts_passive_to_active(passive, active):
    assert parse_predicate(passive) == (parse_predicate(active)[0], True)


def test_mirror_phrase_swaps_left_and_right():
    left, right, above = (parse_predicate(name)[0] for name in ("left of", "to the right of", "above"))
    assert (mirror_phrase(left), mirror_phrase(right), mirror_phrase(above)) == (right, left, above)


def test_parse_predicate_normalizes_every_listed_synonym():
    for word, synonyms in (VERB_SYNONYMS | PREPOSITION_SYNONYMS).items():
        for synonym in synonyms:
            assert parse_predicate(synonym) == parse_predicate(word), synonym


def test_parse_predicate_normalizes_all_but_last_variant_column():
    """Each row has a predicate of the VRD dataset, its inflections, a synonym, and last a paraphrase."""
    with VARIANTS_PATH.open(encoding="utf-8") as file:
        rows = [list(map(parse_predicate, row)) for row in list(csv.reader(file))[1:]]
    originals = {row[0] for row in rows}
    assert len(originals) == 70  # No two of VRD's predicates merge.
    assert all(len(set(row[:-1])) == 1 and row[-1] not in originals for row in rows)


@given(st.text(min_size=1).filter(str.strip))
def test_parse_predicate_returns_nonempty_phrase(name):
    assert str(parse_predicate(name)[0])
