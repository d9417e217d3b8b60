"""Converts Penn Treebank tags to one-letter tags, merges multiword tokens, and corrects tagger errors.

With one letter per token, the grammar can be written as regular expressions over a string of tags:

    N noun          J adjective      D the, two, his          S 's
    V finite verb   G verb in -ing   E past participle        B is, can      T "to" before a verb
    P preposition   O of             R it, them               W that, which  A adverb
    C and, comma    L while          . end of a sentence
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovsgg_jax.language.caption_parser import lexicon
from ovsgg_jax.language.predicates import to_present_participle

TaggedWord = tuple[str, str]
"""A lowercase word and its Penn Treebank tag."""

_PENN_TAG_GROUPS = {
    "N": "NN NNS NNP NNPS FW",
    "J": "JJ JJR JJS AFX",
    "D": "DT PDT CD PRP$ WP$",
    "S": "POS",
    "V": "VB VBP VBZ",
    "G": "VBG",
    "E": "VBN VBD",
    "B": "MD",
    "T": "TO",
    "P": "IN RP",
    "R": "PRP",
    "W": "WDT WP",
    "C": "CC , :",
    "L": "WRB",
    ".": ".",
}
_FIXED_TAG_WORDS = {
    "B": "is are was were be been being am 're",
    "O": "of",
    "L": "while as whilst where when",
    "C": "& and",
    "D": "a an the",
    "A": "there together very he she they no",
    "N": "can",
    "V": "has have",
    ".": ";",
}
_PLURAL_PENN_TAGS = ("NNS", "NNPS", "VBZ")  # VBZ covers a plural noun that was mistagged as a verb.
_TAG_BY_PENN_TAG = {penn_tag: tag for tag, group in _PENN_TAG_GROUPS.items() for penn_tag in group.split()}
_TAG_BY_WORD = {word: tag for tag, words in _FIXED_TAG_WORDS.items() for word in words.split()}
# The tagger was trained on news text. These patterns correct its most frequent errors on captions.
_TAG_CORRECTIONS = [
    (re.compile(pattern), tag)
    for pattern, tag in (
        (r"(?:^|(?<=[DJPOS]))[GE](?=[JE]*N)", "J"),  # "a stuffed bear"
        (r"(?<=[GVC])E(?=J*N)", "J"),  # "holding sliced bread"
        (r"(?<=[DS])[VGE](?![NJ])", "N"),  # "the stand"
        (r"(?<=[DSPO]J)[VG](?![NJ])", "N"),  # "a big stand"
        (r"(?:^|(?<=[DSPO]))V", "N"),  # "on stand"
        (r"(?:^|(?<=[DJ]))J(?=[POBV.]|$)", "N"),  # "on the remote"
        (r"T(?![VB])", "P"),
    )
]
_SIDE_OF_PATTERN = re.compile(
    r"(on|in|at|to|near|along) (?:the |a |both |either )?"
    r"(?:(?:upper|lower|top|bottom|left and|right and) (?=left|right))?"
    rf"(?:\w+ )??({'|'.join(sorted(lexicon.SIDES))})(?: side)? of "
)
_LEFT_OR_RIGHT_OF_PATTERN = re.compile(
    rf"(?:(?:on|in|at|by|to|towards?|along) (?:the |a )?)?{lexicon.LEFT_OR_RIGHT_PATTERN.pattern} of "
)
# Matches "on his left" and "at her side".
_POSSESSIVE_SIDE_PATTERN = re.compile(
    rf"(?:(?:on|at|to) (?:his|her|its|their) {lexicon.LEFT_OR_RIGHT_PATTERN.pattern}"
    r"|(?:at|by) (?:his|her|its|their) side) (?=[,.;] |and |$)"
)
_PRONOUN_BY_POSSESSIVE = {"his": "him", "her": "her", "its": "it", "their": "them"}
_MAX_PHRASE_WORDS = 7


class Token(NamedTuple):
    """A word or a multiword expression, with its one-letter tag."""

    text: str
    tag: str
    is_plural: bool = False


def build_tokens(tagged_words: Sequence[TaggedWord]) -> list[Token]:
    """Converts the `tagged_words` of one caption to tokens with corrected one-letter tags."""
    return _correct_tags(list(_merge_multiword_tokens(tagged_words)))


def _merge_multiword_tokens(tagged_words: Sequence[TaggedWord]) -> Iterator[Token]:
    """Yields one token for each word, multiword preposition or compound noun."""
    words, index = [word for word, _ in tagged_words], 0
    while index < len(words):
        lookahead = words[index : index + _MAX_PHRASE_WORDS]
        lookahead_text = " ".join(lookahead) + " "
        ngrams = (" ".join(lookahead[:length]) for length in (3, 2, 1))
        bigram = " ".join(lookahead[:2])
        if match := _POSSESSIVE_SIDE_PATTERN.match(lookahead_text):
            yield Token(f"to the {match['side']} of" if match["side"] else "beside", "P")
            token, length = Token(_PRONOUN_BY_POSSESSIVE[lookahead[1]], "R"), match[0].count(" ")
        elif (match := _LEFT_OR_RIGHT_OF_PATTERN.match(lookahead_text)) and _starts_preposition(
            tagged_words, index
        ):
            token, length = Token(f"to the {match['side']} of", "P"), match[0].count(" ")
        elif match := _SIDE_OF_PATTERN.match(lookahead_text):
            token, length = Token(_format_side_preposition(match[1], match[2]), "P"), match[0].count(" ")
        elif preposition := next((ngram for ngram in ngrams if ngram in lexicon.PREPOSITIONS), None):
            token, length = Token(preposition, "P"), preposition.count(" ") + 1
        elif index == 0 and words[0] in lexicon.NOUN_BY_PRONOUN:  # A later pronoun refers to the subject.
            token, length = Token(lexicon.NOUN_BY_PRONOUN[words[0]], "N"), 1
        elif lookahead[:2] == ["close", "up"]:
            token, length = Token("closeup", "N"), 2
        elif bigram in lexicon.COMPOUND_NOUNS or bigram.removesuffix("s") in lexicon.COMPOUND_NOUNS:
            token, length = Token(bigram, "N", is_plural=bigram not in lexicon.COMPOUND_NOUNS), 2
        else:
            word, penn_tag = tagged_words[index]
            token, length = Token(word, _convert_tag(word, penn_tag), penn_tag in _PLURAL_PENN_TAGS), 1
        yield token
        index += length


def _starts_preposition(tagged_words: Sequence[TaggedWord], index: int) -> bool:
    """Distinguishes "a tree left side of a house" from the noun phrase in "the left side of a house"."""
    return index > 0 and (
        _convert_tag(*tagged_words[index]) in "PT" or _convert_tag(*tagged_words[index - 1]) in "NEB"
    )


def _format_side_preposition(preposition: str, side: str) -> str:
    if side in ("left", "right"):
        return f"to the {side} of"
    if side == "top" or (side in ("front", "back") and preposition == "in"):
        return "on top of" if side == "top" else f"in {side} of"
    return f"{preposition} {side.removesuffix('s')} of"


def _convert_tag(word: str, penn_tag: str) -> str:
    if word.removesuffix("s") in lexicon.MISTAGGED_NOUNS:
        return "N"
    if word == "'s" and penn_tag != "POS":
        return "S"
    tag = _TAG_BY_WORD.get(word) or _TAG_BY_PENN_TAG.get(penn_tag, "A")
    return "A" if tag in "NJVGE" and not any(map(str.isalpha, word)) else tag


def _correct_tags(tokens: list[Token]) -> list[Token]:
    tags = [token.tag for token in tokens]
    for index, token in enumerate(tokens[1:-1], start=1):
        previous_tag, next_tag = tags[index - 1], tags[index + 1]
        if token.text in lexicon.UNINFLECTED_PARTICIPLES and _is_passive(tokens, index):
            tags[index] = "E"
        elif token.tag == "N" and previous_tag in "NB" and _is_present_participle(token.text, next_tag):
            tags[index] = "G"
        elif token.tag == previous_tag == "N" and _is_listed_verb(token.text):
            if next_tag in "D" or (next_tag in "PA" and _can_be_main_verb(tokens, index)):
                tags[index] = "V"
        elif (
            token.tag == "V"
            and previous_tag in "NC"
            and next_tag in "PC."
            and _is_mistagged_noun(token, tokens[index - 1])
        ):
            tags[index] = "N"
        elif token.text in lexicon.ATTRIBUTES and (
            next_tag in "NJ" or (next_tag == "C" and previous_tag != "N")
        ):
            conjunct = tokens[index + 2].text if next_tag == "C" and index + 2 < len(tokens) else None
            tags[index] = "J" if conjunct is None or conjunct in lexicon.ATTRIBUTES else token.tag
    tag_string = "".join(tags)
    for pattern, tag in _TAG_CORRECTIONS:
        tag_string = pattern.sub(tag, tag_string)
    return [
        token if token.text in _TAG_BY_WORD else token._replace(tag=tag)
        for token, tag in zip(tokens, tag_string, strict=True)
    ]


def _is_listed_verb(word: str) -> bool:
    return to_present_participle(word) in lexicon.MISTAGGED_VERBS


def _is_passive(tokens: Sequence[Token], index: int) -> bool:
    """Returns whether the verb at `index` follows "being", or is between a noun or "is" and "by"."""
    previous_token, next_token = tokens[index - 1], tokens[index + 1]
    return previous_token.text in lexicon.PROGRESSIVE_AUXILIARIES or (
        previous_token.tag in "NB" and next_token.text == "by"
    )


def _is_present_participle(word: str, next_tag: str) -> bool:
    if word in lexicon.MISTAGGED_NOUNS or not re.search("[aeiouy].*ing$", word):
        return False
    return word in lexicon.MISTAGGED_VERBS or next_tag in "PTD"


def _is_mistagged_noun(token: Token, previous_token: Token) -> bool:
    """Detects "broccoli" in "rice and broccoli on a plate": a verb without -s needs a plural subject."""
    return not (token.text.endswith("s") or previous_token.is_plural or _is_listed_verb(token.text))


def _can_be_main_verb(tokens: Sequence[Token], index: int) -> bool:
    """Distinguishes "a man stands on" from "a night stand by" and "power lines on"."""
    if any(token.tag in "VB" for token in tokens):
        return False
    noun = tokens[index - 1].text
    return noun.endswith("s") or noun in lexicon.ANIMATE_NOUNS or tokens[0].text in ("a", "an")
