"""Converts a source dataset and reports the result, for `ovsgg prepare` and the scripts in data_prep/."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ovsgg_jax.datasets.formats.loading import open_source
from ovsgg_jax.datasets.formats.source import FileIndex
from ovsgg_jax.datasets.reader import SPLITS_KEY, UNUSABLE_IMAGE_COUNT_KEY
from ovsgg_jax.datasets.summary import print_summary
from ovsgg_jax.datasets.writer import (
    INVALID_RECORDS_FILE,
    SAMPLES_DIRECTORY,
    UNUSABLE_IMAGES_FILE,
    write_dataset,
)
from ovsgg_jax.errors import escape_unprintable
from ovsgg_jax.storage.files import check_output_path

_MAX_PRINTED_ERRORS = 10


def prepare_dataset(
    format_name: str,
    source_paths: Sequence[str],
    output_path: str,
    validation_image_count: int | None = None,
) -> int:
    """Writes a prepared dataset, and prints a summary to stdout and the first errors to stderr.

    Args:
        format_name: One of `formats.FORMATS`.
        source_paths: Annotation files, and directories to search for annotation files and images.
        output_path: A new or empty local directory.
        validation_image_count: The validation split size of `vg150` or `vg`. None means the published size.

    Returns:
        The exit status: 1 if any image or record was skipped, otherwise 0.

    Raises:
        InputError: If an argument is invalid, or a split has no usable image. Nothing is written then.
    """
    output_directory = check_output_path(output_path, is_directory=True).resolve()
    source = open_source(format_name, FileIndex(source_paths), validation_image_count)
    metadata = write_dataset(source, output_directory)

    error_files = _print_summary(metadata, output_path)
    for file_name in error_files:
        _print_first_errors(output_directory / file_name)
    return 1 if error_files else 0


def _print_summary(metadata: Mapping[str, Any], output_path: str) -> list[str]:
    """Prints the counts in `metadata`, and returns the names of the files that list skipped inputs."""
    dropped_counts, error_files = dict(metadata["dropped"]), []
    for file_name, category, count in (
        (UNUSABLE_IMAGES_FILE, "unusable images", metadata[UNUSABLE_IMAGE_COUNT_KEY]),
        (INVALID_RECORDS_FILE, "invalid records", metadata["invalid_records"]),
    ):
        if count:
            dropped_counts[f"{category}, listed in {file_name}"] = count
            error_files.append(file_name)
    print_summary(metadata[SPLITS_KEY], dropped_counts, metadata["corrected"])
    print(
        escape_unprintable(f"Wrote {output_path}. Check the drawings in its subdirectory {SAMPLES_DIRECTORY}")
    )
    return error_files


def _print_first_errors(path: Path) -> None:
    with path.open(encoding="utf-8") as lines:
        sys.stderr.writelines(itertools.islice(lines, _MAX_PRINTED_ERRORS))
