"""The object and predicate classes that occur in a set of graphs."""

from collections.abc import Iterable, Mapping, Sequence

from ovsgg_jax.datasets.graph_table import build_graph_table
from ovsgg_jax.graphs import SceneGraph, deduplicate_names, normalize_name
from ovsgg_jax.graphs.names import sort_names

Vocabulary = tuple[tuple[str, ...], tuple[str, ...]]
"""The object classes and the predicate classes."""

_DEFAULT_OBJECT_COUNT = 150
_DEFAULT_PREDICATE_COUNT = 50


def collect_vocabulary(graphs: Sequence[SceneGraph]) -> Vocabulary:
    """Returns the classes in `graphs`, sorted by name."""
    table = build_graph_table(graphs)
    return sort_names(table.count_names("objects")), sort_names(table.count_names("predicates"))


def rank_names_by_frequency(graphs: Sequence[SceneGraph]) -> Vocabulary:
    """Returns the classes in `graphs`, most frequent first."""
    table = build_graph_table(graphs)

    def rank_names(counts: Mapping[str, int]) -> tuple[str, ...]:
        return deduplicate_names(sorted(counts, key=counts.__getitem__, reverse=True))

    return rank_names(table.count_names("objects")), rank_names(table.count_names("predicates"))


def select_default_vocabulary(graphs: Sequence[SceneGraph]) -> Vocabulary:
    """Returns the most frequent classes of the pseudo labels `graphs`, which a model predicts by default."""
    objects, predicates = rank_names_by_frequency(graphs)
    return objects[:_DEFAULT_OBJECT_COUNT], predicates[:_DEFAULT_PREDICATE_COUNT]


def exclude_names(names: Iterable[str], excluded_names: Iterable[str]) -> tuple[str, ...]:
    """Returns `names` without `excluded_names`, in order. Names are compared in normalized form."""
    excluded_keys = set(map(normalize_name, excluded_names))
    return tuple(name for name in names if normalize_name(name) not in excluded_keys)
