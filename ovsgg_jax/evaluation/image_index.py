"""Looks up the ground-truth image of a prediction. docs/reference/metrics.md specifies the rules."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from ovsgg_jax.graphs.image_identity import (
    RECORD_PATH_PATTERN,
    PathCanonicalizer,
    get_id_key,
    has_same_content,
)
from ovsgg_jax.graphs.schema import RecordFields


class ImageIdentifier(NamedTuple):
    """The fields of a record that identify its image.

    Attributes:
        record_index: The zero-based index of the record in its file.
        image: The image path.
        id: The normalized `id` field.
        frame_index: The frame index, if `image` is a video.
        path_key: The normalized image path.
        path_components: The case-folded path parts, from the graph file's directory if `is_relative`.
        is_relative: Whether the image is inside the graph file's directory.
    """

    record_index: int
    image: str | None = None
    id: str | None = None
    frame_index: int | None = None
    path_key: str | None = None
    path_components: tuple[str, ...] = ()
    is_relative: bool = False

    def __str__(self) -> str:
        name = self.image or (f"graph {self.record_index + 1}" if self.id is None else f"id {self.id}")
        return name if self.frame_index is None else f"{name}, frame {self.frame_index}"


_LookupTable = dict[Hashable, ImageIdentifier | None]
"""The value is None if the key is ambiguous, because several images have it."""


def build_image_identifier(
    record_index: int, fields: RecordFields, directory: Path, path_canonicalizer: PathCanonicalizer
) -> ImageIdentifier:
    """Builds the identifier of a record.

    Args:
        record_index: The zero-based index of the record in its file.
        fields: The record's `image`, `id` and `frame`, as returned by `schema.get_identifiers`.
        directory: The directory of the graph file.
        path_canonicalizer: Normalizes image paths.
    """
    image, image_id, frame_index = fields["image"], get_id_key(fields["id"]), fields["frame"]
    if image is None:
        return ImageIdentifier(record_index, None, image_id, frame_index)
    relative_path = image.removeprefix(f"{directory}{os.sep}")
    components = tuple(path_canonicalizer.normalize_path(relative_path).casefold().split("/"))
    if RECORD_PATH_PATTERN.fullmatch(image):  # A prepared dataset stores only the file name.
        components, is_relative = components[-1:], True
    else:
        # C:/images is an absolute path on every operating system.
        is_relative = relative_path != image and not components[0].endswith(":")
    path_key = path_canonicalizer.get_key(image)
    return ImageIdentifier(record_index, image, image_id, frame_index, path_key, components, is_relative)


class ImageIndex:
    """An index of the ground-truth `identifiers`. Lookup time is proportional to the length of the path."""

    def __init__(self, identifiers: Sequence[ImageIdentifier]) -> None:
        self._identifiers = identifiers
        self._by_path: _LookupTable = {}
        self._by_id: _LookupTable = {}
        self._by_suffix: _LookupTable = {}
        for identifier in identifiers:
            _insert_key(self._by_path, (identifier.path_key, identifier.frame_index), identifier)
            _insert_key(
                self._by_path, (identifier.path_key, identifier.frame_index, identifier.id), identifier
            )
            _insert_key(self._by_id, (identifier.id, identifier.frame_index), identifier)

    def find_duplicate(self) -> ImageIdentifier | None:
        """Returns the first image that its path and id do not distinguish from another image."""
        identifiers = (identifier for identifier in self._identifiers if identifier.image or identifier.id)
        return next((query for query in identifiers if self.find_exact_match(query) is not query), None)

    def find_exact_match(self, query: ImageIdentifier) -> ImageIdentifier | None:
        """Returns the image with the path of `query`. The id is used if paths are ambiguous or absent."""
        key = query.path_key, query.frame_index
        if query.image is not None and key in self._by_path:
            return self._by_path[key] or (None if query.id is None else self._by_path.get((*key, query.id)))
        match = None if query.id is None else self._by_id.get((query.id, query.frame_index))
        return match if match is not None and (match.image is None or query.image is None) else None

    def find_suffix_match(self, query: ImageIdentifier) -> tuple[ImageIdentifier, int] | None:
        """Returns the image whose path ends like that of `query`, and the number of common components."""
        if not self._by_suffix:
            self._index_suffixes()
        for length in range(len(query.path_components), 0, -1):
            key = query.path_components[-length:], query.frame_index
            if key in self._by_suffix:  # The longest common suffix is chosen, and the id breaks ties.
                match = self._by_suffix[key] or self._by_suffix.get((*key, query.id))
                return (match, length) if match and _can_be_same_image(match, query, length) else None
        return None

    def _index_suffixes(self) -> None:
        for identifier in self._identifiers:
            for length in range(1, len(identifier.path_components) + 1):
                key = identifier.path_components[-length:], identifier.frame_index
                _insert_key(self._by_suffix, key, identifier)
                if identifier.id is not None:
                    _insert_key(self._by_suffix, (*key, identifier.id), identifier)


def _insert_key(table: _LookupTable, key: Hashable, identifier: ImageIdentifier) -> None:
    table[key] = None if key in table else identifier


def _can_be_same_image(image_a: ImageIdentifier, image_b: ImageIdentifier, suffix_length: int) -> bool:
    """Compares two paths with `suffix_length` common components, by the most reliable test that applies."""
    assert image_a.image is not None and image_b.image is not None
    if (is_same := has_same_content(image_a.image, image_b.image)) is not None:
        return is_same
    if image_a.id is not None and image_b.id is not None:
        return image_a.id == image_b.id
    if image_a.is_relative and image_b.is_relative:
        return suffix_length == min(len(image_a.path_components), len(image_b.path_components))
    if suffix_length == 1 and any(
        identifier.is_relative and len(identifier.path_components) > 1 for identifier in (image_a, image_b)
    ):
        return False  # day1/1.jpg is not /data/day2/1.jpg.
    # Different roots may be one dataset on two machines. Sibling directories such as day1/ and day2/ are not.
    root_a, root_b = (
        str(identifier.path_key).rsplit("/", suffix_length + 1)[0] for identifier in (image_a, image_b)
    )
    return suffix_length > 1 or root_a != root_b
