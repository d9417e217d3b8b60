"""Prints what `ovsgg prepare` and `ovsgg convert-graphs` kept, dropped and corrected."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ovsgg_jax.graphs import SceneGraph

_COLUMNS = ("images", "boxes", "relations", "captions")


def count_graph(graph: SceneGraph, counts: Counter[str]) -> None:
    """Adds the image, boxes, relations and captions of `graph` to `counts`."""
    counts.update(
        images=1, boxes=len(graph.objects), relations=len(graph.relations), captions=len(graph.captions)
    )


def print_summary(
    split_counts: Mapping[str, Mapping[str, Any]], dropped: Mapping[str, int], corrected: Mapping[str, int]
) -> None:
    """Prints a table of the splits, and the other counts below it.

    Args:
        split_counts: For each split, the counts from `count_graph`, and optionally a `description`.
        dropped: The nonzero counts of dropped items, by description.
        corrected: The nonzero counts of corrected values, by description.
    """
    print("Kept".ljust(12) + "".join(f"{column:>12}" for column in _COLUMNS))
    for split, counts in split_counts.items():
        cells = "".join(f"{counts[column]:>12,}" for column in _COLUMNS)
        print(f"{split:<12}{cells}  {counts.get('description', '')}".rstrip())
    _print_counts("Dropped" if dropped else "Dropped nothing", dropped)
    if corrected:
        _print_counts("Corrected", corrected)


def _print_counts(title: str, counts: Mapping[str, int]) -> None:
    print(title, *(f"{count:>12,} {category}" for category, count in counts.items()), sep="\n")
