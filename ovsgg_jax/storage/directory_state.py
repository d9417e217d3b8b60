"""Distinguishes a deleted input file from one on a drive that is not mounted."""

import dataclasses
import os
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Self


@dataclasses.dataclass
class DirectoryState:
    """A snapshot of a run's input directories. The field names are keys of graphs.settings.json.

    Attributes:
        inodes: The inode number of each directory, by resolved path.
        mount_points: The resolved paths of the directories that were mount points.
    """

    inodes: dict[str, int] = dataclasses.field(default_factory=dict)
    mount_points: list[str] = dataclasses.field(default_factory=list)

    def add_directory(self, directory: Path) -> None:
        """Records the state of `directory`, a resolved path."""
        if str(directory) in self.inodes:
            return
        self.inodes[str(directory)] = directory.stat().st_ino
        if os.path.ismount(directory):
            self.mount_points.append(str(directory))

    def merge_previous_state(self, previous: Self) -> Self:
        """Returns the union of both states.

        Entries of `previous` take precedence, because unmounting a drive exposes another directory at the
        same path.
        """
        mount_points = sorted({*self.mount_points, *previous.mount_points})
        return type(self)(self.inodes | previous.inodes, mount_points)

    def is_same_directory(self, path_a: Path, path_b: Path) -> bool:
        """Returns whether `path_a` and `path_b` were recorded with the same inode, as after a rename.

        Mount points never match, because the roots of different drives can have the same inode number.
        """
        inode = None if str(path_a) in self.mount_points else self.inodes.get(str(path_a))
        return inode is not None and inode == self.inodes.get(str(path_b))

    def is_deleted(
        self, file: Path, input_paths: Iterable[Path], searched_directories: Container[str]
    ) -> bool:
        """Returns whether `file` is missing although its storage is available. Ambiguous cases give False.

        Args:
            file: The resolved path of an earlier input.
            input_paths: Resolved command-line inputs. A missing subdirectory of an input counts as deleted,
                but a missing input itself could be on an unmounted drive.
            searched_directories: The directories that contain the inputs of the current run.
        """
        if any(file.is_relative_to(path) and not os.path.ismount(path) for path in self.mount_points):
            return False
        try:
            ancestor = next(path for path in (file, *file.parents) if _has_directory_entry(path))
            if ancestor == file or not ancestor.exists():  # `file` exists, or a symlink in it is broken.
                return False
            if ancestor != file.parent and not any(map(ancestor.is_relative_to, input_paths)):
                return False
            if ancestor.stat().st_ino == self.inodes.get(str(ancestor)):
                return True
            # The inode has changed: this is an empty mount point, another drive, or a recreated directory.
            return str(ancestor) in searched_directories and _has_children(ancestor)
        except OSError:
            return False


def _has_directory_entry(path: Path) -> bool:
    """Unlike `Path.exists`, this raises OSError if the storage fails or denies access."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _has_children(directory: Path) -> bool:
    with os.scandir(directory) as entries:
        return next(entries, None) is not None
