"""Image identity, as used to pair predictions with ground truth, resume runs and find train/test leaks.

An image has up to three identifiers, each combined with its video `frame` index:

- its path, in which `PathCanonicalizer` normalizes separators, Unicode form and directory symbolic links;
- its `id`, compared by `get_id_key`: 7 equals "7";
- its content, compared by `storage.hashing.hash_file`: renaming, moving or copying does not change it.

`evaluation.pairing` and `datasets.leaks` combine them. For class names, see `names.normalize_name`.
"""

import os
import re
import stat
import unicodedata
from functools import cache
from pathlib import Path

RECORD_PATH_PATTERN = re.compile(r"(.*\bovsgg-[a-z]+\.array_record-\d+)/(\d+)/[^/]+")
"""The path of an image inside a prepared dataset: SHARD/RECORD_INDEX/FILE_NAME."""
_SAMPLE_BYTES = 4096


def resolve_image_path(image: str, directory: Path) -> str:
    """Returns the absolute path for the `image` field of a graph file in `directory`.

    Backslashes are separators, unless a file has them in its name. If only another Unicode form of the path
    exists, as after a copy from macOS, that form is returned.
    """
    literal_path = os.path.normpath(os.path.join(directory, image))  # noqa: PTH118  (pathlib is several times slower)
    if image.isascii() and "\\" not in image:
        return literal_path
    portable_path = image.replace("\\", "/")
    variants = (
        portable_path,
        unicodedata.normalize("NFC", portable_path),
        unicodedata.normalize("NFD", portable_path),
    )
    paths = [os.path.normpath(directory / variant) for variant in variants]
    return next(filter(os.path.exists, (literal_path, *paths)), paths[0])


class PathCanonicalizer:
    """Maps equivalent paths to the same key. It caches resolved directories, so use one instance per run."""

    def __init__(self) -> None:
        self._resolve_directory = cache(os.path.realpath)

    def get_key(self, image: str | Path) -> str:
        """Returns the key of `image`, an absolute path or URL, only for comparison. It need not exist."""
        path = os.fspath(image)
        if "://" not in path:
            # Symbolic links to files are not resolved: content-addressed stores link many names to one blob.
            directory, name = os.path.split(path)
            path = os.path.join(self._resolve_directory(directory), name)  # noqa: PTH118
        return self.normalize_path(path)

    @staticmethod
    def normalize_path(path: str) -> str:
        """Returns `path` in Unicode form NFC, with forward slashes."""
        return unicodedata.normalize("NFC", path).replace("\\", "/")


def get_id_key(image_id: int | str | None) -> str | None:
    """Returns `image_id` as a normalized string, or None if it is absent or blank."""
    return None if image_id is None else unicodedata.normalize("NFC", str(image_id)).strip() or None


def has_same_content(path_a: str, path_b: str) -> bool | None:
    """Compares the sizes of the local files `path_a` and `path_b`, and 4 KiB from the middle of each.

    This is cheaper than hashing them, and is meant for paths that already have the same file name.

    Returns:
        Whether both agree, or None if either file is unreadable.
    """
    samples = []
    for path in (path_a, path_b):
        try:
            if not stat.S_ISREG((file_stat := os.stat(path)).st_mode):  # noqa: PTH116
                return None
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                file.seek(max(file_stat.st_size - _SAMPLE_BYTES, 0) // 2)
                samples.append((file_stat.st_size, file.read(_SAMPLE_BYTES)))
        except OSError:
            return None
    return samples[0] == samples[1]
