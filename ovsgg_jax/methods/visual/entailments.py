"""Scores general predicates from the actions that entail them: a person riding a horse is also "on" it.

Actions are the predicates that have a binary classifier on image features. The LLM-written table
entailments.json lists the actions that entail each predicate: "forward" if both have the same subject, and
"inverse" if the action's object is the predicate's subject.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ovsgg_jax.language.predicates import Phrase, parse_predicate
from ovsgg_jax.methods.visual.paraphrases import ResolvedPredicate

# It is below 1, so that an action outranks the more general predicates that it entails.
_ENTAILMENT_WEIGHT = 0.5
# An entailed score is multiplied by this power of the predicate's own score, which breaks ties between
# entailed predicates, and lowers those that are implausible for the two classes.
_OWN_SCORE_EXPONENT = 0.1


class Entailments(NamedTuple):
    """The weight with which each action entails each predicate of one vocabulary, in both directions."""

    forward_weights: Float[Array | np.ndarray, "actions predicates"]
    inverse_weights: Float[Array | np.ndarray, "actions predicates"]

    def merge_entailed_scores(
        self,
        scores: Float[Array, "nodes nodes predicates"],
        action_scores: Float[Array, "nodes nodes actions"],
    ) -> Float[Array, "nodes nodes predicates"]:
        """Returns the maximum of `scores` and of the scores that `action_scores` entail."""
        max_action_scores = action_scores.max(axis=-1, keepdims=True)
        forward_scores, inverse_scores = (
            jnp.minimum(action_scores @ weights, max_action_scores) for weights in self
        )
        entailed_scores = jnp.maximum(forward_scores, inverse_scores.swapaxes(0, 1))
        return jnp.maximum(scores, _ENTAILMENT_WEIGHT * entailed_scores * scores**_OWN_SCORE_EXPONENT)


def build_entailments(predicates: Sequence[ResolvedPredicate], actions: Sequence[Phrase]) -> Entailments:
    """Returns the weights with which `actions` entail `predicates`."""
    weights = np.zeros((2, len(actions), len(predicates)), np.float32)
    for index, predicate in enumerate(predicates):
        if predicate.is_specialization:  # "riding" entails "touching", but not "petting".
            continue
        for phrase, weight in predicate.weights.items():
            for is_inverse in (False, True):
                is_entailing = [action in _load_table()[phrase, is_inverse] for action in actions]
                direction = int(is_inverse != predicate.is_inverse)
                weights[direction, is_entailing, index] += weight * predicate.confidence
    return Entailments(*weights)


@functools.cache
def _load_table() -> defaultdict[tuple[Phrase, bool], set[Phrase]]:
    """Returns the actions that entail each predicate, keyed by its phrase and whether it is "inverse"."""
    table: defaultdict[tuple[Phrase, bool], set[Phrase]] = defaultdict(set)
    for section, entries in json.loads((files(__package__) / "entailments.json").read_bytes()).items():
        for predicates, actions in entries.items():
            for phrase, _ in map(parse_predicate, predicates.split(", ")):
                table[phrase, section == "inverse"] |= {
                    parse_predicate(name)[0] for name in actions.split(", ")
                }
    return table
