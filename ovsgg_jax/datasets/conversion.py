"""Converts annotations from one format to another, for `ovsgg convert-graphs`. It does not import JAX."""

import contextlib
import importlib
import itertools
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from ovsgg_jax.datasets.formats import FORMATS
from ovsgg_jax.datasets.formats.loading import open_source
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.writing import Outputs, WriterContext
from ovsgg_jax.datasets.images import check_image_size, read_image_header
from ovsgg_jax.datasets.reader import image_exists
from ovsgg_jax.datasets.summary import count_graph, print_summary
from ovsgg_jax.errors import InputError, escape_unprintable, prefix_errors
from ovsgg_jax.graphs import Names, SceneGraph, validate_graph
from ovsgg_jax.graphs.format_detection import detect_format, reject_other_format
from ovsgg_jax.graphs.validation import skip_invalid
from ovsgg_jax.storage.files import TEMPORARY_PREFIX, check_output_path

_LOGGER = logging.getLogger(__name__)


def convert_graphs(
    source_paths: Sequence[str],
    source_format: str,
    output_path: str,
    output_format: str = "graphs",
    *,
    image_root: str | None = None,
    objects: Names = (),
    predicates: Names = (),
) -> int:
    """Writes the graphs of a dataset in another format, and prints a summary and every skipped record.

    Args:
        source_paths: Annotation files, and directories to search for annotation files and images.
        source_format: A key of `FORMATS`.
        output_path: A new file, for all splits. Or, without a suffix, a directory for one file per split.
        output_format: A key of `FORMATS` that has a writer.
        image_root: The directory that image paths are written relative to.
        objects: Class names to list first in the output's vocabulary, whether or not they occur.
        predicates: The same for predicates.

    Returns:
        The exit status: 1 if any record was skipped, otherwise 0.

    Raises:
        InputError: If an argument is invalid, or a file has no valid record. Nothing is written then.
    """
    is_directory = not FORMATS[output_format].suffix or _is_directory_path(output_path, output_format)
    output = check_output_path(output_path, is_directory=is_directory).resolve()
    output_directory = output if is_directory else output.parent
    resolved_root = None if image_root is None else Path(image_root).expanduser().resolve()
    context = WriterContext(output_directory, resolved_root, objects, predicates)
    files = FileIndex(source_paths, requires_images=False, requires_splits=is_directory)
    with _suggest_source_format(files, source_format):
        source = open_source(source_format, files)
        checker = _GraphChecker(
            source, resolved_root or output_directory, skips_duplicate_images=not is_directory
        )
        splits = {split: graphs for split in source.splits if (graphs := checker.check_split(split))}
    if not splits:
        reasons = [
            *source.log.errors[:1],
            *(f"{count:,} {reason}" for reason, count in (+source.dropped).items()),
        ]
        raise InputError("; ".join(["the source contains no usable image", *reasons]))
    file_names = _write_splits(splits, output_format, None if is_directory else output.name, context)

    _report_conversion(source, checker, context)
    if len(splits) > 1 and not is_directory:
        _LOGGER.warning(
            "Warning: the file contains all splits. For one file per split, set --out to a directory"
        )
    displayed_directory = Path(output_path) if is_directory else Path(output_path).parent
    print(escape_unprintable("Wrote " + ", ".join(str(displayed_directory / name) for name in file_names)))
    return 1 if source.log.errors else 0


class _GraphChecker:
    """Validates graphs as `ovsgg prepare` does, but reads only image headers, and accepts a missing image.

    Args:
        source: Its log receives the invalid graphs.
        image_directory: The base of relative image paths, which a reader returns for missing images.
        skips_duplicate_images: Whether to drop an image that an earlier split contains.

    Attributes:
        split_counts: The counts of the valid graphs of each split.
        missing_images: The paths that do not exist.
        rotated_images: The images that have an EXIF rotation.
    """

    def __init__(self, source: SourceDataset, image_directory: Path, *, skips_duplicate_images: bool) -> None:
        self.split_counts: dict[str, Counter[str]] = {}
        self.missing_images: list[str] = []
        self.rotated_images: list[str] = []
        self._source, self._image_directory = source, image_directory
        self._skips_duplicate_images = skips_duplicate_images
        self._splits_by_image: dict[tuple[str, int | None], str] = {}

    def check_split(self, split: str) -> Iterator[SceneGraph] | None:
        """Returns the valid graphs of `split`, each with an absolute `image`, or None if there are none."""
        graphs = tqdm(self._source.splits[split], split, leave=False, unit="image", disable=None)
        valid_graphs = skip_invalid(graphs, self._check_graph, self._source.log)
        if (first_graph := next(valid_graphs, None)) is None:
            return None
        return self._count_graphs(split, itertools.chain([first_graph], valid_graphs))

    def _count_graphs(self, split: str, graphs: Iterator[SceneGraph]) -> Iterator[SceneGraph]:
        """Yields and counts the `graphs` of `split`, without duplicate images if those are skipped."""
        for graph in graphs:
            if (
                self._skips_duplicate_images
                and graph.image is not None
                and self._splits_by_image.setdefault((graph.image, graph.frame), split) != split
            ):
                self._source.dropped["images that another split also contains"] += 1
                continue
            counts = self.split_counts.setdefault(split, Counter(images=0, boxes=0, relations=0, captions=0))
            count_graph(graph, counts)
            yield graph

    def _check_graph(self, graph: SceneGraph) -> SceneGraph:
        if (image := graph.image) is not None:
            if not os.path.isabs(image):  # noqa: PTH117  (pathlib is several times slower)
                graph = replace(graph, image=(image := str(self._image_directory / image)))
            if not image_exists(image):
                self.missing_images.append(image)
            elif graph.frame is None and (header := read_image_header(image)):
                check_image_size(graph, *header.oriented_size)
                if header.is_rotated:
                    self.rotated_images.append(image)
        with prefix_errors(graph.image or f"the graph with the id {graph.id}"):
            return validate_graph(graph, self._source.log.dropped)


def _is_directory_path(output_path: str, output_format: str) -> bool:
    """Returns whether `output_path` names a directory.

    Raises:
        InputError: If it has the suffix of another format than `output_format`.
    """
    suffix = Path(output_path).suffix.lower()
    if not suffix or output_path.endswith("/") or Path(output_path).expanduser().is_dir():
        return True
    format_names = [name for name, entry in FORMATS.items() if entry.suffix == suffix]
    if suffix == ".xml" or (format_names and output_format not in format_names):
        hint = "".join(f", or add --to {name}" for name in format_names)
        raise InputError(
            f"--out {output_path}: --to {output_format} writes a {FORMATS[output_format].suffix} file. "
            f"Change the suffix{hint}"
        )
    return False


@contextlib.contextmanager
def _suggest_source_format(files: FileIndex, source_format: str) -> Iterator[None]:
    """Replaces an InputError with the correct command, if the only source file is in another format."""
    try:
        yield
    except InputError:
        if len(files.explicit_files) == 1 and detect_format(files.explicit_files[0]) != source_format:
            reject_other_format(files.explicit_files[0], expected=f"valid for --from {source_format}")
        raise


def _write_splits(
    splits: Mapping[str, Iterator[SceneGraph]],
    output_format: str,
    file_name: str | None,
    context: WriterContext,
) -> list[str]:
    """Writes all `splits` to `file_name`, or each to its own file if that is None. Returns the file names."""
    writer = importlib.import_module(f"ovsgg_jax.datasets.formats.{FORMATS[output_format].writer}")
    suffix = FORMATS[output_format].suffix
    # The output directory is created only once the files are complete.
    existing_directory = next(filter(Path.is_dir, (context.directory, *context.directory.parents)))
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=existing_directory) as temporary_directory:
        outputs: Outputs
        if file_name is None and (suffix or len(splits) > 1):
            outputs = {Path(temporary_directory, split + suffix): graphs for split, graphs in splits.items()}
        else:
            outputs = {Path(temporary_directory, file_name or ""): itertools.chain(*splits.values())}
        writer.write_files(outputs, context)
        return _move_files(Path(temporary_directory), context.directory)


def _move_files(source_directory: Path, output_directory: Path) -> list[str]:
    """Moves the entries of `source_directory` to `output_directory`, overwriting none. Returns the names."""
    names = sorted(path.name for path in source_directory.iterdir())
    for name in names:
        check_output_path(output_directory / name, is_directory=False)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (source_directory / name).rename(output_directory / name)
    return names


def _report_conversion(source: SourceDataset, checker: _GraphChecker, context: WriterContext) -> None:
    for message in source.log.errors:
        _LOGGER.warning("Skipped %s", escape_unprintable(message))
    invalid_counts = Counter({"invalid records": len(source.log.errors)})
    dropped_counts = source.dropped + source.log.dropped + context.dropped + invalid_counts
    print_summary(checker.split_counts, dropped_counts, +source.corrected)
    if not any(counts["boxes"] or counts["captions"] for counts in checker.split_counts.values()):
        _LOGGER.warning("Warning: no image has a box. Check the source and --from")
    for images, cause, hint in (
        (checker.missing_images, "were not found", "To find them, add their directory as a SOURCE"),
        (
            checker.rotated_images,
            "have an EXIF rotation",
            "Their boxes must refer to the image after rotation",
        ),
    ):
        if images:
            _LOGGER.warning(
                "Warning: %s images %s, such as %s. %s",
                f"{len(images):,}",
                cause,
                escape_unprintable(images[0]),
                hint,
            )
