"""Parses English captions into (subject, predicate, object) triplets.

spaCy assigns part-of-speech tags, and the rules in `caption_parser` build the triplets. A dependency parser
would be slower, and often fails on captions, which are rarely complete sentences.
"""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from ovsgg_jax.errors import InputError
from ovsgg_jax.extras import build_missing_extra_error
from ovsgg_jax.graphs import Triplet
from ovsgg_jax.language.caption_parser.chunking import find_noun_chunks
from ovsgg_jax.language.caption_parser.grammar import build_triplets
from ovsgg_jax.language.caption_parser.lexicon import PLURAL_ONLY_NOUNS
from ovsgg_jax.language.caption_parser.tokens import build_tokens

SPACY_MODEL = "en_core_web_sm"
_MAX_CAPTION_CHARACTERS = 2000
_INFIX_PATTERN = re.compile(r"[,;/]|\.\.+")  # The hyphen is excluded, so that "t-shirt" is one token.
_UNSPACED_PERIOD_PATTERN = re.compile(r"(?<=[a-z]{2})\.(?=[a-z])")  # "horse.a dog"
_ASCII_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_IRREGULAR_SINGULARS = {"people": "person", "leaves": "leaf", "skis": "ski", "skies": "sky"}


def parse_captions(texts: Iterable[str]) -> Iterator[list[Triplet]]:
    """Parses captions into triplets.

    Args:
        texts: English captions. Only the first 2,000 characters of each are parsed.

    Returns:
        The lowercase triplets of each caption. Nouns are singular, and predicates keep their prepositions.

    Raises:
        InputError: If spaCy or its English model is not installed.
    """
    documents = _load_tagger().pipe(map(_normalize_text, texts), batch_size=256, disable=["lemmatizer"])
    return (_parse_document(document) for document in documents)


def _parse_document(document: Any) -> list[Triplet]:
    tokens = build_tokens([(token.text, token.tag_) for token in document])
    return build_triplets(find_noun_chunks(tokens, _singularize_noun))


def _normalize_text(text: str) -> str:
    """Lowercases `text`, since capitalized words are tagged as proper nouns, and normalizes punctuation."""
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_ASCII_QUOTES).lower().split())
    return _UNSPACED_PERIOD_PATTERN.sub(". ", text[:_MAX_CAPTION_CHARACTERS])


@functools.lru_cache(maxsize=1 << 16)
def _singularize_noun(noun: str) -> str:
    if noun in _IRREGULAR_SINGULARS or noun in PLURAL_ONLY_NOUNS or noun.endswith(("ss", "us")):
        return _IRREGULAR_SINGULARS.get(noun, noun)
    from spacy.tokens import Doc

    token = Doc(_load_tagger().vocab, [noun], pos=["NOUN"])[0]
    return _load_tagger().get_pipe("lemmatizer").lemmatize(token)[0]


@functools.cache
def _load_tagger() -> Any:
    try:
        import spacy
    except ImportError:
        raise build_missing_extra_error("language", "parsing captions needs spaCy") from None
    if not spacy.util.is_package(SPACY_MODEL):
        raise InputError(f"spaCy's English model is missing; run: python -m spacy download {SPACY_MODEL}")
    tagger: Any = spacy.load(SPACY_MODEL, exclude=["parser", "senter", "ner", "attribute_ruler"])
    tagger.tokenizer.infix_finditer = _INFIX_PATTERN.finditer
    return tagger
