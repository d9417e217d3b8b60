"""Tests the splits of VG150 into base classes and novel (held-out) classes.

`ovd` (novel objects) and `ovdr` (novel objects and predicates) are from the OvSGTR paper, and `dpa` is from
the DPA-SGG paper.
"""

import json
from pathlib import Path

from ovsgg_jax.graphs import BASE_CLASSES_BY_NOVEL_OBJECT, SPLITS, VG150_OBJECTS, VG150_PREDICATES


def test_splits_match_published_classes():
    reference = json.loads((Path(__file__).parents[1] / "oracles/evaluation/ground_truth.json").read_bytes())
    objects, predicates = reference["object_names"], reference["predicate_names"]
    assert (list(VG150_OBJECTS), list(VG150_PREDICATES)) == (objects[1:], predicates[1:])
    assert SPLITS["ovdr"].novel_objects == tuple(
        objects[index] for index in reference["ovsgtr_novel_objects"]
    )
    assert SPLITS["ovdr"].novel_predicates == tuple(
        predicates[index] for index in reference["ovsgtr_novel_predicates"]
    )
    assert SPLITS["dpa"].novel_predicates == tuple(
        predicates[index] for index in reference["dpa_novel_predicates"]
    )


def test_novel_objects_are_relabeled_as_base_classes():
    base_classes = set(VG150_OBJECTS) - set(SPLITS["ovd"].novel_objects)
    assert all(base_classes.issuperset(names) for names in BASE_CLASSES_BY_NOVEL_OBJECT.values())
    assert sum(map(bool, BASE_CLASSES_BY_NOVEL_OBJECT.values())) == 30
