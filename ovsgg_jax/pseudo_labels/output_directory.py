"""The output directory of `ovsgg captions`. Several hosts can share it, each with one shard of the images.

Shard K of N stores its intermediate results, and finally its labels, in parts/K-of-N. The last shard to
finish merges the labels of all shards.
"""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import filelock

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, read_graphs, write_graphs
from ovsgg_jax.pseudo_labels.name_counts import write_name_counts
from ovsgg_jax.storage.files import check_output_path, write_file_atomically

LABELS_FILE = "graphs.jsonl"
OBJECTS_FILE = "objects.csv"
PREDICATES_FILE = "predicates.csv"
SAMPLES_DIRECTORY = "samples"
_SHARDS_DIRECTORY = "parts"  # the stored name, which existing output directories use
_SAMPLE_COUNT = 20


class Shard(NamedTuple):
    """The subset of the images that `--part K/N` selects."""

    number: int  # K, starting at 1
    shard_count: int  # N

    @classmethod
    def parse_option(cls, text: str) -> Self:
        """Parses `text` of the form "K/N". Raises InputError if it is invalid."""
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"--part must be K/N with K from 1 to N, such as 2/8, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def get_slice(self, image_count: int) -> slice:
        """Returns the indices of this shard among `image_count` images."""
        start = image_count * (self.number - 1) // self.shard_count
        return slice(start, image_count * self.number // self.shard_count)


class LabelStatistics(NamedTuple):
    """The number of labeled images, and the frequency of each class in their labels."""

    image_count: int
    object_counts: Counter[str]
    predicate_counts: Counter[str]


class LabelDirectory:
    """One shard's view of the output directory.

    Args:
        path: The output directory.
        shard: The shard that this process labels.

    Attributes:
        shard_directory: The subdirectory for this shard's `ResultStore` and labels.

    Raises:
        InputError: If `path` is neither absent, empty, nor an earlier output of `ovsgg captions`.
    """

    def __init__(self, path: Path, shard: Shard) -> None:
        self.path = check_output_path(
            path,
            is_directory=True,
            is_replaceable=lambda directory: (directory / _SHARDS_DIRECTORY).is_dir(),
            description="an output directory of `ovsgg captions`",
        )
        self.labels_file = self.path / LABELS_FILE
        self._shard = shard
        self.shard_directory = self._get_shard_directory(shard.number)
        self._lock = filelock.FileLock(self.path / _SHARDS_DIRECTORY / ".lock")

    def write_shard_labels(self, graphs: Iterable[SceneGraph], run_hash: str) -> list[int]:
        """Stores the labels of this shard.

        Args:
            graphs: The pseudo labels.
            run_hash: A hash of the captions and settings. Only shards with equal hashes are merged.

        Returns:
            The numbers of the shards that have no labels yet.
        """
        shard_files = self._get_shard_files(run_hash)
        with write_file_atomically(shard_files[self._shard.number - 1]) as temporary_path:
            write_graphs(temporary_path, graphs)
        for stale_file in set(self.shard_directory.glob("labels-*.jsonl")) - set(shard_files):
            stale_file.unlink()
        with self._lock:
            pending_shards = [number for number, file in enumerate(shard_files, start=1) if not file.exists()]
            if pending_shards:  # The merged labels of an earlier run could be mistaken for those of this one.
                self.labels_file.unlink(missing_ok=True)
        return pending_shards

    def merge_shards(self, run_hash: str) -> LabelStatistics:
        """Writes the merged labels of all shards with `run_hash`, their class counts and sample drawings.

        Raises:
            InputError: If no shard has a label.
        """
        shard_files = self._get_shard_files(run_hash)
        if not any(file.stat().st_size for file in shard_files):
            raise InputError("no image was labeled; the counts above show why")
        image_count, object_counts, predicate_counts = 0, Counter[str](), Counter[str]()
        with self._lock:
            with write_file_atomically(self.labels_file) as temporary_path:
                write_graphs(temporary_path, (graph for file in shard_files for graph in read_graphs(file)))
            for graph in read_graphs(self.labels_file):
                image_count += 1
                object_counts.update(node.name for node in graph.objects)
                predicate_counts.update(relation.predicate for relation in graph.relations)
            write_name_counts(self.path / OBJECTS_FILE, object_counts)
            write_name_counts(self.path / PREDICATES_FILE, predicate_counts)
            self._draw_samples(image_count)
        return LabelStatistics(image_count, object_counts, predicate_counts)

    def _draw_samples(self, image_count: int) -> None:
        directory = self.path / SAMPLES_DIRECTORY
        directory.mkdir(exist_ok=True)
        for stale_file in directory.glob("label-*.jpg"):
            stale_file.unlink()
        sample_indices = {image_count * step // _SAMPLE_COUNT for step in range(_SAMPLE_COUNT)}
        for index, graph in enumerate(read_graphs(self.labels_file)):
            if index in sample_indices:
                graph.draw().save(directory / f"label-{index + 1}.jpg")

    def _get_shard_files(self, run_hash: str) -> list[Path]:
        numbers = range(1, self._shard.shard_count + 1)
        return [self._get_shard_directory(number) / f"labels-{run_hash}.jsonl" for number in numbers]

    def _get_shard_directory(self, number: int) -> Path:
        return self.path / _SHARDS_DIRECTORY / f"{number}-of-{self._shard.shard_count}"
