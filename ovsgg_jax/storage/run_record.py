"""graphs.settings.json: the settings and inputs that produced a result directory.

A graph file is a JSON Lines file of scene graphs, which can be an input in place of images.
"""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter

from ovsgg_jax.storage.directory_state import DirectoryState
from ovsgg_jax.storage.files import write_file_atomically
from ovsgg_jax.storage.hashing import hash_file, hash_values

SETTINGS_FILE = "graphs.settings.json"
GRAPH_FILES_KEY = "graph files"  # the setting that lists the paths of the input graph files


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """The content of graphs.settings.json. Files of release 0.1.0 have only the first two fields.

    Attributes:
        settings: Everything that determines a result, apart from the image. Error messages show the keys.
        inputs: The resolved command-line inputs.
        settings_hash: The hash in each result line, stored under the key "mark". It is not recomputed, so it
            remains valid after the input graph files move.
        location: The resolved path of the result directory when the record was saved.
        graph_file_hashes: The content hash of each file in `settings[GRAPH_FILES_KEY]`.
        directories: The inode numbers and mount points of the input directories.
    """

    settings: dict[str, Any]
    inputs: list[str]
    settings_hash: Annotated[str | None, Field(alias="mark")] = None
    location: str | None = None
    graph_file_hashes: list[str | None] | None = None
    directories: DirectoryState = dataclasses.field(default_factory=DirectoryState)

    @classmethod
    def create(
        cls,
        settings: Mapping[str, Any],
        inputs: Iterable[Path] = (),
        directories: DirectoryState | None = None,
    ) -> Self:
        """Returns the record of a new run with these `settings`, `inputs` and input `directories`."""
        return cls(
            settings=json.loads(json.dumps(settings)),  # Tuples become lists, as in a loaded record.
            inputs=[str(path.resolve()) for path in inputs],
            graph_file_hashes=list(map(hash_file, settings.get(GRAPH_FILES_KEY, ()))),
            directories=directories or DirectoryState(),
        )

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Returns the record in `directory`, or None if it is missing or invalid."""
        try:
            return TypeAdapter(cls).validate_python(json.loads((directory / SETTINGS_FILE).read_bytes()))
        except (OSError, ValueError):
            return None

    def save(self, directory: Path) -> None:
        """Writes the record to `directory`."""
        location = str(directory.resolve())
        record = dataclasses.replace(self, settings_hash=self.get_settings_hash(), location=location)
        content = TypeAdapter(type(self)).dump_python(record, by_alias=True)
        with write_file_atomically(directory / SETTINGS_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(content, indent=1), "utf-8")

    def get_settings_hash(self) -> str:
        """Returns the hash that identifies these settings in each result line."""
        return self.settings_hash or hash_values(sorted(self.settings.items()))

    def describe_changes(self, previous: Self) -> list[str]:
        """Describes each setting that differs from `previous`. Moving a graph file is not a change."""
        old_settings, new_settings = previous.settings, self.settings
        changed_keys = [
            key for key in new_settings | old_settings if old_settings.get(key) != new_settings.get(key)
        ]
        if GRAPH_FILES_KEY in changed_keys and self._has_same_graph_files(previous):
            changed_keys.remove(GRAPH_FILES_KEY)
        return [_describe_change(key, old_settings.get(key), new_settings.get(key)) for key in changed_keys]

    def includes_inputs(self, previous: Self, directory: Path) -> bool:
        """Returns whether this run has all the inputs of `previous`, the record in `directory`.

        Additional inputs are allowed, so that `*.jpg` resumes after images are added.
        """
        return set(self._get_previous_inputs(previous, directory)) <= set(self.inputs)

    def resume_from(self, previous: Self, directory: Path) -> Self:
        """Returns the record of a run that resumes `previous`, the record in `directory`."""
        return dataclasses.replace(
            self,
            inputs=sorted({*self.inputs, *self._get_previous_inputs(previous, directory)}),
            settings_hash=previous.get_settings_hash(),
            directories=self.directories.merge_previous_state(previous.directories),
        )

    def _get_previous_inputs(self, previous: Self, directory: Path) -> list[str]:
        """Returns `previous.inputs`, with new paths for those that moved together with `directory`."""
        if previous.location is None:
            return previous.inputs
        root, current_inputs = directory.resolve(), set(self.inputs)
        paths = []
        for old_path in previous.inputs:
            new_path = os.path.normpath(root / os.path.relpath(old_path, previous.location))
            paths.append(new_path if new_path in current_inputs else old_path)
        return paths

    def _has_same_graph_files(self, previous: Self) -> bool:
        new_hashes = self.graph_file_hashes or []
        if previous.graph_file_hashes is not None:
            return sorted(previous.graph_file_hashes, key=str) == sorted(new_hashes, key=str)
        # Without recorded hashes, a file that no longer exists can only be compared by name.
        old_files, new_files = (record.settings.get(GRAPH_FILES_KEY, []) for record in (previous, self))
        return len(old_files) == len(new_files) and all(
            Path(old_file).name == Path(new_file).name and hash_file(old_file) in (None, new_hash)
            for old_file, new_file, new_hash in zip(old_files, new_files, new_hashes, strict=True)
        )


def _describe_change(key: str, old: Any, new: Any) -> str:
    if isinstance(new, list):
        return f"{key} changed"
    return f"{key} was {'unset' if old is None else old}, and is now {'unset' if new is None else new}"
