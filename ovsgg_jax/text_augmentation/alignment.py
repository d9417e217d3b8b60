"""Aligns the words of a text to class names (DPA-SGG, equation 11), and detects novel predicates in text."""

import functools
import re
from collections.abc import Callable, Sequence

from ovsgg_jax.graphs import Triplet, normalize_name
from ovsgg_jax.language.predicates import Phrase, parse_predicate, to_present_participle
from ovsgg_jax.language.wordnet import compute_noun_distance, compute_predicate_distance
from ovsgg_jax.text_augmentation.vocabulary import TrainingVocabulary

_MIN_SEARCHED_SPAN_LENGTH = 5  # in words. It applies even if every predicate is shorter.


class VocabularyAligner:
    """Maps words to the nearest class name by WordNet distance.

    Args:
        vocabulary: The class names.
        delta: A word is aligned only if its distance is below this threshold.

    Attributes:
        align_object: Returns the object class for a noun phrase, or None.
        align_predicate: Returns the base or novel predicate for a verb phrase or preposition, or None.
    """

    def __init__(self, vocabulary: TrainingVocabulary, delta: float) -> None:
        predicates = vocabulary.base_predicates + vocabulary.novel_predicates
        self.align_object = _build_nearest_name_lookup(vocabulary.objects, compute_noun_distance, delta)
        self.align_predicate = _build_nearest_name_lookup(predicates, compute_predicate_distance, delta)


class NovelPredicateMatcher:
    """Detects the novel predicates of `vocabulary` in any form, such as "lies on" for "lying on"."""

    def __init__(self, vocabulary: TrainingVocabulary) -> None:
        self._base_names = {_split_words(name) for name in vocabulary.base_predicates}
        # The word "and" occurs in almost every description, and rarely denotes a relation.
        self._novel_names = {_split_words(name) for name in vocabulary.novel_predicates} - {("and",)}
        base_phrases = set(map(_parse_phrase, self._base_names))
        self._novel_phrases = set(map(_parse_phrase, self._novel_names)) - base_phrases
        self._max_span_length = max(
            _MIN_SEARCHED_SPAN_LENGTH, *map(len, self._base_names | self._novel_names)
        )

    def has_novel_predicate(self, text: str) -> bool:
        """Returns whether `text` mentions a novel predicate outside a longer base predicate.

        For example, a novel "in" does not match within the base predicate "in front of".
        """
        words = _split_words(text)
        # Particles, adverbs and plurals prevent a match: "lying down on", "walking slowly in", "parts of".
        simplified_words = tuple(
            "part" if word == "parts" else word
            for word in words
            if word not in ("down", "up") and not word.endswith("ly")
        )
        return self._has_novel_span(words) or self._has_novel_span(simplified_words)

    def _has_novel_span(self, words: tuple[str, ...]) -> bool:
        spans = {
            (start, end): words[start:end]
            for start in range(len(words))
            for end in range(start + 1, min(start + self._max_span_length, len(words)) + 1)
        }
        base_spans = [span for span, span_words in spans.items() if span_words in self._base_names]
        return any(
            not any(base_start <= start and end <= base_end for base_start, base_end in base_spans)
            for (start, end), span_words in spans.items()
            if self._is_novel_phrase(span_words)
        )

    def _is_novel_phrase(self, words: tuple[str, ...]) -> bool:
        if words in self._novel_names:
            return True
        return _parse_phrase(words) in self._novel_phrases and not _has_outer_stop_word(words)


def match_voice(triplet: Triplet, predicate: str) -> Triplet:
    """Converts `triplet` to the grammatical voice of `predicate`.

    For the predicate "holding", (cup, held by, man) becomes (man, holding, cup).
    """
    phrase, is_triplet_passive = parse_predicate(triplet[1])
    _, is_predicate_passive = parse_predicate(predicate)
    if is_triplet_passive == is_predicate_passive:
        return triplet
    return triplet[2], predicate if is_predicate_passive else str(phrase), triplet[0]


def _build_nearest_name_lookup(
    names: Sequence[str], compute_distance: Callable[[str, str], float], delta: float
) -> Callable[[str], str | None]:
    """Returns a function from a word to the nearest of `names`, or to None if none is closer than `delta`.

    Ties are resolved in this order: an exact match, an inflection of the word, the first of `names`.
    """
    spellings = {normalize_name(name): name for name in names}

    @functools.cache
    def find_nearest_name(word: str) -> str | None:
        if normalize_name(word) in spellings:
            return spellings[normalize_name(word)]
        participles = _to_participles(word)
        nearest_name = min(
            names, key=lambda name: (compute_distance(word, name), _to_participles(name) != participles)
        )
        return nearest_name if compute_distance(word, nearest_name) < delta else None

    return find_nearest_name


def _has_outer_stop_word(words: tuple[str, ...]) -> bool:
    """Returns whether the first or last word does not change the parsed phrase, as "the" in "on the"."""
    return len(words) > 1 and _parse_phrase(words) in (_parse_phrase(words[1:]), _parse_phrase(words[:-1]))


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", normalize_name(text)))


@functools.lru_cache(1 << 16)
def _to_participles(name: str) -> tuple[str, ...]:
    return tuple(map(to_present_participle, _split_words(name)))


@functools.lru_cache(1 << 16)
def _parse_phrase(words: tuple[str, ...]) -> Phrase:
    return parse_predicate(" ".join(words))[0]
