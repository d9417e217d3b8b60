"""The arguments that the writers of all formats take, and the helpers that they share."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from ovsgg_jax.graphs import Names, SceneGraph

type Outputs = Mapping[Path, Iterable[SceneGraph]]
"""The graphs to write to each path. There is one path per split, and all are in one directory."""

_FIELD_COUNTERS: Mapping[str, Callable[[SceneGraph], int]] = {
    "captions": lambda graph: len(graph.captions),
    "masks": lambda graph: sum(node.mask is not None for node in graph.objects),
    "object ids": lambda graph: sum(node.id is not None for node in graph.objects),
    "track ids": lambda graph: sum(node.track_id is not None for node in graph.objects),
    "object scores": lambda graph: sum(node.score is not None for node in graph.objects),
    "relation scores": lambda graph: sum(edge.score is not None for edge in graph.relations),
    "frame numbers": lambda graph: graph.frame is not None,
    "timestamps": lambda graph: graph.timestamp is not None,
}


@dataclass(frozen=True)
class WriterContext:
    """The options of a conversion, and its counts.

    Attributes:
        directory: The resolved directory that the output files are moved to when they are complete.
        image_root: The resolved directory that image paths are written relative to, if the user set one.
        objects: Class names to list first in the output's vocabulary, whether or not they occur.
        predicates: The same for predicates.
        dropped: Counts the values that the output format cannot store, by description.
    """

    directory: Path
    image_root: Path | None = None
    objects: Names = ()
    predicates: Names = ()
    dropped: Counter[str] = field(default_factory=Counter)

    def count_dropped(self, graph: SceneGraph, *field_names: str) -> None:
        """Adds to `dropped` the values of `graph` in the unsupported `field_names`, such as "masks"."""
        for name in field_names:
            self.dropped[f"{name}, which the output format does not store"] += _FIELD_COUNTERS[name](graph)


class JsonArrayWriter:
    """Streams the items of a JSON array to `file`, one per line. `close_array` writes the closing bracket."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._separator = file, "\n"
        file.write("[")

    def write_item(self, item: Any) -> None:
        """Appends `item`. The text is ASCII, because many consumers open JSON in the locale's encoding."""
        self._file.write(self._separator + json.dumps(item))
        self._separator = ",\n"

    def close_array(self) -> None:
        """Ends the array."""
        self._file.write("\n]")


class IdAllocator:
    """Assigns the unique integer ids that COCO and Visual Genome require."""

    def __init__(self) -> None:
        self._last_generated_id = 0
        self._retained_ids: set[int] = set()

    def allocate_id(self, preferred_id: int | str | None = None) -> int:
        """Returns `preferred_id` if it is an unused integer, and otherwise the lowest unused positive one."""
        if (
            isinstance(preferred_id, int)
            and preferred_id not in self._retained_ids
            and not 0 < preferred_id <= self._last_generated_id
        ):
            self._retained_ids.add(preferred_id)
            return preferred_id
        self._last_generated_id += 1
        while self._last_generated_id in self._retained_ids:
            self._last_generated_id += 1
        return self._last_generated_id


def omit_none(**fields: Any) -> dict[str, Any]:
    """Returns the `fields` that are not None."""
    return {key: value for key, value in fields.items() if value is not None}
