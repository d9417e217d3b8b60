"""OvSGTR's data augmentation: random crops, horizontal flips and rescaling.

An augmentation is sampled from the annotations alone, so its output size is known before the image is read.
"""

import dataclasses
import re
from collections.abc import Container
from typing import NamedTuple

import numpy as np
import PIL.Image

from ovsgg_jax.datasets.targets import shuffle_relations
from ovsgg_jax.export.runtime.geometry import ImageSize, compute_resized_size
from ovsgg_jax.graphs import Node, SceneGraph, normalize_name
from ovsgg_jax.training.annotation_filter import crop_graph

_LEFT_OR_RIGHT = re.compile(r"(?<![a-z])(left|right)")
_SCALES = np.linspace(0.6, 1, 11)  # 480, 512, ..., 800 pixels for a short side of 800.
# A crop's side lengths are in `_CROP_SIDE_RANGE`, in pixels of the image resized to one of these short sides.
_CROP_REFERENCE_SIDES = (400, 500, 600)
_CROP_SIDE_RANGE = (384, 600)
_MAX_CROP_ATTEMPTS = 10


@dataclasses.dataclass(frozen=True)
class AugmentationConfig:
    """The keys of `config.data` that control augmentation. The field names must equal those keys.

    Attributes:
        short_side: The largest length in pixels to which an image's short side is resized.
        long_side: The maximum length of its long side.
        max_boxes: An image with more boxes gets a random subset of this size.
        flip: Whether to flip half of the images horizontally.
        crop: Whether to crop half of the images.
        rescale: Whether to sample the short side from 60% to 100% of `short_side`.
    """

    short_side: int = 800
    long_side: int = 1333
    max_boxes: int = 100
    flip: bool = True
    crop: bool = True
    rescale: bool = True


class AugmentedView(NamedTuple):
    """One sampled augmentation of an image.

    Attributes:
        original: The annotations before augmentation.
        graph: The augmented annotations, in pixels relative to `crop_box`.
        crop_box: The (x1, y1, x2, y2) region of the original image.
        is_flipped: Whether the crop is flipped horizontally.
        size: The (height, width) to which the crop is resized.
    """

    original: SceneGraph
    graph: SceneGraph
    crop_box: tuple[int, int, int, int]
    is_flipped: bool
    size: ImageSize

    def transform_image(self, image: PIL.Image.Image) -> PIL.Image.Image:
        """Crops, resizes and flips `image`, which may have another resolution than its annotations."""
        scale = (image.width / self.original.width, image.height / self.original.height) * 2
        x1, y1, x2, y2 = np.multiply(self.crop_box, scale).clip(0, image.size * 2).tolist()
        image = image.resize(self.size[::-1], PIL.Image.Resampling.BILINEAR, (x1, y1, x2, y2))
        return image.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT) if self.is_flipped else image


def sample_view(
    original: SceneGraph,
    config: AugmentationConfig,
    allowed_objects: Container[str],
    allowed_predicates: Container[str],
    rng: np.random.Generator,
) -> AugmentedView:
    """Samples an augmentation of one image.

    Args:
        original: The image's annotations.
        config: Which augmentations to apply.
        allowed_objects: The normalized object names that a flip may produce.
        allowed_predicates: The normalized predicates that a flip may produce.
        rng: The source of randomness.
    """
    graph, crop_box = original, (0, 0, original.width, original.height)
    if config.crop and rng.random() < 0.5:
        for _ in range(_MAX_CROP_ATTEMPTS):
            candidate_box = _sample_crop_box(original, rng)
            cropped_graph = crop_graph(original, candidate_box)
            if cropped_graph.relations:
                graph, crop_box = cropped_graph, candidate_box
                break
    if len(graph.objects) > config.max_boxes:
        # `keep` selects objects by index.
        graph = graph.keep(rng.permutation(len(graph.objects))[: config.max_boxes].tolist())
    graph = shuffle_relations(graph, rng)

    flipped_graph = None
    if config.flip and rng.random() < 0.5:
        flipped_graph = flip_graph(graph, allowed_objects, allowed_predicates)
    scale = _SCALES[rng.integers(len(_SCALES))] if config.rescale else 1
    size = compute_resized_size(graph.height, graph.width, round(scale * config.short_side), config.long_side)
    return AugmentedView(original, flipped_graph or graph, crop_box, flipped_graph is not None, size)


def flip_graph(
    graph: SceneGraph, allowed_objects: Container[str], allowed_predicates: Container[str]
) -> SceneGraph | None:
    """Flips the boxes horizontally, and swaps "left" and "right" in names such as "left of" or "left hand".

    Args:
        graph: The annotations to flip.
        allowed_objects: The normalized object names that the result may have.
        allowed_predicates: The normalized predicates that the result may have.

    Returns:
        The flipped graph, or None if it would have a name that is not allowed.
    """

    def flip_node(node: Node) -> Node:
        x1, y1, x2, y2 = node.box
        return Node(_swap_left_and_right(node.name), (graph.width - x2, y1, graph.width - x1, y2))

    nodes = tuple(map(flip_node, graph.objects))
    relations = tuple(
        dataclasses.replace(relation, predicate=_swap_left_and_right(relation.predicate))
        for relation in graph.relations
    )
    if any(node.name not in allowed_objects for node in nodes):
        return None
    if any(relation.predicate not in allowed_predicates for relation in relations):
        return None
    return dataclasses.replace(graph, objects=nodes, relations=relations)


def _swap_left_and_right(name: str) -> str:
    return _LEFT_OR_RIGHT.sub(lambda match: "right" if match[0] == "left" else "left", normalize_name(name))


def _sample_crop_box(graph: SceneGraph, rng: np.random.Generator) -> tuple[int, int, int, int]:
    reference_side = _CROP_REFERENCE_SIDES[rng.integers(len(_CROP_REFERENCE_SIDES))]
    scale = min(graph.width, graph.height) / reference_side
    min_side, max_side = _CROP_SIDE_RANGE

    def sample_interval(image_side: int) -> tuple[int, int]:
        length = max(round(rng.uniform(min_side * scale, min(max_side * scale, image_side))), 1)
        start = int(rng.integers(image_side - length + 1))
        return start, start + length

    (x1, x2), (y1, y2) = sample_interval(graph.width), sample_interval(graph.height)
    return x1, y1, x2, y2
