"""The VG150 vocabulary, and its published splits into base and novel classes.

VG150 is the subset of Visual Genome with 150 object classes and 50 predicates. The splits "ovd", "ovr" and
"ovdr" are the open-vocabulary settings of the OvSGTR paper: novel objects (detection), novel predicates
(relations), and both. "closed" has no novel classes, and "dpa" has the novel predicates of the DPA-SGG paper.
"""

import json
from dataclasses import dataclass
from importlib.resources import files


@dataclass(frozen=True)
class ClassSplit:
    """The novel classes, which are held out of training. Every other class is a base class."""

    name: str
    novel_objects: tuple[str, ...] = ()
    novel_predicates: tuple[str, ...] = ()


_VG150 = json.loads(files("ovsgg_jax.graphs").joinpath("vg150.json").read_text(encoding="utf-8"))

# In the dataset's order: a class label is the name's index plus one, since 0 is the background.
VG150_OBJECTS: tuple[str, ...] = tuple(_VG150["objects"])
VG150_PREDICATES: tuple[str, ...] = tuple(_VG150["predicates"])

# For each novel class, the base classes that OvSGTR's published training relabels it as. If there are none,
# the box is dropped.
BASE_CLASSES_BY_NOVEL_OBJECT: dict[str, tuple[str, ...]] = {
    novel: tuple(base) for novel, base in _VG150["ovsgtr_novel_objects"].items()
}

_NOVEL_OBJECTS = tuple(BASE_CLASSES_BY_NOVEL_OBJECT)
_NOVEL_PREDICATES = tuple(_VG150["ovsgtr_novel_predicates"])

SPLITS: dict[str, ClassSplit] = {
    split.name: split
    for split in (
        ClassSplit("closed"),
        ClassSplit("ovd", novel_objects=_NOVEL_OBJECTS),
        ClassSplit("ovr", novel_predicates=_NOVEL_PREDICATES),
        ClassSplit("ovdr", novel_objects=_NOVEL_OBJECTS, novel_predicates=_NOVEL_PREDICATES),
        ClassSplit("dpa", novel_predicates=tuple(_VG150["dpa_novel_predicates"])),
    )
}
