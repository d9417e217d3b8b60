"""Rejects impossible part-whole relations, such as "toilet has wheel", with the LLM-written table parts.json.

The table assigns common classes to categories, and lists the categories that can own each part. A class that
is in no category can own any part.
"""

import functools
import json
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.language.predicates import Phrase, parse_predicate


class _PartTable(NamedTuple):
    part_bits: dict[str, int]  # Each group of parts has one bit.
    impossible_part_bits: dict[str, int]
    ownership_phrases: set[Phrase]


class PartRules(NamedTuple):
    """The table's entries for one vocabulary.

    Attributes:
        part_bits: The bit of each class's group of parts, or 0 if the class is not a part.
        impossible_part_bits: The bits of the groups of parts that each class cannot own.
        is_ownership: Whether each predicate relates a part to its owner, in either direction.
    """

    part_bits: Int[Array | np.ndarray, "objects"]
    impossible_part_bits: Int[Array | np.ndarray, "objects"]
    is_ownership: Bool[Array | np.ndarray, "predicates"]

    def find_impossible_triplets(
        self, class_indices: Int[Array, "nodes"]
    ) -> Bool[Array | np.ndarray, "nodes nodes predicates"]:
        """Marks the ownership predicates between each of `class_indices` and the parts that it cannot own."""
        is_impossible = (self.impossible_part_bits[class_indices, None] & self.part_bits[class_indices]) > 0
        return (is_impossible | is_impossible.T)[..., None] & self.is_ownership


def build_part_rules(objects: Sequence[str], predicates: Sequence[str]) -> PartRules:
    """Returns the table's entries for the object classes `objects` and for `predicates`. "" is padding."""
    table, names = _load_part_table(), list(map(normalize_name, objects))
    return PartRules(
        np.array([table.part_bits.get(name, 0) for name in names], np.int32),
        np.array([table.impossible_part_bits.get(name, 0) for name in names], np.int32),
        np.array([parse_predicate(name)[0] in table.ownership_phrases for name in predicates], bool),
    )


@functools.cache
def _load_part_table() -> _PartTable:
    sections = json.loads((files(__package__) / "parts.json").read_bytes())
    groups = [
        (1 << index, parts.split(", "), owners.split(", "))
        for index, (parts, owners) in enumerate(sections["owners"].items())
    ]
    return _PartTable(
        part_bits={part: bit for bit, parts, _ in groups for part in parts},
        impossible_part_bits={
            name: sum(bit for bit, _, owners in groups if category not in owners)
            for category, names in sections["categories"].items()
            for name in names.split(", ")
        },
        ownership_phrases={parse_predicate(name)[0] for name in sections["predicates"].split(", ")},
    )
