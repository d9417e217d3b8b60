"""Finds the local image file that an annotation refers to, and reads its size.

An image reference is a path or a URL, as it is written in an annotation file.
"""

import functools
import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from ovsgg_jax.datasets.formats.source import FileIndex, check_identical_images
from ovsgg_jax.datasets.images import open_image, read_image_header
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.image_identity import resolve_image_path


class ImageLookup:
    """Resolves the image references of one dataset, which were often written on another machine.

    Args:
        files: The index of the files and directories on the command line, which are the sources.
    """

    def __init__(self, files: FileIndex) -> None:
        self._files = files
        self._resolve_directory = functools.cache(Path.resolve)
        self._get_search_directories = functools.cache(self._group_search_directories)
        self._references_by_path: dict[str, str] = {}

    def resolve_reference(self, reference: str, directory: Path) -> str:
        """Returns the absolute path of an image. If there is no such image, the path does not exist.

        The reference is tried relative to `directory`, each source directory and `directory/images`, and
        then by file name. Source directories that contain `directory` take precedence over the others.

        Args:
            reference: A path or a URL. Nothing is downloaded.
            directory: The directory of the annotation file.

        Raises:
            InputError: If the file name matches several images, or an image that another reference matched.
        """
        if "\0" in reference:
            raise InputError("an image path cannot contain a null character")
        directory = self._resolve_directory(directory)
        if "://" in reference:
            reference = unquote(split_url(reference)[0]).lstrip("/")
        for parents in self._get_search_directories(directory):
            candidates = (resolve_image_path(reference, parent) for parent in parents)
            if paths := list(filter(os.path.isfile, candidates)):
                check_identical_images(reference, paths)
                self._references_by_path.setdefault(paths[0], reference)
                return paths[0]
        if (match := self._files.match_image(reference)) is None:
            return resolve_image_path(reference, directory)
        other_reference = self._references_by_path.setdefault(match, reference)
        if not _is_same_image(reference, other_reference):
            raise InputError(
                f"{reference} and {other_reference} both match {match}. Restore the images' directories"
            )
        return match

    def _group_search_directories(self, directory: Path) -> list[list[Path]]:
        """Returns the directories to search for an annotation file in `directory`, grouped by precedence."""
        sources = self._files.directories
        ancestors = [source for source in sources if directory.is_relative_to(source.resolve())]
        other_sources = [source for source in sources if source not in ancestors]
        return [[directory], ancestors, other_sources, [directory / "images"]]


def read_image_size(path: str) -> tuple[int, int]:
    """Returns (width, height) of the image at `path`, after EXIF rotation, for formats that store no size.

    Raises:
        InputError: If the image is missing or corrupt.
    """
    if header := read_image_header(path):
        return header.oriented_size
    try:
        return open_image(path).size
    except InputError as error:
        hint = "" if Path(path).exists() else ". Add the directory of the images as a SOURCE"
        raise InputError(
            f"the annotations have no image size, and the image is unreadable: {error}{hint}"
        ) from None


def split_url(url: str) -> tuple[str, str]:
    """Returns the path and the query of `url`, which may lack a scheme and a host."""
    path, _, query = re.sub(r"^\w+://[^/]*", "", url).partition("?")
    return path, query


def _is_same_image(reference_a: str, reference_b: str) -> bool:
    """Whether one reference ends with the other, as `day1/1.jpg` ends with `1.jpg`."""
    parts_a, parts_b = (
        PurePosixPath(text.replace("\\", "/")).parts[::-1] for text in (reference_a, reference_b)
    )
    return all(part_a == part_b for part_a, part_b in zip(parts_a, parts_b, strict=False))
