import errno
import os
from pathlib import Path

import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.storage.files import (
    check_output_path,
    open_file_atomically,
    open_text_file,
    write_directory_atomically,
    write_file_atomically,
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_directory_tree():
    """Returns the text of each file under the working directory, and None for each directory."""
    return {str(path): path.read_text() if path.is_file() else None for path in Path().rglob("*")}


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_write_file_atomically_replaces_file_only_on_success(is_concurrent):
    with write_file_atomically(Path("new/file"), is_concurrent=is_concurrent) as temporary_path:
        temporary_path.write_text("first")
        assert not Path("new/file").exists()
    with (
        pytest.raises(KeyboardInterrupt),
        write_file_atomically(Path("new/file"), is_concurrent=is_concurrent) as temporary_path,
    ):
        temporary_path.write_text("second")
        raise KeyboardInterrupt
    assert read_directory_tree() == {"new": None, "new/file": "first"}


def test_open_file_atomically_isolates_concurrent_writers():
    with open_file_atomically(Path("file")) as outer_file, open_file_atomically(Path("file")) as inner_file:
        outer_file.write(b"outer")
        inner_file.write(b"inner writer")
    assert read_directory_tree() == {"file": "outer"}


@pytest.mark.parametrize("options", [{}, {"remove_stale": True}, {"marker_file": "marker"}])
def test_write_directory_atomically_creates_directory_only_on_success(options):
    with pytest.raises(KeyboardInterrupt), write_directory_atomically(Path("out"), **options) as directory:
        (directory / "marker").write_text("first")
        raise KeyboardInterrupt
    assert read_directory_tree() == {}
    with write_directory_atomically(Path("out"), **options) as directory:
        (directory / "marker").write_text("second")
        assert not Path("out").exists()
    assert read_directory_tree() == {"out": None, "out/marker": "second"}


def test_write_directory_atomically_removes_stale_directory():
    Path("out.partial/stale").mkdir(parents=True)
    with write_directory_atomically(Path("out"), remove_stale=True):
        pass
    assert read_directory_tree() == {"out": None}


def test_write_directory_atomically_moves_marker_file_last(monkeypatch):
    Path("out").mkdir()
    for name in ("a", "unrelated"):
        Path("out", name).write_text("old")
    moved_names, replace_path = [], Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda old, new: (moved_names.append(new.name), replace_path(old, new))
    )
    with write_directory_atomically(Path("out"), marker_file="a") as directory:
        for name in ("a", "b"):
            (directory / name).write_text("new")
    assert moved_names == ["b", "a"]
    assert read_directory_tree() == {"out": None, "out/a": "new", "out/b": "new", "out/unrelated": "old"}


def test_write_directory_atomically_reports_full_disk():
    with pytest.raises(InputError, match="Free some space"), write_directory_atomically(Path("out")):
        raise RuntimeError(f"write failed: {os.strerror(errno.ENOSPC)}")
    assert read_directory_tree() == {}


@pytest.mark.parametrize(
    ("path", "is_directory", "is_replaceable", "message"),
    [
        ("absent", False, None, None),
        ("empty", True, None, None),
        ("nonempty", True, lambda _: True, None),
        ("nonempty/file", False, lambda _: True, None),
        ("gs://bucket/out", True, None, "--out must be a local path"),
        ("empty", False, None, "is a directory"),
        ("nonempty", True, None, "nothing is overwritten"),
        ("nonempty", True, lambda _: False, "is not an earlier output"),
        ("nonempty/file", True, lambda _: True, "is not an earlier output"),
    ],
)
def test_check_output_path_accepts_only_unused_or_replaceable_path(
    path, is_directory, is_replaceable, message
):
    for name in ("empty", "nonempty"):
        Path(name).mkdir()
    Path("nonempty/file").touch()
    if message is None:
        assert check_output_path(path, is_directory=is_directory, is_replaceable=is_replaceable) == Path(path)
    else:
        with pytest.raises(InputError, match=message):
            check_output_path(path, is_directory=is_directory, is_replaceable=is_replaceable)


def test_open_text_file_skips_byte_order_mark():
    Path("file").write_text("café", encoding="utf-8-sig")
    with open_text_file("file") as file:
        assert file.read() == "café"


def test_open_text_file_rejects_other_encoding():
    Path("names").write_text("café", encoding="latin-1")
    with pytest.raises(InputError, match="names: not UTF-8"), open_text_file("names") as file:
        file.read()
