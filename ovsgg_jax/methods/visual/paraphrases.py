"""Resolves a predicate that had no box annotations in training to a mixture of trained predicates.

A predicate is first looked up in the LLM-written table paraphrases.json. Any other is classified by kernel
ridge regression on the sentence embeddings of that table and of the trained predicates.

Actions are the predicates that have a binary classifier, such as "holding". A phrase (`Phrase`) is a
predicate's canonical form: a verb and a preposition.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ovsgg_jax.inference.vocabulary import EmbedTexts
from ovsgg_jax.language.predicates import Phrase, parse_predicate, to_present_participle
from ovsgg_jax.weights.ovsgtr_model import load_bert_tokenizer

# `parse_predicate` inflects a leading negation as if it were a verb, as in "notting".
_NEGATION_PATTERN = re.compile(r"\b(not|notting|noing|never|nevering|cannot|cannoting)\b|n['\u2019]t")
# The weight of the prepositions' similarity. A sentence encoder barely distinguishes "on" from "under".
_PREPOSITION_WEIGHT = 0.15
_RBF_GAMMA = 2.0
_RIDGE_PENALTY = 0.2
_MAX_MIXTURE_SIZE = 3
# Mixture weights are raised to this power, which suppresses the minor components. They are often wrong.
_MIXTURE_EXPONENT = 2
# Over this range of the mixture's total regression output, the confidence goes from 0 to 1.
_CONFIDENCE_RANGE = 0.15, 0.45
# It is below 1, so that a trained predicate outranks its paraphrases.
_PARAPHRASE_CONFIDENCE = 0.98
# It is below 1, so that the more specific action outranks the one that it implies.
_IMPLICATION_WEIGHT = 0.7


class ResolvedPredicate(NamedTuple):
    """A predicate in terms of trained phrases.

    Attributes:
        weights: The weight of each trained phrase. They sum to 1, or there are none.
        is_inverse: Whether the subject and the object are exchanged.
        confidence: From 0, for a predicate that cannot be recognized in an image, to 1.
        is_novel: Whether the predicate is neither trained nor in the table.
        is_specialization: Whether it is a special case of its phrases, as "petting" is of "touching".
    """

    weights: dict[Phrase, float]
    is_inverse: bool = False
    confidence: float = 1.0
    is_novel: bool = False
    is_specialization: bool = False


class _Target(NamedTuple):
    """The trained phrase that a listed phrase maps to. It is also one class of the regression."""

    phrase: Phrase | None  # None for a predicate that is not visual, or is unlike every trained phrase
    is_inverse: bool = False
    is_specialization: bool = False


# The result for a negated, non-visual or unknown predicate, whose score is always 0.
UNRESOLVED = ResolvedPredicate({}, confidence=0.0)


class ParaphraseResolver:
    """Maps predicates to mixtures of trained phrases.

    Args:
        annotated_phrases: The phrases that were trained with boxes. Each maps to itself.
        text_only_phrases: The other trained phrases. The table takes precedence over them.
        embed_texts: The sentence encoder. It runs only for a predicate that is in no list.
    """

    def __init__(
        self,
        annotated_phrases: Collection[Phrase],
        text_only_phrases: Collection[Phrase],
        embed_texts: EmbedTexts,
    ) -> None:
        trained_phrases = {None, *annotated_phrases, *text_only_phrases}
        self._embed_texts = embed_texts
        self._classified_phrases: dict[Phrase, ResolvedPredicate] = {}  # the regression's earlier results
        self._targets = (
            {phrase: _Target(phrase) for phrase in text_only_phrases}
            | {
                phrase: target
                for phrase, target in load_paraphrases().items()
                if target.phrase in trained_phrases
            }
            | {phrase: _Target(phrase) for phrase in annotated_phrases}
        )

    def resolve_predicates(self, names: Sequence[str]) -> list[ResolvedPredicate]:
        """Returns the mixture of trained phrases for each of the predicates `names`."""
        parsed_names = [parse_predicate(name) for name in names]
        resolved_predicates = {
            phrase: self._classified_phrases.get(phrase) or self._look_up_phrase(phrase)
            for phrase, _ in parsed_names
        }
        if unlisted_phrases := [
            phrase for phrase, resolved in resolved_predicates.items() if resolved is None
        ]:
            classified = dict(zip(unlisted_phrases, self._classify_phrases(unlisted_phrases), strict=True))
            self._classified_phrases |= classified
            resolved_predicates |= classified
        return [
            resolved._replace(is_inverse=resolved.is_inverse != is_passive)
            for phrase, is_passive in parsed_names
            if (resolved := resolved_predicates[phrase])
        ]

    def _look_up_phrase(self, phrase: Phrase) -> ResolvedPredicate | None:
        target = self._targets.get(phrase)
        if target is None:
            is_classifiable = not _NEGATION_PATTERN.search(str(phrase)) and self._is_known_verb(phrase.verb)
            return None if is_classifiable else UNRESOLVED
        if target.phrase is None:
            return UNRESOLVED
        confidence = 1.0 if target.phrase == phrase else _PARAPHRASE_CONFIDENCE
        return ResolvedPredicate(
            {target.phrase: 1.0}, target.is_inverse, confidence, is_specialization=target.is_specialization
        )

    def _classify_phrases(self, phrases: list[Phrase]) -> list[ResolvedPredicate]:
        classes, support_features, coefficients = self._regression
        features = self._normalize_embeddings(self._embed_phrases_and_prepositions(phrases))
        outputs = _compute_kernel(features, support_features) @ coefficients
        resolved_predicates = []
        for row in outputs:
            top_indices = np.argsort(-row)[:_MAX_MIXTURE_SIZE]
            best_target = classes[top_indices[0]]
            weights: defaultdict[Phrase, float] = defaultdict(float)
            for index in top_indices:
                target = classes[index]
                if target.phrase and target.is_inverse == best_target.is_inverse and row[index] > 0:
                    weights[target.phrase] += float(row[index])
            if best_target.phrase is None or not weights:
                resolved_predicates.append(UNRESOLVED)
                continue
            total_weight = sum(weights.values())
            confidence = float(np.interp(total_weight, _CONFIDENCE_RANGE, (0, _PARAPHRASE_CONFIDENCE)))
            sharpened_total = sum(weight**_MIXTURE_EXPONENT for weight in weights.values())
            normalized_weights = {
                phrase: weight**_MIXTURE_EXPONENT / sharpened_total for phrase, weight in weights.items()
            }
            resolved_predicates.append(
                ResolvedPredicate(
                    normalized_weights,
                    best_target.is_inverse,
                    confidence,
                    True,
                    best_target.is_specialization,
                )
            )
        return resolved_predicates

    def _is_known_verb(self, verb: str) -> bool:
        """Returns whether `verb` is empty, is listed, or inflects a word of the encoder's vocabulary.

        The encoder splits any other word into pieces, and would resolve "florping" by its spelling.
        """
        return (
            not verb
            or any(phrase.verb == verb for phrase in self._targets)
            or verb in _inflect_vocabulary(verb[0])
        )

    @functools.cached_property
    def _regression(self) -> tuple[list[_Target], np.ndarray, np.ndarray]:
        """The classes, the features of the listed phrases, and the dual coefficients."""
        class_indices = {target: index for index, target in enumerate(dict.fromkeys(self._targets.values()))}
        labels = np.eye(len(class_indices))[[class_indices[target] for target in self._targets.values()]]
        features = self._normalize_embeddings(self._listed_embeddings)
        kernel = _compute_kernel(features, features) + _RIDGE_PENALTY * np.eye(len(features))
        return list(class_indices), features, np.linalg.solve(kernel, labels)

    @functools.cached_property
    def _listed_embeddings(self) -> Float[np.ndarray, "2 phrases embed_dim"]:
        return self._embed_phrases_and_prepositions(list(self._targets))

    def _normalize_embeddings(
        self, embeddings: Float[np.ndarray, "2 phrases embed_dim"]
    ) -> Float[np.ndarray, "phrases feature_dim"]:
        """Returns unit vectors that concatenate the centered `embeddings` of each phrase and preposition."""
        centered = embeddings - self._listed_embeddings.mean(axis=1, keepdims=True)
        centered /= np.linalg.norm(centered, axis=-1, keepdims=True) + 1e-9
        return np.hstack(
            [(1 - _PREPOSITION_WEIGHT) ** 0.5 * centered[0], _PREPOSITION_WEIGHT**0.5 * centered[1]]
        )

    def _embed_phrases_and_prepositions(
        self, phrases: list[Phrase]
    ) -> Float[np.ndarray, "2 phrases embed_dim"]:
        texts = [*map(str, phrases), *(phrase.preposition or "nothing" for phrase in phrases)]
        unique_texts, indices = np.unique(texts, return_inverse=True)
        return self._embed_texts(unique_texts.tolist())[indices].reshape(2, len(phrases), -1)


def build_action_implications(actions: Sequence[Phrase]) -> Float[np.ndarray, "actions actions"]:
    """Returns a matrix whose entry (i, j) is how much the probability of `actions[i]` adds to `actions[j]`.

    V-COCO's annotators chose the most specific verb, so "riding" alone has a low score for a surfboard.
    """
    implications = np.eye(len(actions), dtype=np.float32)
    for general_name, specific_names in _load_sections()["implications"].items():
        is_general = [action == parse_predicate(general_name)[0] for action in actions]
        specific_phrases = {parse_predicate(name)[0] for name in specific_names.split(", ")}
        is_specific = [action in specific_phrases for action in actions]
        implications += _IMPLICATION_WEIGHT * np.outer(is_specific, is_general)
    return implications


@functools.cache
def load_paraphrases() -> dict[Phrase, _Target]:
    """Returns the target of each phrase in paraphrases.json, in the active voice."""
    sections = _load_sections()
    targets = {
        parse_predicate(name)[0]: _Target(None)
        for section in ("non_visual", "unsupported")
        for name in sections[section].split(", ")
    }
    for section in ("paraphrases", "specializations", "inverses"):
        for predicate, names in sections[section].items():
            for phrase, is_passive in map(parse_predicate, names.split(", ")):
                targets[phrase] = _Target(
                    parse_predicate(predicate)[0],
                    is_passive != (section == "inverses"),
                    section == "specializations",
                )
    return targets


@functools.cache
def _inflect_vocabulary(first_letter: str) -> set[str]:
    """Returns the present participle of each word in BERT's vocabulary that starts with `first_letter`."""
    return {to_present_participle(word) for word in _load_vocabulary() if word.startswith(first_letter)}


@functools.cache
def _load_vocabulary() -> list[str]:
    return list(filter(str.isalpha, load_bert_tokenizer().get_vocab()))


def _load_sections() -> dict[str, Any]:
    return json.loads((files(__package__) / "paraphrases.json").read_bytes())


def _compute_kernel(features: np.ndarray, other_features: np.ndarray) -> np.ndarray:
    """Returns the Gaussian kernel between the unit-length rows of `features` and `other_features`."""
    return np.exp(_RBF_GAMMA * (features @ other_features.T - 1))
