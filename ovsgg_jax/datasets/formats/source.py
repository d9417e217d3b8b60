"""The result type of the format readers, and the index in which they look up files and images.

A source (SOURCE in messages) is a file or directory on the command line. A prefix such as `test=` declares
its split. An explicit file is itself a source, and a discovered file was found in a source directory.
"""

import filecmp
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from ovsgg_jax.datasets.directory_walk import walk_directory
from ovsgg_jax.datasets.photos import SUFFIXES
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, ValidationLog
from ovsgg_jax.graphs.image_identity import PathCanonicalizer

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class SourceDataset:
    """A dataset in its original format, read lazily.

    `dropped`, `corrected` and `log` are filled while `splits` is iterated.

    Attributes:
        name: The dataset's name in reports.
        splits: The graphs of each split, by its name in `reader.SPLIT_NAMES`.
        dropped: Counts of dropped annotations and images, by description.
        corrected: Counts of corrected values, by description.
        split_notes: Text that every report on a split must include.
        warnings: Messages to show before the dataset is written.
        log: The invalid records, and the boxes outside their images.
        ids_are_row_numbers: Whether the training ids are only sequential record numbers, not image ids.
    """

    name: str
    splits: Mapping[str, Iterable[SceneGraph]]
    dropped: Counter[str] = field(default_factory=Counter)
    corrected: Counter[str] = field(default_factory=Counter)
    split_notes: dict[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    log: ValidationLog = field(default_factory=ValidationLog)
    ids_are_row_numbers: bool = False


class FileIndex:
    """Looks up annotation files and images by file name, because archives unpack to varying layouts.

    Args:
        paths: Files, and directories to search recursively. Each may have a prefix such as `test=`.
        requires_images: Whether the caller needs the images. A conversion does not.
        requires_splits: Whether the caller separates the splits, so that an unknown split is an error.

    Attributes:
        explicit_files: The files in `paths`, except images.
        directories: The absolute paths of the directories in `paths`.

    Raises:
        InputError: If one of `paths` does not exist.
    """

    def __init__(
        self, paths: Sequence[str], *, requires_images: bool = True, requires_splits: bool = True
    ) -> None:
        self.requires_images, self.requires_splits = requires_images, requires_splits
        self.explicit_files: list[Path] = []
        self.directories: list[Path] = []
        self._description = ", ".join(paths)
        self._images_by_stem: dict[str, list[str]] = {}
        self._image_directory_names: set[str] = set()
        self._discovered_files: list[Path] = []
        self._declared_splits: dict[Path, str] = {}
        self._splits_by_explicit_file: dict[Path, list[str | None]] = {}
        for argument in paths:
            prefix, _, remainder = argument.partition("=")
            has_prefix = prefix in SPLIT_ALIASES and remainder
            path = Path(remainder if has_prefix else argument).expanduser()
            if (
                has_prefix
                and self._declared_splits.setdefault(path.absolute(), SPLIT_ALIASES[prefix])
                != SPLIT_ALIASES[prefix]
            ):
                raise InputError(f"{path} is specified for two splits")
            if path.is_dir():
                self._add_directory(path.absolute())
            elif path.is_file():
                self._add_file(path, self.explicit_files)
                split = SPLIT_ALIASES[prefix] if has_prefix else None
                self._splits_by_explicit_file.setdefault(path.absolute(), []).append(split)
            else:
                raise InputError(
                    f"{path}: {'not a regular file' if path.exists() else 'no such file or directory'}"
                )

    def get_declared_split(self, path: Path) -> str | None:
        """Returns the declared split of `path` or of its nearest parent that has one, or else None."""
        if not self._declared_splits:
            return None
        path = path.absolute()
        return next(filter(None, map(self._declared_splits.get, (path, *path.parents))), None)

    def list_declared_splits(self, path: Path) -> list[str | None]:
        """Returns the declared split, or None, for each time that the file `path` was passed as a source.

        For a file that was found in a directory, the only item is that of `get_declared_split`.
        """
        return self._splits_by_explicit_file.get(path.absolute()) or [self.get_declared_split(path)]

    def get_directory_split(self, path: Path) -> str | None:
        """Infers the split of `path` from a directory name, such as `val2017`, within its source."""
        path = path.absolute()
        root_lengths = (
            len(root.parts) for root in self.directories if path.parts[: len(root.parts)] == root.parts
        )
        for name in reversed(path.parts[min(root_lengths, default=len(path.parts)) - 1 : -1]):
            if split := SPLIT_ALIASES.get(re.sub(r"[-_]?\d+$", "", name.lower())):
                return split
        return None

    def list_discovered_files(self, *suffixes: str) -> list[Path]:
        """Returns the files in the source directories that have one of the lower-case `suffixes`."""
        return list(dict.fromkeys(file for file in self._discovered_files if file.suffix.lower() in suffixes))

    def require_files(self, *suffixes: str, excluded_names: Sequence[str] = ()) -> list[Path]:
        """Returns the files that were passed explicitly, or else those with one of `suffixes`.

        Raises:
            InputError: If there is no such file whose name is not in `excluded_names`.
        """
        for files in (dict.fromkeys(self.explicit_files), self.list_discovered_files(*suffixes)):
            if paths := [file for file in files if file.name not in excluded_names]:
                return paths
        raise InputError(
            f"no {suffixes[0]} file in {self._description}; add one, or its directory, as a SOURCE"
        )

    def list_images(self) -> list[Path]:
        """Returns all images, sorted by path."""
        return list(map(Path, sorted({path for paths in self._images_by_stem.values() for path in paths})))

    def find_file(self, *patterns: str) -> Path | None:
        """Returns the file that matches the earliest of the glob `patterns`, or None.

        A file that was passed explicitly takes precedence over those in directories.

        Raises:
            InputError: If several files match that pattern.
        """
        for files in (self.explicit_files, self._discovered_files):
            for pattern in patterns:
                matches = sorted(
                    {file.resolve(): file for file in files if fnmatchcase(file.name, pattern)}.values()
                )
                if len(matches) > 1:
                    raise InputError(
                        f"found both {matches[0]} and {matches[1]}; pass the one to use as a SOURCE"
                    )
                if matches:
                    return matches[0]
        return None

    def require_file(self, *patterns: str) -> Path:
        """As `find_file`, but raises InputError if no file matches `patterns`."""
        if (path := self.find_file(*patterns)) is None:
            raise InputError(
                f"no {' or '.join(patterns)} in {self._description}; add it, or its directory, as a SOURCE"
            )
        return path

    def find_files(self, **patterns: Sequence[str]) -> dict[str, Path]:
        """Calls `find_file` for each key of `patterns`. Returns the matches, or raises InputError if none."""
        self.require_file(*(pattern for group in patterns.values() for pattern in group))
        return {key: path for key, group in patterns.items() if (path := self.find_file(*group))}

    def find_image(self, name: str) -> str:
        """As `match_image`, but returns `name` itself if there is no such image.

        Raises:
            InputError: Also if `requires_images` is set and the index has no images.
        """
        if self.requires_images and not self._images_by_stem:
            raise InputError(f"no images in {self._description}; add their directory as a SOURCE")
        return self.match_image(name) or PathCanonicalizer.normalize_path(name)

    def match_image(self, name: str) -> str | None:
        """Returns the path of the image `name`, with any suffix, or None.

        Raises:
            InputError: If several images of this name differ in content.
        """
        name = PathCanonicalizer.normalize_path(name)
        stem = Path(name).stem if name.lower().endswith(SUFFIXES) else Path(name).name
        paths = self._images_by_stem.get(stem, [])
        if (directory_name := Path(name).parent.name) in self._image_directory_names:
            # If day1/1.jpg is missing, day2/1.jpg must not be used instead.
            paths = [path for path in paths if Path(path).parent.name == directory_name]
        if len(paths) > 1:
            paths = [path for path in paths if Path(path).stat().st_size] or paths
            matches = [path for path in paths if PathCanonicalizer.normalize_path(path).endswith(f"/{name}")]
            paths = matches or paths
            check_identical_images(name, paths)
        return paths[0] if paths else None

    def _add_directory(self, root: Path) -> None:
        self.directories.append(root)
        for listing in walk_directory(root):
            names = listing.subdirectory_names
            names[:] = [name for name in names if not name.startswith("__MACOSX")]
            for name in listing.file_names:
                self._add_file(listing.path / name, self._discovered_files)

    def _add_file(self, file: Path, annotation_files: list[Path]) -> None:
        if file.suffix.lower() in SUFFIXES:
            self._image_directory_names.add(file.parent.name)
            self._images_by_stem.setdefault(PathCanonicalizer.normalize_path(file.stem), []).append(
                str(file.absolute())
            )
        else:
            annotation_files.append(file)


def check_identical_images(name: str, paths: Sequence[str]) -> None:
    """Raises InputError if the files at `paths`, which all match the image `name`, differ in content."""
    for other_path in paths[1:]:
        if not filecmp.cmp(paths[0], other_path, shallow=False):
            raise InputError(
                f"{name} could be {paths[0]} or {other_path}; pass the directory of only one as a SOURCE"
            )
