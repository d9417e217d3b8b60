"""Atomic writes, overwrite checks and text decoding for local files."""

import contextlib
import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from ovsgg_jax.errors import InputError

TEMPORARY_PREFIX = ".saving-"
"""The prefix of uniquely named temporary files and directories, which a killed process leaves behind."""

_OUT_OF_SPACE_MESSAGES = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


@contextlib.contextmanager
def write_file_atomically(path: Path, *, is_concurrent: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the `with` block succeeds.

    Args:
        path: The destination. Missing parent directories are created.
        is_concurrent: Whether several processes may write `path` at once, so that each needs a unique
            temporary name. If False, the name is fixed, and the next write removes a killed process's file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    name = f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}" if is_concurrent else f".{path.name}.draft"
    temporary_path = path.with_name(name)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def open_file_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yields a binary file that replaces `path` if the `with` block succeeds. Writers may be concurrent."""
    with write_file_atomically(path, is_concurrent=True) as temporary_path, temporary_path.open("wb") as file:
        yield file


def write_directory_atomically(
    path: Path, *, marker_file: str | None = None, remove_stale: bool = False
) -> contextlib.AbstractContextManager[Path]:
    """Yields an empty temporary directory, which becomes `path` if the `with` block succeeds.

    Args:
        path: The destination. Unless `marker_file` is set, it must be absent or an empty directory.
        marker_file: The name of the file whose presence marks the directory as complete. If it is set and
            `path` exists, the files are moved into `path` one at a time, this one last. Files of the same
            name are replaced, and other files are preserved.
        remove_stale: Use the fixed temporary name `NAME.partial`, and first remove what a killed process left
            there. Only safe with a single writer. It has no effect if `marker_file` is set.

    Raises:
        InputError: If the disk is full and `marker_file` is not set.
    """
    if marker_file is None:
        return _write_new_directory(path.resolve(), remove_stale)
    return _update_directory(path.resolve(), marker_file)


def check_output_path(
    path: str | os.PathLike[str],
    *,
    is_directory: bool,
    is_replaceable: Callable[[Path], bool] | None = None,
    description: str = "an earlier output",
    option: str = "--out",
) -> Path:
    """Checks that writing to `path` overwrites no unrelated data.

    Args:
        path: The output path, as the user wrote it.
        is_directory: Whether the output is a directory. If so, an existing empty directory is accepted.
        is_replaceable: Returns whether an existing file, or a non-empty directory, is an earlier output that
            may be replaced. If None, nothing may be replaced.
        description: What `is_replaceable` accepts, for the error message, such as "an exported model".
        option: The name of the option or parameter that set `path`, for the error message.

    Returns:
        `path` with `~` expanded.

    Raises:
        InputError: If `path` is a URL, or exists and may not be replaced.
    """
    if "://" in os.fspath(path):
        raise InputError(f"{option} must be a local path; copy the output to {path} afterwards")
    expanded_path = Path(path).expanduser()
    if not expanded_path.exists():
        return expanded_path
    if expanded_path.is_dir():
        if not is_directory:
            raise InputError(f"{path} is a directory; {option} must name a file")
        if not any(expanded_path.iterdir()):
            return expanded_path
    if is_replaceable is None:
        raise InputError(f"{path} exists, and nothing is overwritten. Remove it, or choose another {option}")
    has_expected_type = expanded_path.is_dir() if is_directory else expanded_path.is_file()
    if not (has_expected_type and is_replaceable(expanded_path)):
        raise InputError(f"{path} exists and is not {description}; choose another {option}")
    return expanded_path


@contextlib.contextmanager
def open_text_file(path: str | Path, *, newline: str | None = None) -> Iterator[TextIO]:
    """Opens a user's UTF-8 text file for reading, and skips its byte order mark.

    Args:
        path: The file to read.
        newline: As in the built-in `open`. The `csv` module needs "".

    Raises:
        InputError: If reading within the `with` block encounters bytes that are not UTF-8.
    """
    try:
        with Path(path).open(encoding="utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None


@contextlib.contextmanager
def _write_new_directory(path: Path, remove_stale: bool) -> Iterator[Path]:
    suffix = "" if remove_stale else f"-{os.getpid()}"
    temporary_directory = path.with_name(f"{path.name}.partial{suffix}")
    if remove_stale:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        temporary_directory.rename(path)  # Fails if another process has written to `path` in the meantime.
    except (OSError, RuntimeError) as error:  # ArrayRecord reports a failed write as a RuntimeError.
        reason = next((message for message in _OUT_OF_SPACE_MESSAGES if message in str(error)), None)
        if reason is None:
            raise
        raise InputError(f"cannot write {path}: {reason}. Free some space, or choose another --out") from None
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextlib.contextmanager
def _update_directory(path: Path, marker_file: str) -> Iterator[Path]:
    # An existing directory is never replaced by a rename: it may be a mount point or the working directory.
    exists = path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path if exists else path.parent) as parent:
        # Unlike `parent`, which only its owner can read, a subdirectory has the default permissions.
        temporary_directory = Path(parent, "output")
        temporary_directory.mkdir()
        yield temporary_directory
        if not exists:
            temporary_directory.rename(path)
            return
        for file in sorted(temporary_directory.iterdir(), key=lambda file: (file.name == marker_file, file)):
            file.replace(path / file.name)
