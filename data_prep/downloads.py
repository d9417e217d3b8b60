"""Resumable downloads of public files, verified by SHA-256 where it is known."""

import hashlib
import http.client
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from tqdm import tqdm

from ovsgg_jax.errors import InputError

_CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 60
# These suffixes must not change, because existing partial downloads have them.
_PARTIAL_SUFFIX = ".partial"
_VALIDATOR_SUFFIX = ".stamp"  # The file with the HTTP validator: the ETag or the modification date.


class RemoteFile(NamedTuple):
    """A file to download."""

    url: str
    sha256: str | None = None
    unpacked_marker: str | None = None  # a file or directory name that identifies an unpacked copy
    mirror_hint: str | None = None  # Where to find a copy; set only if `url` is no longer served.

    def matches_checksum(self, path: Path) -> bool:
        """Returns whether the file at `path` has the hash `sha256`. Any file matches if that is None."""
        return self.sha256 is None or _compute_file_sha256(path) == self.sha256


def _compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch_file(remote_file: RemoteFile, search_directories: Sequence[Path], download_directory: Path) -> Path:
    """Returns a local copy of a file, and downloads it only if there is none.

    Args:
        remote_file: The URL and checksum of the file to fetch.
        search_directories: Searched recursively for a file with its name and checksum.
        download_directory: Where a download is stored.

    Raises:
        InputError: If a search directory is missing, or the download fails.
    """
    if missing_directories := [str(path) for path in search_directories if not path.is_dir()]:
        raise InputError(f"--source: no such directory: {', '.join(missing_directories)}")
    file_name = remote_file.url.rpartition("/")[2]
    for directory in search_directories:
        for path in sorted(directory.rglob(file_name)):
            if remote_file.matches_checksum(path):
                return path
    if remote_file.mirror_hint and not (download_directory / file_name).exists():
        raise InputError(f"{remote_file.url} is no longer served. {remote_file.mirror_hint}")
    return download_file(remote_file, download_directory / file_name)


def download_file(remote_file: RemoteFile, path: Path) -> Path:
    """Downloads `remote_file` to `path`, resuming an interrupted download. `path` exists only once complete.

    Raises:
        InputError: If the download fails or has the wrong checksum.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # Unlike with `write_file_atomically`, the partial file must survive a failure, so that it can be resumed.
    partial_path = path.with_name(path.name + _PARTIAL_SUFFIX)
    validator_path = path.with_name(path.name + _VALIDATOR_SUFFIX)
    with FileLock(f"{path}.lock"):
        if path.exists() and remote_file.matches_checksum(path):
            return path
        print(f"Downloading {remote_file.url}", flush=True)
        try:
            _resume_download(remote_file.url, partial_path, validator_path)
        except (OSError, http.client.HTTPException) as error:
            raise InputError(
                f"cannot download {remote_file.url} ({error}). Rerun the command to resume, or download "
                "it separately and pass its directory with --source"
            ) from error
        validator_path.unlink()
        if not remote_file.matches_checksum(partial_path):
            actual_sha256 = _compute_file_sha256(partial_path)
            partial_path.unlink()
            raise InputError(
                f"checksum mismatch for {remote_file.url}: expected SHA-256 {remote_file.sha256}, "
                f"got {actual_sha256}"
            )
        return partial_path.replace(path)


def _resume_download(url: str, partial_path: Path, validator_path: Path) -> None:
    """`validator_path` stores the ETag or date of `partial_path`, so two versions are never concatenated."""
    validator = validator_path.read_text() if validator_path.exists() and partial_path.exists() else ""
    # Requesting the last byte again keeps the range valid if the partial file is already complete.
    offset = max(partial_path.stat().st_size - 1, 0) if validator else 0
    headers = {"Range": f"bytes={offset}-", "If-Range": validator} if offset else {}
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        offset = offset if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0
        size = offset + int(length) if (length := response.headers.get("Content-Length")) else None
        progress = tqdm(
            desc=partial_path.stem, total=size, initial=offset, unit="B", unit_scale=True, disable=None
        )
        with partial_path.open("ab") as file, progress:
            file.truncate(offset)
            validator_path.write_text(
                response.headers.get("ETag") or response.headers.get("Last-Modified", "")
            )
            while chunk := response.read(_CHUNK_BYTES):
                progress.update(file.write(chunk))
    if size is not None and partial_path.stat().st_size != size:
        raise ConnectionError(f"connection closed after {partial_path.stat().st_size:,} of {size:,} bytes")
