"""The cache directory, and arrays that are stored on disk to save time or memory."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from jaxtyping import Shaped

from ovsgg_jax.storage.files import open_file_atomically


def get_cache_directory() -> Path:
    """Returns $OVSGG_CACHE, or else the platform's user cache directory. It may not exist yet."""
    return Path(os.environ.get("OVSGG_CACHE") or platformdirs.user_cache_dir("ovsgg")).expanduser()


class ArrayCache:
    """Named arrays, stored in one .npz file per key. Several processes may share a cache.

    Every entry can be recomputed, so an unreadable file is a cache miss and a failed write is ignored.

    Args:
        directory: The root of the cache. The key "a/b" is stored in `directory/a/b.npz`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, key: str) -> Path:
        """Returns the file that stores `key`."""
        return self.directory / f"{key}.npz"

    def load(self, key: str) -> dict[str, np.ndarray] | None:
        """Returns the arrays stored under `key`, or None if the entry is missing or corrupt."""
        try:
            # The ZIP checksums of an .npz file detect corruption.
            with self.get_path(key).open("rb") as file, np.load(file) as archive:
                return dict(archive)
        except Exception:  # NumPy and zipfile raise many exception types for a corrupt file.
            return None

    def save(self, key: str, arrays: Mapping[str, Any]) -> None:
        """Stores `arrays` under `key`, replacing any earlier entry."""
        with contextlib.suppress(OSError), open_file_atomically(self.get_path(key)) as file:
            np.savez(file, **arrays)

    def get_or_compute(
        self, key: str, compute: Callable[[], np.ndarray], array_name: str = "embeddings"
    ) -> np.ndarray:
        """Returns one cached array, computing and storing it on a cache miss.

        Args:
            key: Identifies all the inputs of `compute`.
            compute: Returns the array.
            array_name: The name of the array in the .npz file.
        """
        arrays = self.load(key) or {}
        if array_name not in arrays:
            arrays = {array_name: compute()}
            self.save(key, arrays)
        return arrays[array_name]


def concatenate_on_disk(
    blocks: Iterable[Shaped[np.ndarray, "block_rows columns"]],
) -> Shaped[np.ndarray, "rows columns"]:
    """Concatenates arrays that may not fit in memory together.

    Args:
        blocks: Arrays with the same dtype and column count. They are consumed one at a time.

    Returns:
        A read-only memory map of a temporary file, or an array of shape (0, 0) if there are no rows.
    """
    row_count = 0
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            file.write(block.tobytes())
            row_count += len(block)
        if not row_count:
            return np.empty((0, 0))
        file.flush()
        return np.memmap(file, block.dtype, "r").reshape(row_count, -1)
