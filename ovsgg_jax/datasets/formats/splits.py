"""Assigns annotation files to the train, validation and test splits."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ovsgg_jax.datasets.formats.source import SPLIT_ALIASES, FileIndex
from ovsgg_jax.datasets.reader import SPLIT_NAMES
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph


def group_dataset_files(files: FileIndex, paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Groups annotation files by split. Each file describes many images.

    A file's split comes from a command-line prefix such as `test=`, or else from a word in its name, or else
    from its directory name. The default is `train`. If only one file was passed, its directory is ignored.

    Args:
        files: The index that contains `paths`.
        paths: The annotation files.

    Raises:
        InputError: If `files.requires_splits` is set, and the split of one of several files is unknown.
    """
    split_paths: dict[str, list[Path]] = {split: [] for split in SPLIT_NAMES}
    for path in paths:
        # A file that is passed both with and without a prefix can be in two splits.
        for split in {
            split or _infer_split(files, path, len(paths)) for split in files.list_declared_splits(path)
        }:
            split_paths[split].append(path)
    return {split: group for split, group in split_paths.items() if group}


def group_image_files(files: FileIndex, paths: Sequence[Path]) -> dict[str, list[Path]]:
    """As `group_dataset_files`, for `paths` that each describe one image. File names are ignored.

    If no path has a split, all are `train`.
    """
    splits = [files.get_declared_split(path) or files.get_directory_split(path) for path in paths]
    if files.requires_splits and any(splits) and None in splits:
        raise _build_split_error(paths[splits.index(None)].parent)
    split_paths: dict[str, list[Path]] = {split: [] for split in SPLIT_NAMES}
    for path, split in zip(paths, splits, strict=True):
        split_paths[split or "train"].append(path)
    return {split: group for split, group in split_paths.items() if group}


def chain_files(
    split_paths: dict[str, list[Path]], read_file: Callable[[Path], Iterable[SceneGraph]]
) -> dict[str, Iterator[SceneGraph]]:
    """Returns the graphs of each split in `split_paths`. `read_file` is called lazily on each path."""
    return {
        split: itertools.chain.from_iterable(map(read_file, paths)) for split, paths in split_paths.items()
    }


def _infer_split(files: FileIndex, path: Path, file_count: int) -> str:
    """Returns the split of `path`, which has no prefix and is one of `file_count` annotation files."""
    words = re.findall("[a-z]+", path.stem.lower())
    splits = {SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES}
    if len(splits) != 1 and (declared_split := files.get_declared_split(path)):
        return declared_split
    if not splits and files.explicit_files != [path]:
        splits = set(filter(None, [files.get_directory_split(path)]))
    if files.requires_splits and (len(splits) > 1 or (not splits and file_count > 1)):
        raise _build_split_error(path)
    return splits.pop() if len(splits) == 1 else "train"


def _build_split_error(path: Path) -> InputError:
    return InputError(
        f"{path}: cannot infer the split from its name; write train={path}, validation= or test="
    )
