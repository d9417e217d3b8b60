"""The rejection of impossible part-whole relations, such as "toilet has wheel"."""

import json
from importlib.resources import files

import numpy as np

from ovsgg_jax.methods.visual.parts import build_part_rules


def test_part_rules_reject_only_ownership_of_impossible_parts():
    objects, predicates = ["Toilet", "car", "wheel", "unicycle", "shirt", ""], ["has", "on", "worn by", ""]
    mask = build_part_rules(objects, predicates).find_impossible_triplets(np.arange(len(objects)))
    pairs = {("Toilet", "wheel"), ("Toilet", "shirt"), ("car", "shirt")}
    expected = {
        (subject, predicate, object_)
        for pair in pairs
        for subject, object_ in (pair, pair[::-1])
        for predicate in ("has", "worn by")
    }
    assert {(objects[i], predicates[k], objects[j]) for i, j, k in np.argwhere(mask)} == expected


def test_part_table_refers_to_defined_and_disjoint_categories():
    sections = json.loads((files("ovsgg_jax.methods.visual") / "parts.json").read_bytes())
    names = ", ".join(sections["categories"].values()).split(", ")
    assert len(names) == len(set(names))
    assert set(", ".join(sections["owners"].values()).split(", ")) <= set(sections["categories"])
