"""Writes a prepared dataset, the output of `ovsgg prepare`. See docs/reference/prepared-datasets.md.

It consists of TensorFlow Datasets (TFDS) records, a JSON Lines graph file per split, a binary index of the
training annotations, sample visualizations and metadata.
"""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ovsgg_jax.datasets.formats.source import SourceDataset
from ovsgg_jax.datasets.graph_index import write_dataset_index
from ovsgg_jax.datasets.image_filter import ImageFilter, SplitStatistics
from ovsgg_jax.datasets.reader import FORMAT_VERSION, METADATA_FILE, SPLITS_KEY, UNUSABLE_IMAGE_COUNT_KEY
from ovsgg_jax.datasets.records import RecordWriter, get_file_sizes
from ovsgg_jax.errors import InputError, escape_unprintable
from ovsgg_jax.graphs import read_graphs
from ovsgg_jax.graphs.validation import format_counts
from ovsgg_jax.storage.files import write_directory_atomically

SAMPLES_DIRECTORY = "samples"
UNUSABLE_IMAGES_FILE = "unusable_photos.txt"  # Lists unreadable images. The name is part of the format.
INVALID_RECORDS_FILE = "invalid_records.txt"
_SAMPLES_PER_SPLIT = 3


def write_dataset(source: SourceDataset, output_directory: Path) -> dict[str, Any]:
    """Writes a prepared dataset atomically.

    Args:
        source: The dataset to convert.
        output_directory: A new or empty directory.

    Returns:
        The content of the metadata file.

    Raises:
        InputError: If a split has no usable image, or the disk is full.
    """
    with write_directory_atomically(output_directory) as directory:
        split_metadata, image_errors = _write_splits(source, directory)
        file_sizes = get_file_sizes(directory)  # Excludes the files written below, which users may delete.
        if "train" in split_metadata:
            write_dataset_index(directory / "train.jsonl")
        _write_error_file(directory / UNUSABLE_IMAGES_FILE, image_errors)
        _write_error_file(directory / INVALID_RECORDS_FILE, source.log.errors)
        for split in split_metadata:
            _draw_samples(directory, split)
        metadata = {
            "version": FORMAT_VERSION,
            SPLITS_KEY: {split: split_metadata[split] for split in source.splits if split in split_metadata},
            "dropped": dict(source.dropped + source.log.dropped),
            "corrected": dict(+source.corrected),
            UNUSABLE_IMAGE_COUNT_KEY: len(image_errors),
            "invalid_records": len(source.log.errors),
            "disjoint_splits": True,
            "bytes": file_sizes,
        }
        (directory / METADATA_FILE).write_text(json.dumps(metadata, indent=1))
    return metadata


def _write_splits(source: SourceDataset, directory: Path) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Returns the metadata of each non-empty split, and the errors of all unusable images."""
    writer, image_filter = RecordWriter(directory), ImageFilter(source)
    split_metadata, image_errors = {}, []
    # The training split comes last, when the validation and test images that it must exclude are known.
    for split in sorted(source.splits, key=lambda split: split == "train"):
        statistics, previous_error_count = SplitStatistics(), len(source.log.errors)
        graphs = tqdm(source.splits[split], split, leave=False, unit="image", disable=None)
        examples = image_filter.filter_split(graphs, statistics, is_training=split == "train")
        if (first_example := next(examples, None)) is None:
            _check_empty_split(split, statistics, source.log.errors[previous_error_count:])
            continue
        writer.write_split(split, itertools.chain([first_example], examples))
        description = ", ".join(filter(None, [f"{source.name} {split}", source.split_notes.get(split)]))
        if statistics.image_errors:
            description += f", excluding {len(statistics.image_errors):,} unusable images"
        if invalid_count := len(source.log.errors) - previous_error_count:
            description += f", excluding {invalid_count:,} invalid records"
        split_metadata[split] = {"description": description, **statistics.counts}
        image_errors += statistics.image_errors
        source.dropped.update(statistics.leak_counts)
    if not split_metadata:
        raise InputError(f"the source {source.name} contains no images")
    return split_metadata, image_errors


def _check_empty_split(split: str, statistics: SplitStatistics, record_errors: Sequence[str]) -> None:
    """Raises InputError if the source has `split`, but all its images were dropped."""
    if statistics.leak_counts:
        raise InputError(
            f"no image of the {split} split is left. Dropped: {format_counts(statistics.leak_counts)}"
        )
    if statistics.image_errors:
        raise InputError(
            f"no image of the {split} split is usable. First error: {statistics.image_errors[0]}"
        )
    if record_errors:
        raise InputError(record_errors[0])


def _write_error_file(path: Path, errors: Sequence[str]) -> None:
    if errors:
        path.write_text("".join(f"{escape_unprintable(error)}\n" for error in errors), encoding="utf-8")


def _draw_samples(directory: Path, split: str) -> None:
    """Draws the first images of `split` from the written records, so they show what training reads."""
    (directory / SAMPLES_DIRECTORY).mkdir(exist_ok=True)
    graphs = itertools.islice(read_graphs(directory / f"{split}.jsonl"), _SAMPLES_PER_SPLIT)
    for number, graph in enumerate(graphs, start=1):
        graph.draw().save(directory / SAMPLES_DIRECTORY / f"{split}-{number}.jpg")
