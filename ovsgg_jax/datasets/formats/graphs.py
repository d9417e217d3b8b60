"""Reads this project's graph files as a source dataset.

A graph file is JSON Lines with one scene graph per line; see docs/reference/graph-format.md.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.splits import chain_files, group_dataset_files
from ovsgg_jax.datasets.leaks import are_row_numbers
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, ValidationLog
from ovsgg_jax.graphs.format_detection import reject_other_format
from ovsgg_jax.graphs.jsonl import GraphRecord, read_records
from ovsgg_jax.graphs.validation import skip_invalid

_SUFFIXES = (".jsonl", ".ndjson")


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads the graph files in `files`."""
    log = ValidationLog()

    def parse_record(record: GraphRecord) -> SceneGraph:
        if (graph := record.to_graph(log)).image is None and files.requires_images:
            raise InputError(
                f'{record.location}: it has no "image". Add one, or skip `ovsgg prepare` and train the '
                "layout scorer, which reads no images: python -m ovsgg_jax.main --config=layout "
                "--config.data.train=GRAPH_FILE"
            )
        return graph

    def read_file(path: Path) -> Iterator[SceneGraph]:
        graph = None
        for graph in skip_invalid(read_records(path), parse_record, log):
            yield graph
        if graph is None:
            raise InputError(f"{path} contains no graphs")

    if not files.explicit_files and not files.list_discovered_files(*_SUFFIXES):
        for directory in files.directories:
            reject_other_format(directory)
    split_paths = group_dataset_files(files, files.require_files(*_SUFFIXES))
    # Ids that are only sequential record numbers cannot identify an image across files.
    ids_are_row_numbers = files.requires_images and all(
        are_row_numbers(_read_ids(path)) for path in split_paths.get("train", ())
    )
    return SourceDataset(
        "graph files", chain_files(split_paths, read_file), log=log, ids_are_row_numbers=ids_are_row_numbers
    )


def _read_ids(path: Path) -> Iterator[int | str | None]:
    for record in read_records(path):
        with contextlib.suppress(InputError):
            yield record.parse_fields().get("id")
