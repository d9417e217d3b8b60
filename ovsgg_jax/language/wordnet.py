"""Semantic distances from 0 to 1: one minus the Wu-Palmer similarity of the most frequent WordNet senses."""

import functools
import re
from typing import Any

from ovsgg_jax.errors import InputError
from ovsgg_jax.extras import build_missing_extra_error
from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.language.predicates import parse_predicate

# WordNet's first senses of these plurals are "workforce" and "group".
_IRREGULAR_SINGULARS = {"men": "man", "people": "person"}


@functools.cache
def load_wordnet() -> Any:
    """Returns NLTK's WordNet corpus reader.

    Raises:
        InputError: If nltk or the corpus is not installed.
    """
    try:
        from nltk.corpus import wordnet

        wordnet.ensure_loaded()
    except ImportError:
        raise build_missing_extra_error("language", "WordNet needs nltk") from None
    except LookupError:
        raise InputError("WordNet is not installed; run: python -m nltk.downloader wordnet") from None
    return wordnet


def compute_noun_distance(noun: str, class_name: str) -> float:
    """Returns the distance from `noun` to `class_name`.

    It is also 0 if `class_name` is a lemma of the most frequent sense of `noun`. For example, "bicycle" has
    distance 0 to the class "bike", although the most frequent sense of "bike" is "motorcycle".
    """
    (lemma, synset), (class_lemma, class_synset) = _look_up_noun(noun), _look_up_noun(class_name)
    if lemma == class_lemma or (synset is not None and class_lemma in synset.lemma_names()):
        return 0.0
    return _compute_synset_distance(synset, class_synset)


def compute_predicate_distance(predicate_a: str, predicate_b: str) -> float:
    """Returns the distance between the verbs of the predicates `predicate_a` and `predicate_b`.

    WordNet has no prepositions, so the distance is 1 if the prepositions differ.
    """
    (first_phrase, _), (second_phrase, _) = parse_predicate(predicate_a), parse_predicate(predicate_b)
    if first_phrase == second_phrase:
        return 0.0
    if first_phrase.preposition != second_phrase.preposition:
        return 1.0
    return _compute_synset_distance(_look_up_verb(first_phrase.verb), _look_up_verb(second_phrase.verb))


@functools.lru_cache(1 << 16)
def _look_up_noun(name: str) -> tuple[str, Any]:
    """Returns the lemma and first synset of the longest sequence of final words of `name` in WordNet."""
    from nltk.stem import WordNetLemmatizer

    words = re.split(r"[ _]", normalize_name(name))
    for start in range(len(words)):
        suffix = "_".join(words[start:])
        # A final "ss" is not a plural, but the lemmatizer would reduce "boss" to WordNet's "bos".
        lemma = suffix if suffix.endswith("ss") else WordNetLemmatizer().lemmatize(suffix)
        lemma = _IRREGULAR_SINGULARS.get(lemma, lemma)
        if synsets := load_wordnet().synsets(lemma, "n"):
            return lemma, synsets[0]
    return normalize_name(name), None


@functools.lru_cache(1 << 16)
def _look_up_verb(participle: str) -> Any:
    return next(iter(load_wordnet().synsets(participle, "v")), None)


@functools.lru_cache(1 << 20)
def _compute_synset_distance(synset_a: Any, synset_b: Any) -> float:
    if synset_a is None or synset_b is None:
        return 1.0
    # Without rounding, 1 - 0.8 would compare as less than a threshold of 0.2.
    return round(1.0 - (synset_a.wup_similarity(synset_b) or 0.0), 9)
