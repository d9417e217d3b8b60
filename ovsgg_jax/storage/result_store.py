"""The resumable result directory of `ovsgg predict` and of each `ovsgg captions` shard.

Each line of graphs.jsonl has a "source" key that identifies its input and settings. That file alone therefore
records which inputs are complete, regardless of when the process was killed.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.graphs.jsonl import format_graph_line, make_path_relativizer, parse_graph_line
from ovsgg_jax.storage.files import write_file_atomically
from ovsgg_jax.storage.hashing import hash_values
from ovsgg_jax.storage.run_record import SETTINGS_FILE, RunRecord

GRAPHS_FILE = "graphs.jsonl"
GALLERY_FILE = "graphs.html"  # a page that shows the results
DRAWINGS_DIRECTORY = "drawings"  # one image per result, with its graph drawn on it
_LOCK_FILE = ".graphs.lock"
# The JSON keys under a line's "source" for the `ResultKey` fields `file`, `fingerprint` and `settings_hash`.
_SERIALIZED_KEY_FIELDS = ("file", "stamp", "settings")


class InputItem(NamedTuple):
    """Identifies one input image.

    Attributes:
        file: The image, video or graph file that it comes from.
        fingerprint: A hash that changes when the input changes. The frames of a video share one.
        frame_index: The frame index, for a video frame.
        image: The `image` field of its graph.
        hash_content: Returns a hash that still identifies the input after a move, or None if unreadable.
    """

    file: Path
    fingerprint: str
    frame_index: int | None
    image: str | None
    hash_content: Callable[[], str | None]


class ResultKey(NamedTuple):
    """Identifies the input and the settings of a result. The frames of a video share one key."""

    file: str  # relative to the result directory if it is inside it, and absolute otherwise
    fingerprint: str
    settings_hash: str


class StoredResult(NamedTuple):
    """One line of graphs.jsonl."""

    graph: SceneGraph
    key: ResultKey
    content_hash: str | None = None  # from `InputItem.hash_content`; release 0.1.0 stored none
    explanation: str | None = None  # why the graph has no relations


class OutputConflictError(InputError):
    """The output directory is locked, or contains data that this run must not modify."""

    def __init__(self, cause: str, hint: str = "Choose another directory with --out.") -> None:
        super().__init__(f"{cause}. {hint}")


class ResultStore(contextlib.AbstractContextManager["ResultStore"]):
    """A directory of scene graphs that a later run with the same settings can resume.

    The directory is locked against other runs from construction until the `with` block ends.

    Args:
        directory: The result directory. It is created if necessary.
        record: The settings and inputs of the current run.

    Attributes:
        record: The record of the current run, merged with that of the run it resumes.
        may_have_moved: False if `directory` is new, or is known to be where the previous run wrote it.

    Raises:
        OutputConflictError: If `directory` is locked, or contains unrelated files of the same names or
            results of other settings.
    """

    def __init__(self, directory: Path, record: RunRecord) -> None:
        self.directory = directory
        self.graphs_file = directory / GRAPHS_FILE
        self.gallery_file = directory / GALLERY_FILE
        self.record = record
        self._root = directory.resolve()
        self._relativize_path = make_path_relativizer(self._root)
        self._settings_hash = record.get_settings_hash()
        self._frames_by_key: dict[ResultKey, set[int | None]] = {}

        previous = RunRecord.load(directory)
        self._check_directory(has_record=previous is not None)
        self._previous_root = previous.location if previous else None
        self.may_have_moved = previous is not None and previous.location != str(self._root)

        directory.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(directory / _LOCK_FILE)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise OutputConflictError(f"another run is writing to {directory}") from None
        try:
            self._load_or_initialize(previous)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *exception_info: object) -> None:
        self._lock.release()

    def __len__(self) -> int:
        return sum(map(len, self._frames_by_key.values()))

    def __contains__(self, item: InputItem) -> bool:
        return item.frame_index in self._frames_by_key.get(self.get_item_key(item), ())

    def __iter__(self) -> Iterator[StoredResult]:
        return (result for _, result in self._read_lines() if result)

    def append_result(
        self, item: InputItem, graph: SceneGraph, content_hash: str | None, explanation: str | None = None
    ) -> StoredResult:
        """Appends `graph`, the result for `item`. `StoredResult` describes the other parameters."""
        result = StoredResult(graph, self.get_item_key(item), content_hash, explanation)
        with self.graphs_file.open("ab") as file:
            file.write(self._serialize_result(result))
        self._index_result(result)
        return result

    def rewrite_results(self, update: Callable[[StoredResult], StoredResult | None]) -> None:
        """Replaces each result with `update(result)` and renames its drawing, or deletes both for None."""
        self._frames_by_key = {}
        with write_file_atomically(self.graphs_file) as temporary_path, temporary_path.open("wb") as file:
            for line, result in self._read_lines():
                if result is None:
                    continue
                if (updated := update(result)) is None:
                    self.get_drawing_path(result).unlink(missing_ok=True)
                    continue
                self._index_result(updated)
                if updated is result:
                    file.write(line.rstrip() + b"\n")
                    continue
                file.write(self._serialize_result(updated))
                with contextlib.suppress(FileNotFoundError):
                    self.get_drawing_path(result).replace(self.get_drawing_path(updated))

    def get_key(self, file: Path, fingerprint: str) -> ResultKey:
        """Returns the key that an up-to-date result of the input with this `file` and `fingerprint` has."""
        return ResultKey(self._relativize_path(file), fingerprint, self._settings_hash)

    def get_item_key(self, item: InputItem) -> ResultKey:
        """Returns the key that an up-to-date result of `item` has."""
        return self.get_key(item.file, item.fingerprint)

    def get_stored_keys(self) -> set[ResultKey]:
        """Returns the keys of all stored results."""
        return set(self._frames_by_key)

    def has_item_key(self, item: InputItem) -> bool:
        """Returns whether `item`, or any other frame of its video, has a result."""
        return self.get_item_key(item) in self._frames_by_key

    def count_graphs(self, keys: set[ResultKey]) -> int:
        """Returns the number of stored graphs that have one of `keys`."""
        return sum(len(self._frames_by_key[key]) for key in keys)

    def get_input_path(self, key: ResultKey) -> Path:
        """Returns the absolute path of the input file of `key`."""
        return self._root / key.file

    def get_drawing_path(self, result: StoredResult) -> Path:
        """Returns the path for the drawing of `result`. It differs for every input and settings hash."""
        graph = result.graph
        stem = re.sub(r"[^\w-]+", "_", Path(graph.image or result.key.file).stem)[:40]
        frame_suffix = "" if graph.frame is None else f"-{graph.frame:06}"
        return (
            self.directory / DRAWINGS_DIRECTORY / f"{stem}{frame_suffix}-{hash_values(*result.key)[:10]}.jpg"
        )

    def is_moved_directory(self, old: Path, new: Path) -> bool:
        """Returns whether the input directory `old` was renamed to `new`, or moved there with the results."""
        directories = self.record.directories
        return directories.is_same_directory(old, new) or (
            self._previous_root is not None
            and str(new) in directories.inodes
            and os.path.relpath(old, self._previous_root) == os.path.relpath(new, self._root)
        )

    def _check_directory(self, has_record: bool) -> None:
        if self.directory.exists() and not self.directory.is_dir():
            raise OutputConflictError(f"{self.directory} is a file")
        if not has_record:
            for path in (self.graphs_file, self.gallery_file, self.directory / SETTINGS_FILE):
                if path.exists():
                    raise OutputConflictError(f"{path} exists, and this command has no record of writing it")
        if self.graphs_file.exists() and any(map(self.graphs_file.samefile, self.record.inputs)):
            raise OutputConflictError(f"{self.graphs_file} is an input, so it cannot also be the output")

    def _load_or_initialize(self, previous: RunRecord | None) -> None:
        ends_with_newline = True
        if previous and has_stored_graphs(self.directory):
            if changes := self.record.describe_changes(previous):
                raise OutputConflictError(
                    f"{self.directory} contains results of other settings ({'; '.join(changes)})",
                    f"Choose another directory with --out, or delete its {GRAPHS_FILE}.",
                )
            self.record = self.record.resume_from(previous, self.directory)
            self._settings_hash = self.record.get_settings_hash()
            for line, result in self._read_lines():
                ends_with_newline = line.endswith(b"\n")
                if result:
                    self._index_result(result)
        else:
            self.gallery_file.unlink(missing_ok=True)
        self.record.save(self.directory)
        if not ends_with_newline:  # The previous run was killed while it wrote its last line.
            self.rewrite_results(lambda result: result)
        self.graphs_file.touch()

    def _index_result(self, result: StoredResult) -> None:
        self._frames_by_key.setdefault(result.key, set()).add(result.graph.frame)

    def _serialize_result(self, result: StoredResult) -> bytes:
        optional_fields = {"explanation": result.explanation, "content_hash": result.content_hash}
        extra_fields = {name: value for name, value in optional_fields.items() if value}
        source = dict(zip(_SERIALIZED_KEY_FIELDS, result.key, strict=True))
        return f"{format_graph_line(result.graph, self._root, **extra_fields, source=source)}\n".encode()

    def _read_lines(self) -> Iterator[tuple[bytes, StoredResult | None]]:
        """Yields each line with its result, which is None for a truncated last line."""
        with self.graphs_file.open("rb") as lines:
            for line_number, line in enumerate(lines, start=1):
                if not line.isspace():
                    yield line, self._parse_line(line, f"{self.graphs_file}, line {line_number}")

    def _parse_line(self, line: bytes, location: str) -> StoredResult | None:
        try:
            fields = json.loads(line)
        except ValueError:
            if not line.endswith(b"\n"):
                return None
            hint = "Delete that line, or choose another --out."
            raise OutputConflictError(f"{location} is corrupt", hint) from None
        with contextlib.suppress(KeyError, TypeError):
            key = ResultKey(*(fields["source"][name] for name in _SERIALIZED_KEY_FIELDS))
            if key.settings_hash == self._settings_hash:
                graph = parse_graph_line(line.decode("utf-8-sig"), self._root, location)
                return StoredResult(graph, key, fields.get("content_hash"), fields.get("explanation"))
        raise OutputConflictError(f"{location} was not written by this command with these settings")


def has_stored_graphs(directory: Path) -> bool:
    """Returns whether `directory` contains a non-empty graphs.jsonl."""
    file = directory / GRAPHS_FILE
    return file.exists() and file.stat().st_size > 0
