"""Scene graphs, their file format, and vocabularies. This package does not import JAX."""

from ovsgg_jax.graphs.jsonl import read_graphs, write_graphs
from ovsgg_jax.graphs.masks import Mask
from ovsgg_jax.graphs.names import (
    Names,
    deduplicate_names,
    normalize_name,
    parse_names,
    read_names,
)
from ovsgg_jax.graphs.scene_graph import Box, Node, Relation, SceneGraph, Triplet
from ovsgg_jax.graphs.splits import (
    BASE_CLASSES_BY_NOVEL_OBJECT,
    SPLITS,
    VG150_OBJECTS,
    VG150_PREDICATES,
    ClassSplit,
)
from ovsgg_jax.graphs.validation import ValidationLog, validate_graph

__all__ = [
    "BASE_CLASSES_BY_NOVEL_OBJECT",
    "SPLITS",
    "VG150_OBJECTS",
    "VG150_PREDICATES",
    "Box",
    "ClassSplit",
    "Mask",
    "Names",
    "Node",
    "Relation",
    "SceneGraph",
    "Triplet",
    "ValidationLog",
    "deduplicate_names",
    "normalize_name",
    "parse_names",
    "read_graphs",
    "read_names",
    "validate_graph",
    "write_graphs",
]
