"""Compares a benchmark's files with its published counts, so that a partial or modified copy is noticed."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from ovsgg_jax.datasets.formats.indexed_records import ClassTable
from ovsgg_jax.datasets.formats.source import SourceDataset
from ovsgg_jax.graphs import SceneGraph

_LOGGER = logging.getLogger(__name__)


@dataclass(frozen=True)
class PublishedCounts:
    """The counts of a benchmark. docs/reference/benchmarks.md cites their sources.

    Attributes:
        object_classes: The length of its list of object classes.
        predicates: The length of its list of predicates.
        images: The number of images with at least one relation, in each split for which it is known.
    """

    object_classes: int
    predicates: int
    images: Mapping[str, int] = field(default_factory=dict)


def check_published_counts(
    source: SourceDataset, expected: PublishedCounts, classes: ClassTable | None = None
) -> SourceDataset:
    """Returns `source` with a warning for each count that differs from `expected`.

    Images are counted while a split is read. A mismatch is also recorded in `source.split_notes`.

    Args:
        source: The dataset.
        expected: The published counts.
        classes: The class names, if the files list them.
    """

    def count_images(split: str, graphs: Iterable[SceneGraph]) -> Iterator[SceneGraph]:
        image_count = 0
        for graph in graphs:
            image_count += bool(graph.relations)
            yield graph
        if image_count != (expected_count := expected.images.get(split, image_count)):
            note = f"{image_count:,} images with relations instead of the published {expected_count:,}"
            source.split_notes[split] = note
            _LOGGER.warning("Warning: %s's %s split has %s", source.name, split, note)

    warnings = list(source.warnings)
    if classes is not None:
        for kind, names, expected_count in (
            ("object classes", classes.objects, expected.object_classes),
            ("predicates", classes.predicates, expected.predicates),
        ):
            if len(names) != expected_count:
                warnings.append(f"the files list {len(names)} {kind}, but {source.name} has {expected_count}")
    splits = {split: count_images(split, graphs) for split, graphs in source.splits.items()}
    return replace(source, splits=splits, warnings=warnings)


def drop_graphs_without_relations(
    graphs: Iterable[SceneGraph], dropped: Counter[str]
) -> Iterator[SceneGraph]:
    """Yields the `graphs` with a relation, as the benchmarks' own loaders do. `dropped` counts the rest."""
    for graph in graphs:
        if graph.relations:
            yield graph
        else:
            dropped["images without relations"] += 1
