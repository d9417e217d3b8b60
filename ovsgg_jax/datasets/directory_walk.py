"""Recursive directory listing in a stable order, through symbolic links and without hidden entries."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple


class DirectoryListing(NamedTuple):
    """The sorted, non-hidden entries of one directory."""

    path: Path
    resolved_path: Path
    subdirectory_names: list[str]  # Remove names in place to skip those directories, as with `os.walk`.
    file_names: list[str]
    is_empty: bool  # True only if it has no hidden entries either.


def walk_directory(
    root: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[DirectoryListing]:
    """Yields `root` and each directory under it once, top-down.

    Args:
        root: The directory to list.
        on_error: Called with the error of each directory that cannot be listed. The walk continues.
    """
    visited_paths = set()
    for directory, subdirectory_names, file_names in os.walk(root, onerror=on_error, followlinks=True):
        resolved_path = Path(directory).resolve()
        if resolved_path in visited_paths:  # Symbolic links can form a cycle.
            subdirectory_names.clear()
            continue
        visited_paths.add(resolved_path)
        is_empty = not subdirectory_names and not file_names
        subdirectory_names[:] = _sort_visible_names(subdirectory_names)
        yield DirectoryListing(
            Path(directory), resolved_path, subdirectory_names, _sort_visible_names(file_names), is_empty
        )


def _sort_visible_names(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))
