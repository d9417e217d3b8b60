"""The shared steps of the scripts for datasets with images: download, unpack and prepare."""

import argparse
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ovsgg_jax.errors import InputError, run_command
from ovsgg_jax.storage.files import check_output_path, write_directory_atomically

from .downloads import RemoteFile, fetch_file


class ManualDownload(NamedTuple):
    """Files on a site without direct URLs, which the user downloads with a browser.

    Attributes:
        file_name: The name of one of the files.
        source_description: What to download, and from which page.
    """

    file_name: str
    source_description: str


def run_script(
    format_name: str,
    archives: Mapping[str, RemoteFile | ManualDownload],
    description: str | None,
    argv: Sequence[str] | None = None,
) -> int:
    """Runs `python -m data_prep.FORMAT`, and returns its exit status.

    Args:
        format_name: The format, as `ovsgg prepare` names it.
        archives: The files to download. Each is unpacked in a subdirectory of `--downloads` that is named by
            its key, so scripts can share an archive.
        description: The text for `--help`.
        argv: The command-line arguments. The default is `sys.argv[1:]`.
    """
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}.{format_name}", description=description)
    parser.add_argument(
        "--source", type=Path, action="append", default=[], help="directory to search for the archives"
    )
    parser.add_argument(
        "--downloads",
        type=Path,
        default=Path("data/downloads"),
        help="directory in which archives are stored and unpacked (default: %(default)s)",
    )
    parser.add_argument(
        "--out", default=f"data/{format_name}", help="new or empty output directory (default: %(default)s)"
    )
    arguments = parser.parse_args(argv)

    def download_and_prepare() -> int:
        # Imported here because TFDS and JAX would slow down --help.
        from ovsgg_jax.datasets.preparation import prepare_dataset

        check_output_path(arguments.out, is_directory=True)  # Fail before the download, which is slow.
        directories = [
            str(_fetch_source(archive, arguments.source, arguments.downloads / key))
            for key, archive in archives.items()
        ]
        return prepare_dataset(format_name, list(dict.fromkeys(directories)), arguments.out)

    return run_command(download_and_prepare, f"data_prep.{format_name}")


def _fetch_source(
    source: RemoteFile | ManualDownload, search_directories: Sequence[Path], download_directory: Path
) -> Path:
    """Returns a directory with the files of `source`, or the file itself if it is not an archive."""
    if isinstance(source, RemoteFile):
        fetch = fetch_file if source.url.endswith(".json") else fetch_and_unpack
        return fetch(source, search_directories, download_directory)
    for directory in search_directories:
        if any(directory.rglob(source.file_name)):
            return directory
    raise InputError(
        f"no --source directory contains {source.file_name}. Download and unpack "
        f"{source.source_description}, and pass its directory with --source"
    )


def fetch_and_unpack(
    archive: RemoteFile, search_directories: Sequence[Path], download_directory: Path
) -> Path:
    """Returns a directory with the files of an archive. Once it exists, the archive can be deleted.

    Args:
        archive: A zip or tar file.
        search_directories: Searched for the archive, or an unpacked copy, before downloading.
        download_directory: Where the archive is downloaded and unpacked.

    Raises:
        InputError: If the archive cannot be downloaded or is invalid.
    """
    output_directory = download_directory / "files"
    if output_directory.exists():
        return output_directory
    if archive.unpacked_marker:
        for directory in search_directories:
            if markers := sorted(directory.rglob(archive.unpacked_marker)):
                return markers[0].parent
    path = fetch_file(archive, search_directories, download_directory)
    print(f"Unpacking {path}", flush=True)
    # Members cannot escape the directory: zip skips those that would, and tar's "data" filter raises.
    options: dict[str, Any] = {} if path.suffix == ".zip" else {"format": "tar", "filter": "data"}
    try:
        with write_directory_atomically(output_directory, remove_stale=True) as temporary_directory:
            shutil.unpack_archive(path, temporary_directory, **options)
    except (shutil.ReadError, zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"{path} is not a valid archive ({reason}); delete it and rerun the command"
        ) from None
    return output_directory
