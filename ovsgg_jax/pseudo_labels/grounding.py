"""Grounds caption triplets by running a detector on each image with the nouns of its captions."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ovsgg_jax.datasets.formats.captions import CaptionedImage
from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.detectors.base import ClassScores, Detector, DetectorOptions
from ovsgg_jax.detectors.loading import load_detector
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Names, SceneGraph, Triplet
from ovsgg_jax.inference.batching import get_array_shapes, map_batched, stack_and_shard
from ovsgg_jax.models.ovsgtr import parse_compute_dtype
from ovsgg_jax.ops.devices import get_default_batch_size
from ovsgg_jax.pseudo_labels.box_assignment import assign_boxes, build_pseudo_label, select_candidate_boxes
from ovsgg_jax.storage.hashing import set_serialized_repr

_MAX_IMAGE_SIDES = 600, 1000  # the short and long side that the original OvSGTR code uses for grounding


# Stored labels are identified by a hash of the repr, so it keeps the class and field names of release 0.1.0.
@set_serialized_repr("Parsed", source="photo")
class ParsedImage(NamedTuple):
    """A captioned image and the triplets of all its captions, including repeated ones."""

    source: CaptionedImage
    triplets: tuple[Triplet, ...]

    @property
    def nouns(self) -> Names:
        """The distinct subjects and objects, sorted."""
        return tuple(sorted({noun for triplet in self.triplets for noun in triplet[::2]}))


class _GroundingExample(NamedTuple):
    image: ParsedImage
    image_size: tuple[int, int]
    detector_inputs: Any


def load_grounding_detector(source: str, dtype: str, cache_features: bool) -> Detector:
    """Loads a detector with the preprocessing for pseudo labels.

    Args:
        source: The name or path of the detector.
        dtype: The name of the compute dtype.
        cache_features: Whether OWL-ViT stores its outputs in the feature cache.
    """
    # The OWL-ViT options are those of training, which shares the feature cache.
    options = DetectorOptions(
        tile_panoramas=False,
        float16_features=True,
        cache_features=cache_features,
        max_image_sides=_MAX_IMAGE_SIDES,
    )
    return load_detector(source, parse_compute_dtype(dtype), options)


def ground_captions(
    images: Sequence[ParsedImage], detector: Detector, min_score: float
) -> Iterator[SceneGraph | InputError]:
    """Runs `detector` once on each image, and assigns boxes to its triplets.

    Args:
        images: The images and their triplets.
        detector: The result of `load_grounding_detector`.
        min_score: The minimum detection score of a box.

    Yields:
        In the order of `images`, each pseudo label or the error that preprocessing raised.
    """

    def preprocess_image(image: ParsedImage) -> _GroundingExample:
        pixels = open_image(image.source.image)
        try:
            return _GroundingExample(image, pixels.size, detector.build_scoring_inputs(pixels, image.nouns))
        except InputError as error:
            raise InputError(f"{image.source.image}: {error}") from None

    def run_batch(examples: list[_GroundingExample]) -> ClassScores:
        with jax.default_matmul_precision("highest"):  # as in training, which shares the feature cache
            return detector.score_classes(stack_and_shard([example.detector_inputs for example in examples]))

    def build_label(example: _GroundingExample, output: ClassScores) -> SceneGraph:
        image, (boxes_xyxy, scores) = example.image, map(np.asarray, output)
        candidates = {
            noun: select_candidate_boxes(noun, boxes_xyxy, scores[:, index], min_score)
            for index, noun in enumerate(image.nouns)
        }
        return build_pseudo_label(image.source, example.image_size, assign_boxes(image.triplets, candidates))

    def get_batch_key(example: _GroundingExample) -> Hashable:
        return get_array_shapes(example.detector_inputs)

    detector.precompute_class_embeddings(sorted({noun for image in images for noun in image.nouns}))
    return map_batched(
        images, preprocess_image, run_batch, build_label, get_default_batch_size(), get_batch_key
    )
