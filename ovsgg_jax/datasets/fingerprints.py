"""Image fingerprints, which identify duplicates even after resizing or re-encoding.

A fingerprint is a file's content hash, together with perceptual features: its mean color and a thumbnail.
"""

import contextlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.datasets.reader import read_image_bytes
from ovsgg_jax.datasets.videos import is_video
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.storage.hashing import hash_bytes, hash_file

FINGERPRINT_VERSION = 1  # Part of a cache key in `datasets.leaks`. Increment it if the comparison changes.
MIN_DECODED_SIDE = 160  # JPEGs are decoded at about this size: enough to check integrity, shape and edges.
_THUMBNAIL_SIDE = 24
_MIN_COSINE_SIMILARITY = 0.97  # of two `compute_edges` vectors; below 0.3 for unrelated images
# In 8-bit intensity values. The per-pixel limits distinguish different scenes taken by one fixed camera.
_MAX_COLOR_DIFFERENCE = 2.0
_MAX_PIXEL_DIFFERENCE = 4
_MAX_RESIZED_PIXEL_DIFFERENCE = 14


class PerceptualFeatures(NamedTuple):
    """The features that near-duplicate detection compares."""

    size: tuple[int, int]
    color: Float[np.ndarray, " 3"]  # the mean of each channel
    thumbnail: UInt8[np.ndarray, "side side"]


class Fingerprint(NamedTuple):
    """Identifies an image exactly by `digest` and `frame_index`, and approximately by `features`."""

    digest: str  # of the file's bytes
    frame_index: int | None
    features: PerceptualFeatures | None = None


def make_thumbnail(image: Image.Image) -> UInt8[np.ndarray, "side side"]:
    """Returns `image` in grayscale at 24x24 pixels."""
    return np.asarray(
        image.convert("L").resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    )


def compute_edges(thumbnail: UInt8[np.ndarray, "side side"]) -> Float[np.ndarray, " edges"]:
    """Returns an edge descriptor of `thumbnail`: its finite differences along both axes, L2-normalized.

    Raw thumbnails would match for any two smooth images, such as two skies.
    """
    edges = np.diff(np.diff(thumbnail.astype(np.float32), axis=0), axis=1).ravel()
    return edges / (np.linalg.norm(edges) + 1e-6)


def compute_fingerprint(graph: SceneGraph, content: bytes, image: Image.Image) -> Fingerprint:
    """Computes a fingerprint. Video frames get no perceptual features, as adjacent ones are too similar.

    Args:
        graph: Provides the annotated size and the frame index.
        content: The encoded image.
        image: The decoded image, at any scale.
    """
    if graph.frame is not None:
        return Fingerprint(hash_bytes(content), graph.frame)
    color = np.asarray(image.resize((8, 8), Image.Resampling.BOX), np.float32).mean(axis=(0, 1))
    features = PerceptualFeatures((graph.width, graph.height), color, make_thumbnail(image))
    return Fingerprint(hash_bytes(content), None, features)


class FingerprintReader:
    """Fingerprints the images of graphs. Each video is hashed once, for all its frames."""

    def __init__(self) -> None:
        self._video_digests: dict[str, str | None] = {}

    def read_fingerprint(self, graph: SceneGraph) -> Fingerprint | None:
        """Returns the fingerprint of the image of `graph`, or None if it is absent or unreadable."""
        if (path := graph.image) is None:
            return None
        if is_video(path):
            if path not in self._video_digests:
                self._video_digests[path] = hash_file(path)
            digest = self._video_digests[path]
            return None if digest is None else Fingerprint(digest, graph.frame)
        with contextlib.suppress(InputError, OSError):
            image = open_image(path, MIN_DECODED_SIDE)
            return compute_fingerprint(graph, read_image_bytes(path), image)
        return None


class FingerprintSet:
    """A set whose `in` operator also finds near duplicates. It compares only images of similar mean color."""

    def __init__(self) -> None:
        self._digests: set[tuple[str, int | None]] = set()
        self._features_by_bucket: defaultdict[int, list[PerceptualFeatures]] = defaultdict(list)
        self._arrays: dict[
            int, tuple[Float[np.ndarray, "images 3"], UInt8[np.ndarray, "images side side"]]
        ] = {}

    def add(self, fingerprint: Fingerprint) -> None:
        """Adds `fingerprint` to the set."""
        self._digests.add((fingerprint.digest, fingerprint.frame_index))
        if (features := fingerprint.features) is not None:
            self._features_by_bucket[_get_brightness_bucket(features)].append(features)
            self._arrays.clear()

    def __contains__(self, fingerprint: Fingerprint) -> bool:
        if (fingerprint.digest, fingerprint.frame_index) in self._digests:
            return True
        if (features := fingerprint.features) is None:
            return False
        bucket = _get_brightness_bucket(features)
        return any(self._has_duplicate(features, neighbor) for neighbor in (bucket, bucket - 1, bucket + 1))

    def _has_duplicate(self, features: PerceptualFeatures, bucket: int) -> bool:
        if not (candidates := self._features_by_bucket.get(bucket)):
            return False
        if bucket not in self._arrays:
            self._arrays[bucket] = (
                np.stack([candidate.color for candidate in candidates]),
                np.stack([candidate.thumbnail for candidate in candidates]),
            )
        colors, thumbnails = self._arrays[bucket]
        indices = np.flatnonzero(np.abs(colors - features.color).max(axis=1) <= _MAX_COLOR_DIFFERENCE)
        differences = np.abs(thumbnails[indices] - features.thumbnail.astype(np.int16)).max(axis=(1, 2))
        is_close = differences <= _MAX_RESIZED_PIXEL_DIFFERENCE
        return any(
            (difference <= _MAX_PIXEL_DIFFERENCE or candidates[index].size != features.size)
            and compute_edges(thumbnails[index]) @ compute_edges(features.thumbnail) >= _MIN_COSINE_SIMILARITY
            for index, difference in zip(indices[is_close], differences[is_close], strict=True)
        )


def _get_brightness_bucket(features: PerceptualFeatures) -> int:
    return int(features.color.mean() // _MAX_COLOR_DIFFERENCE)
