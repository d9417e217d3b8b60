"""Splits the tokens of a caption into noun chunks.

A chunk's connector is the tokens between the previous chunk and it: "sitting on" in "a cat sitting on a mat".
The patterns match strings of one-letter token tags. These are used here (the `tokens` module lists all):

    N noun          J adjective      D determiner        R pronoun       A adverb
    P preposition   G verb in -ing   E past participle   C and, comma
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ovsgg_jax.language.caption_parser import lexicon
from ovsgg_jax.language.caption_parser.tokens import Token

_CHUNK_PATTERN = re.compile(r"[D]*(?:[JN]|A(?=J)|(?<=J)C+(?=[JA]))*N|R")


class NounChunk(NamedTuple):
    """A base noun phrase or a pronoun, with the tokens that connect it to the previous chunk.

    Attributes:
        name: The singular class name. Empty for a pronoun, and for the sentinel chunk that ends a caption.
        connector: The tokens between the previous chunk and this one.
        tokens: The chunk's own tokens, including determiners and adjectives.
    """

    name: str
    connector: Sequence[Token]
    tokens: Sequence[Token] = ()

    @property
    def head(self) -> str:
        """The head noun, which is the last word of `name`."""
        return self.name.rpartition(" ")[2]

    @property
    def connector_tags(self) -> str:
        return "".join(token.tag for token in self.connector)

    @property
    def determiner(self) -> str:
        return self.tokens[0].text if self.tokens and self.tokens[0].tag == "D" else ""

    @property
    def pronoun(self) -> str:
        return self.tokens[0].text if self.tokens and not self.name else ""

    @property
    def is_coordinated(self) -> bool:
        """Whether only a comma or a conjunction separates this chunk from the previous one."""
        return bool(re.fullmatch("A*C+A*", self.connector_tags))

    @property
    def follows_comma(self) -> bool:
        """Whether a comma without a conjunction separates this chunk from the previous one."""
        return self.is_coordinated and all(token.text == "," for token in self.connector if token.tag == "C")

    @property
    def is_anaphoric(self) -> bool:
        """Whether the phrase refers to an earlier person or animal: "on her lap", "beside him", "in hand"."""
        has_pronoun = self.determiner in lexicon.POSSESSIVES or self.pronoun in ("him", "her")
        is_bare_body_part = self.head in lexicon.BODY_PARTS and len(self.tokens) == 1
        return (has_pronoun or is_bare_body_part) and bool(re.fullmatch("[AJGEP]*[GP]", self.connector_tags))


def find_noun_chunks(tokens: Sequence[Token], singularize: Callable[[str], str]) -> Iterator[NounChunk]:
    """Yields the noun chunks of a caption, then a sentinel chunk whose connector is the remaining tokens.

    Args:
        tokens: The caption's tokens, from `build_tokens`.
        singularize: Returns the singular of a plural noun.
    """
    previous_end = 0
    for match in _CHUNK_PATTERN.finditer("".join(token.tag for token in tokens)):
        chunk_tokens = tokens[match.start() : match.end()]
        name = "" if match[0] == "R" else _build_class_name(chunk_tokens, singularize)
        yield NounChunk(name, tokens[previous_end : match.start()], chunk_tokens)
        previous_end = match.end()
    yield NounChunk("", tokens[previous_end:])


def _build_class_name(tokens: Sequence[Token], singularize: Callable[[str], str]) -> str:
    """Returns the last noun, with the noun before it if the two form a compound such as "tennis racket"."""
    *modifiers, head = tokens[-1].text.split()
    if (
        not modifiers
        and len(tokens) > 1
        and tokens[-2].tag == "N"
        and tokens[-2].text not in lexicon.ATTRIBUTES
    ):
        modifiers = tokens[-2].text.split()
    return " ".join([*modifiers, singularize(head) if tokens[-1].is_plural else head])
