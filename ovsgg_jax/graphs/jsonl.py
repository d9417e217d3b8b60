"""Reads and writes graph files: JSON Lines with one image per line. See docs/reference/graph-format.md."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.format_detection import reject_other_format
from ovsgg_jax.graphs.image_identity import resolve_image_path
from ovsgg_jax.graphs.scene_graph import SceneGraph
from ovsgg_jax.graphs.schema import SCHEMA, RecordFields, build_graph, parse_fields
from ovsgg_jax.graphs.validation import ValidationLog, check_graph, skip_invalid, validate_graph

# With these options, an undecodable byte invalidates only its own line.
TEXT_OPTIONS: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}
_IGNORED_CHARACTERS = " \t\r\n\ufeff"
_RECORD_BOUNDARY = re.compile("}[ \ufeff]*{")


class GraphRecord(NamedTuple):
    """The JSON text of one graph. Its errors start with `location`, as in 'test.jsonl, line 3'."""

    text: str
    directory: Path
    location: str

    def parse_fields(self) -> RecordFields:
        """Returns the unvalidated fields, with an absolute `image`. This is faster than `to_graph`."""
        try:
            fields = parse_fields(self.text)
        except InputError as error:
            raise InputError(f"{self.location}: {error}") from None
        if isinstance(image := fields.get("image"), str):
            if "\0" in image:
                raise InputError(f"{self.location}: image: a path cannot contain a null character")
            fields["image"] = resolve_image_path(image, self.directory) if image else None
        return fields

    def to_graph(self, log: ValidationLog | None = None, fields: RecordFields | None = None) -> SceneGraph:
        """Parses and validates the record.

        Args:
            log: If set, boxes outside the image are dropped and counted in it. Otherwise they are retained.
            fields: The result of `parse_fields`, if the caller already has it.

        Raises:
            InputError: If the record is invalid.
        """
        fields = self.parse_fields() if fields is None else fields
        try:
            graph = build_graph(fields)
            if log is not None:
                return validate_graph(graph, log.dropped)
            check_graph(graph)
        except InputError as error:
            raise InputError(f"{self.location}: {error}") from None
        return graph


def read_graphs(path: str | Path, log: ValidationLog | None = None) -> Iterator[SceneGraph]:
    """Yields a file's graphs one at a time, each with an absolute `image` path.

    Args:
        path: The graph file.
        log: If set, invalid records are skipped and logged, and boxes outside the image are dropped and
            counted. Commands pass one for every user-supplied file. If None, nothing is dropped: the first
            invalid record raises InputError, and every box is retained.

    Raises:
        InputError: Even with a log, if the file has records and none is valid.
    """
    return parse_records(read_records(path), log)


def read_records(path: str | Path) -> Iterator[GraphRecord]:
    """Yields the unparsed records of the graph file at `path`.

    Raises:
        InputError: If the file is in another format. The message has the command that converts it.
    """
    path = Path(path)
    reject_other_format(path)
    with path.open(**TEXT_OPTIONS) as lines:
        yield from split_records(lines, path.parent.resolve(), name=str(path))


def split_records(lines: Iterable[str], directory: Path, name: str) -> Iterator[GraphRecord]:
    """Yields the unparsed records of an open graph file.

    Args:
        lines: The file's lines.
        directory: The file's resolved directory, which relative image paths start from.
        name: The file's name in error messages.

    Raises:
        InputError: If the file is indented JSON instead of JSON Lines.
    """
    is_first = True
    for line_number, line in enumerate(lines, start=1):
        if not (text := line.strip(_IGNORED_CHARACTERS)):
            continue
        if is_first and text in ("[", "{"):
            raise InputError(
                f"{name}: JSON over several lines. A graph file contains one JSON object per line."
            )
        is_first = False
        for record_text in _split_concatenated_records(text):
            yield GraphRecord(record_text, directory, f"{name}, line {line_number}")


def parse_records(records: Iterable[GraphRecord], log: ValidationLog | None) -> Iterator[SceneGraph]:
    """Parses and validates the `records` of one file. `log` is as in `read_graphs`."""
    return skip_invalid(records, lambda record: record.to_graph(log), log)


def write_graphs(path: str | Path, graphs: Iterable[SceneGraph]) -> None:
    """Writes `graphs` to `path`. Each line is flushed, so an interrupted run retains its finished graphs."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for line in format_graph_lines(graphs, path.parent.resolve()):
            print(line, file=file, flush=True)


def parse_graph_line(line: str, directory: Path, location: str) -> SceneGraph:
    """Parses `line` of a graph file in the resolved `directory`, dropping no box. Errors name `location`."""
    return GraphRecord(line.strip(_IGNORED_CHARACTERS), directory, location).to_graph()


def format_graph_line(graph: SceneGraph, directory: Path, **extra_fields: Any) -> str:
    """Returns `graph` as a line of a graph file in the resolved `directory`. Readers skip `extra_fields`."""
    return _serialize_graph(graph, lambda path: relativize_path(path, directory), extra_fields)


def format_graph_lines(graphs: Iterable[SceneGraph], directory: Path) -> Iterator[str]:
    """Yields the `format_graph_line` of each of `graphs`, for the resolved `directory`."""
    get_path = make_path_relativizer(directory)
    return (_serialize_graph(graph, get_path, {}) for graph in graphs)


def relativize_path(path: str | Path, directory: Path) -> str:
    """Returns `path` in the form that is written to a graph file in the resolved `directory`.

    A path inside `directory` is relative, so that the directory can be moved. Any other is absolute.
    """
    path = Path(path).parent.resolve() / Path(path).name
    return (path.relative_to(directory) if path.is_relative_to(directory) else path).as_posix()


def make_path_relativizer(directory: Path) -> Callable[[str | Path], str]:
    """Returns `relativize_path` for the resolved `directory`, with each parent directory resolved once.

    Resolving the parent of every file would dominate the path handling time of a large run.
    """

    @functools.cache
    def get_prefix(parent: str) -> str:
        return relativize_path(Path(parent, "_"), directory).removesuffix("_")

    def get_cached_path(path: str | Path) -> str:
        parent, name = os.path.split(path)
        return get_prefix(parent) + name

    return get_cached_path


def _split_concatenated_records(text: str) -> Iterator[str]:
    """Yields the records of a line. It has several if files without a final line break were concatenated."""
    start = 0
    while _RECORD_BOUNDARY.search(text, start):
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            break
        if (boundary := _RECORD_BOUNDARY.match(text, end - 1)) is None:
            break
        yield text[start:end]
        start = boundary.end() - 1
    yield text[start:]


def _serialize_graph(graph: SceneGraph, get_path: Callable[[str], str], extra_fields: dict[str, Any]) -> str:
    if graph.image is not None:
        graph = replace(graph, image=get_path(graph.image))
    fields = SCHEMA.dump_python(
        graph,
        exclude=None if graph.captions else {"captions"},
        exclude_none=True,
        warnings=False,
        fallback=lambda array: array.tolist(),  # Boxes and scores are often NumPy values.
    )
    return json.dumps(fields | extra_fields, ensure_ascii=False)
