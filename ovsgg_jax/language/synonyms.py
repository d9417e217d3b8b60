"""Synonym tables, loaded from the LLM-written lists in synonyms.json."""

import json
from importlib.resources import files

_SYNONYM_LISTS = json.loads((files("ovsgg_jax.language") / "synonyms.json").read_bytes())


def _build_synonym_table(section: str) -> dict[str, tuple[str, ...]]:
    return {word: tuple(synonyms.split(", ")) for word, synonyms in _SYNONYM_LISTS[section].items()}


OBJECT_SYNONYMS = _build_synonym_table("objects")
"""For each object class, substitute names that have the same relations: "man" for "person"."""
VERB_SYNONYMS = _build_synonym_table("verbs")
PREPOSITION_SYNONYMS = _build_synonym_table("prepositions")
