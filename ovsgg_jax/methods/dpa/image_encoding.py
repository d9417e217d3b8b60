"""Embeds annotated images and their ground-truth boxes with the frozen encoder, through the feature cache.

`model.towers` names the image and text encoders.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict
from tqdm import tqdm

from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.datasets.targets import build_targets
from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.graphs import Names, SceneGraph, deduplicate_names
from ovsgg_jax.inference.batching import map_prefetched
from ovsgg_jax.methods.dpa.predictor import build_input_detections, get_detection_capacity
from ovsgg_jax.methods.dpa.region_encoder import RegionEmbeddings, RegionEncoder
from ovsgg_jax.models.ovsgtr import parse_compute_dtype
from ovsgg_jax.weights.dual_encoder import DualEncoder


class EncodedImage(NamedTuple):
    """An annotated image with its embeddings.

    Attributes:
        graph: The ground truth.
        detections: The ground-truth boxes. Their class indices refer to `class_names`.
        class_names: The distinct object classes of `graph`.
        embeddings: The embedding of the full image and of each box, or None if the file is unreadable.
    """

    graph: SceneGraph
    detections: Detections
    class_names: Names
    embeddings: RegionEmbeddings | None


def build_region_encoder(config: ConfigDict, encoder: DualEncoder) -> RegionEncoder:
    """Returns a caching region encoder for `encoder`, which was loaded from `config.model.towers`."""
    dtype = parse_compute_dtype(config.model.dtype)
    return RegionEncoder(config.model.towers, encoder, dtype, cache_features=True)


def encode_images(
    graphs: Sequence[SceneGraph], region_encoder: RegionEncoder, skipped_inputs: SkippedInputLog
) -> Iterator[EncodedImage]:
    """Yields one `EncodedImage` per graph, in order.

    Args:
        graphs: The annotated images.
        region_encoder: Computes the embeddings, or reads them from the cache.
        skipped_inputs: Records each unreadable image.
    """
    images = map_prefetched(graphs, load_graph_image)
    progress = tqdm(images, "embeddings", len(graphs), leave=False, unit="image", disable=None)
    for graph, image in zip(graphs, progress, strict=True):
        class_names = deduplicate_names(node.name for node in graph.objects)
        capacity = get_detection_capacity(len(graph.objects))
        detections = build_input_detections(build_targets(graph, class_names, capacity))
        if isinstance(image, InputError):
            skipped_inputs.record(image)
            embeddings = None
        else:
            embeddings = region_encoder.embed_regions(image, detections, class_names)
        yield EncodedImage(graph, detections, class_names, embeddings)
