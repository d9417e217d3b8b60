"""Detects test images among captioned images, even if a dataset has renamed or rescaled them."""

import itertools
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from jaxtyping import Float
from tqdm import tqdm

from ovsgg_jax.datasets.fingerprints import compute_edges, make_thumbnail
from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.datasets.reader import SPLITS_KEY, is_prepared_dataset, read_dataset_metadata, read_split
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.image_identity import PathCanonicalizer

MATCHED_BY_ID = "matched by COCO id"
MATCHED_BY_APPEARANCE = "matched by appearance"
MATCHED_BY_PATH = "matched by path"

_COCO_FILE_STEM = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(0\d{11})")
_MIN_DECODED_SIDE = 96
# Rescaled copies have a cosine similarity of about 0.98, and different images one of about 0.3.
_SIMILARITY_THRESHOLD = 0.7
_CHUNK_SIZE = 1024


class HeldOutImages:
    """The images that must not be labeled.

    Args:
        paths: The values of `--leave-out`: graph files, or outputs of `ovsgg prepare`, of which the
            validation and test splits are held out.

    Attributes:
        file_names: The sorted file names of the held-out images.

    Raises:
        InputError: If a graph has no image, or an image is unreadable and has no COCO id in its name.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        images = list(dict.fromkeys(image for path in dict.fromkeys(paths) for image in _list_images(path)))
        self.file_names = sorted(Path(image).name for image in images)
        self._coco_ids = set(map(_parse_coco_id, images)) - {None}
        self._path_canonicalizer = PathCanonicalizer()
        self._paths = set(map(self._path_canonicalizer.get_key, images))
        descriptors = []
        for image, descriptor in zip(images, _compute_descriptors(images, "test images"), strict=True):
            if not isinstance(descriptor, InputError):
                descriptors.append(descriptor)
            elif _parse_coco_id(image) is None:
                raise InputError(
                    f"an image of --leave-out cannot be read, so its copies cannot be found: {descriptor}"
                )
        self._descriptors = np.array(descriptors)

    def match_images(self, images: Sequence[str]) -> list[str | None]:
        """Returns a `MATCHED_BY_*` constant for each held-out path in `images`, and None for the others."""
        matches = [MATCHED_BY_ID if _parse_coco_id(image) in self._coco_ids else None for image in images]
        for index in self._find_similar_images(images):
            matches[index] = matches[index] or MATCHED_BY_APPEARANCE
        # An image that is unreadable or has no edges can only be matched by its path.
        return [
            match or (MATCHED_BY_PATH if self._path_canonicalizer.get_key(image) in self._paths else None)
            for image, match in zip(images, matches, strict=True)
        ]

    def _find_similar_images(self, images: Sequence[str]) -> Iterator[int]:
        if not len(self._descriptors):
            return
        readable_descriptors = (
            (index, descriptor)
            for index, descriptor in enumerate(_compute_descriptors(images, "comparing"))
            if not isinstance(descriptor, InputError)
        )
        for chunk in itertools.batched(readable_descriptors, _CHUNK_SIZE):
            indices, descriptors = zip(*chunk, strict=True)
            max_similarities = np.inner(descriptors, self._descriptors).max(axis=1)
            yield from itertools.compress(indices, max_similarities > _SIMILARITY_THRESHOLD)


def _list_images(path: str) -> list[str]:
    splits = ["test"]
    if is_prepared_dataset(path):
        splits = [split for split in read_dataset_metadata(path)[SPLITS_KEY] if split != "train"] or splits
    images = [graph.image for split in splits for graph in read_split(path, split)]
    if not images or not all(images):
        raise InputError(f'{path}: --leave-out needs graphs that each have an "image"')
    return list(filter(None, images))


def _parse_coco_id(image: str) -> int | None:
    match = _COCO_FILE_STEM.fullmatch(Path(image).stem)
    return int(match[1]) if match else None


def _compute_descriptors(
    images: Sequence[str], progress_title: str
) -> Iterator[Float[np.ndarray, "edges"] | InputError]:
    """Yields a unit vector of the edges in each image's thumbnail, or the error that reading it raised."""
    with ThreadPoolExecutor() as executor:
        # `Executor.map` submits all its inputs at once, so chunking bounds the memory use.
        chunks = itertools.batched(images, _CHUNK_SIZE)
        descriptors = itertools.chain.from_iterable(
            executor.map(_compute_descriptor, chunk) for chunk in chunks
        )
        yield from tqdm(descriptors, progress_title, len(images), leave=False, unit="image", disable=None)


def _compute_descriptor(image: str) -> Float[np.ndarray, "edges"] | InputError:
    try:
        return compute_edges(make_thumbnail(open_image(image, _MIN_DECODED_SIDE)))
    except InputError as error:
        return error
