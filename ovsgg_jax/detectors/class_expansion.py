"""Expands object classes to their synonyms and hyponyms, from the LLM-written class_expansion.json.

OWL-ViT learned each name from boxes that were annotated with that name, and gives a low score to a hypernym
where an annotator would have been more specific: 0.06 for "person" on a box that scores 0.69 for "man".
"""

import functools
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

from ovsgg_jax.graphs import Names, normalize_name


class _Taxonomy(NamedTuple):
    synonym_sets: dict[str, Names]  # maps each name to the synonym set that contains it
    hyponyms: dict[str, list[str]]  # maps one name of a synonym set to the set's direct hyponyms

    def get_synonym_set(self, name: str) -> Names:
        return self.synonym_sets.get(name, (name,))


def expand_class_names(names: Sequence[str]) -> list[Names]:
    """Returns the additional names to query for each of the object classes `names`.

    They are the class's synonyms and transitive hyponyms. A name in `names` is never added to another
    class. If a hyponym or one of its synonyms is in `names`, its own hyponyms are not added to the hypernym.
    """
    taxonomy, normalized_names = _load_taxonomy(), list(map(normalize_name, names))
    requested_names = set(normalized_names)

    def collect_names(name: str) -> list[str]:
        synonyms = taxonomy.get_synonym_set(name)
        collected_names = list(synonyms)
        for synonym in synonyms:
            for hyponym in taxonomy.hyponyms.get(synonym, ()):
                if requested_names.isdisjoint(taxonomy.get_synonym_set(hyponym)):
                    collected_names += collect_names(hyponym)
        return collected_names

    return [
        tuple(query for query in dict.fromkeys(collect_names(name)) if query not in requested_names)
        for name in normalized_names
    ]


def get_synonyms(name: str) -> Names:
    """Returns the normalized names of the object class `name`, including its own."""
    return _load_taxonomy().get_synonym_set(normalize_name(name))


@functools.cache
def _load_taxonomy() -> _Taxonomy:
    table = json.loads((files("ovsgg_jax.detectors") / "class_expansion.json").read_bytes())
    synonym_sets = {name: tuple(synonyms) for synonyms in table["synonyms"] for name in synonyms}
    return _Taxonomy(synonym_sets, table["hyponyms"])
