"""Predicates that an action entails, such as "on" for "riding".

Actions are the predicates that have a binary classifier in the visual scorer, the default model.
"""

import json
from importlib.resources import files

import numpy as np
import pytest

from ovsgg_jax.language.predicates import parse_predicate
from ovsgg_jax.methods.visual.entailments import build_entailments
from ovsgg_jax.weights.hub import resolve_model

ENTAILMENT_SECTIONS = json.loads((files("ovsgg_jax.methods.visual") / "entailments.json").read_bytes())
PERSON, HORSE = 0, 1


@pytest.fixture(scope="module")
def model():
    return resolve_model("visual")


def test_entailment_table_lists_only_trained_predicates_and_actions(model):
    for entries in ENTAILMENT_SECTIONS.values():
        for predicates, actions in entries.items():
            assert {parse_predicate(name)[0] for name in actions.split(", ")} <= set(model.actions)
            for name in predicates.split(", "):
                (resolved,) = model.resolver.resolve_predicates([name])
                assert list(resolved.weights) == [parse_predicate(name)[0]]


@pytest.mark.parametrize(
    ("predicate", "expected_pair"),
    [
        ("on", (PERSON, HORSE)),
        ("atop", (PERSON, HORSE)),
        ("carried by", (PERSON, HORSE)),
        ("carrying", (HORSE, PERSON)),
        ("supporting", (HORSE, PERSON)),
        ("beneath", (HORSE, PERSON)),
        ("petting", None),  # a special case of "touching"
        ("next to", None),
        ("not on", None),
    ],
)
def test_merge_entailed_scores_applies_riding_in_entailed_direction(model, predicate, expected_pair):
    entailments = build_entailments(model.resolver.resolve_predicates([predicate]), model.actions)
    scores = np.full((2, 2, 1), 0.01, np.float32)
    action_scores = np.zeros((2, 2, len(model.actions)), np.float32)
    action_scores[PERSON, HORSE, model.actions.index(parse_predicate("riding")[0])] = 0.6
    expected = scores.copy()
    if expected_pair:
        expected[expected_pair] = 0.5 * 0.6 * 0.01**0.1
    np.testing.assert_allclose(entailments.merge_entailed_scores(scores, action_scores), expected, rtol=0.021)


def test_merge_entailed_scores_stays_below_max_action_score(model):
    rng = np.random.default_rng(0)
    names = ["on", "under", "touching", "using"]
    entailments = build_entailments(model.resolver.resolve_predicates(names), model.actions)
    scores = rng.random((5, 5, len(names)), np.float32) / 10
    action_scores = rng.random((5, 5, len(model.actions)), np.float32)
    max_action_scores = action_scores.max(axis=-1, keepdims=True)
    merged_scores = entailments.merge_entailed_scores(scores, action_scores)
    assert (merged_scores > scores).all()
    assert (merged_scores < np.maximum(max_action_scores, max_action_scores.swapaxes(0, 1))).all()
