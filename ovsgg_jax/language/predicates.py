"""Normalizes predicates to a canonical form: "rides", "is riding" and "ride" all become "riding"."""

import re
from typing import NamedTuple

from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.language.synonyms import PREPOSITION_SYNONYMS, VERB_SYNONYMS


def parse_word_set(text: str) -> frozenset[str]:
    """Returns the set of whitespace-separated words in `text`."""
    return frozenset(text.split())


_STOP_WORDS = parse_word_set(
    "a an the is are was were be been being located situated positioned placed "
    "closely completely currently directly fully immediately just partially partly slightly"
)
_NON_VERBS = parse_word_set(
    "aboard about above across adjacent after against ahead along alongside amid among and around as at atop "
    "away before behind below beneath beside besides between beyond by close down far for from full in "
    "infront inside into left near nearby next of off on onto opposite out outside over part past right same "
    "side similar through to toward towards under underneath up upon with within without"
)
_IRREGULAR_VERB_LEMMAS = {
    form: verb
    for verb, forms in {
        "bite": "bit bitten",
        "build": "built",
        "catch": "caught",
        "cut": "cut",
        "draw": "drew drawn",
        "drink": "drank drunk",
        "drive": "drove driven",
        "eat": "ate eaten",
        "feed": "fed",
        "fly": "flew flown",
        "grow": "grew grown",
        "hang": "hung",
        "have": "has had",
        "hide": "hid hidden",
        "hit": "hit",
        "hold": "held",
        "lay": "laid lain",
        "lead": "led",
        "lean": "leant",
        "make": "made",
        "read": "read",
        "ride": "rode ridden",
        "run": "ran",
        "say": "said",
        "see": "saw seen",
        "sit": "sat",
        "ski": "skied",
        "sleep": "slept",
        "speak": "spoke spoken",
        "stand": "stood",
        "stick": "stuck",
        "swim": "swam",
        "swing": "swung",
        "take": "took taken",
        "throw": "threw thrown",
        "wear": "wore worn",
        "write": "wrote written",
    }.items()
    for form in forms.split()
}
# After these, "by" means "beside" and does not mark a passive, as in "parked by".
_INTRANSITIVE_VERBS = parse_word_set(
    "flying lying parking running sitting sleeping standing stopping walking"
)
_CANONICAL_VERBS = {synonym: verb for verb, synonyms in VERB_SYNONYMS.items() for synonym in synonyms}
_CANONICAL_PREPOSITIONS = {
    synonym: preposition for preposition, synonyms in PREPOSITION_SYNONYMS.items() for synonym in synonyms
}


class Phrase(NamedTuple):
    """A canonical predicate: a present participle and the words after it. Either may be empty."""

    verb: str
    preposition: str

    def __str__(self) -> str:
        return f"{self.verb} {self.preposition}".strip()


_CANONICAL_PHRASES = {
    Phrase("looking", ""): Phrase("looking", "at"),
    Phrase("talking", ""): Phrase("talking", "to"),
    Phrase("talking", "with"): Phrase("talking", "to"),
    Phrase("riding", "on"): Phrase("riding", ""),
    Phrase("belonging", "to"): Phrase("", "part of"),
    Phrase("dressing", "in"): Phrase("wearing", ""),
}


def parse_predicate(name: str) -> tuple[Phrase, bool]:
    """Normalizes the predicate `name`.

    Returns:
        The canonical phrase in the active voice, and whether `name` is passive. For example, "held by" gives
        "holding" and True, which means that the subject and object must be swapped.
    """
    words = re.sub(r"[_-]", " ", normalize_name(name)).split() or [name]
    first_word, *other_words = words = [word for word in words if word not in _STOP_WORDS] or words
    if first_word in _NON_VERBS or other_words[:1] == ["than"]:
        return Phrase("", _normalize_preposition(words)), False
    verb = to_present_participle(first_word)
    verb = _CANONICAL_VERBS.get(verb, verb)
    is_past_form = first_word in _IRREGULAR_VERB_LEMMAS or first_word.endswith("ed")
    if other_words[-1:] == ["by"] and is_past_form and verb not in _INTRANSITIVE_VERBS:
        return Phrase(verb, _normalize_preposition(other_words[:-1])), True
    phrase = Phrase(verb, _normalize_preposition(other_words))
    return _CANONICAL_PHRASES.get(phrase, phrase), False


def to_present_participle(verb: str) -> str:
    """Returns the -ing form of `verb`. Unlike the lemma, it can be derived from any inflection by rules."""
    verb = _IRREGULAR_VERB_LEMMAS.get(verb, verb)
    if re.search(r"[aeiouy].*ing$", verb):  # Excludes "swing".
        return verb
    for suffix_pattern, replacement in (
        (r"ie[sd]?$", "ying"),
        (r"([aeiouy].*(?<!e))ed$", r"\1ing"),  # Excludes "feed" and "sled".
        (r"(ch|sh|ss|x|[gd]o)es$", r"\1ing"),
    ):
        if re.search(suffix_pattern, verb):
            return re.sub(suffix_pattern, replacement, verb)
    verb = re.sub(r"(?<!s)s$", "", verb)
    if re.fullmatch(r"[^aeiou]*[aeiou][^aeiouwxy]", verb):
        return f"{verb}{verb[-1]}ing"
    return re.sub(r"(?<![eoy])e$", "", verb) + "ing"


def mirror_phrase(phrase: Phrase) -> Phrase:
    """Returns `phrase` for a horizontally flipped image, with left and right swapped."""
    swaps = {"left": "right", "right": "left"}
    return Phrase(phrase.verb, " ".join(swaps.get(word, word) for word in phrase.preposition.split()))


def _normalize_preposition(words: list[str]) -> str:
    return _CANONICAL_PREPOSITIONS.get(text := " ".join(words), text)
