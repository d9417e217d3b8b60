"""Extracts the detector feature of every ground-truth box, with the same matching as prediction."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.datasets.targets import build_targets
from ovsgg_jax.detectors.base import ClassPrompt, Detector, DetectorInputs, DetectorOutput
from ovsgg_jax.detectors.detections import MAX_DETECTIONS, convert_targets_to_detections
from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.graphs import Names, SceneGraph
from ovsgg_jax.inference.batching import map_batched, stack_and_shard
from ovsgg_jax.models.inputs import Targets
from ovsgg_jax.ops.devices import get_default_batch_size
from ovsgg_jax.ops.padding import round_up
from ovsgg_jax.storage.cache import concatenate_on_disk
from ovsgg_jax.training.progress import report_feature_progress

type _Example = tuple[DetectorInputs, Targets]


def extract_box_features(
    graphs: Sequence[SceneGraph],
    objects: Names,
    detector: Detector,
    skipped_inputs: SkippedInputLog,
) -> tuple[list[SceneGraph], Float[np.ndarray, "boxes feature_dim"]]:
    """Runs the frozen detector on each image, and gathers the feature that best matches each box.

    Args:
        graphs: The annotated images.
        objects: The object classes, which include those of `graphs`.
        detector: The frozen detector.
        skipped_inputs: Records each unreadable image.

    Returns:
        The graphs whose images are readable, and a memory-mapped array with one row per box of those graphs.

    Raises:
        InputError: No image is readable.
    """

    def preprocess_graph(graph: SceneGraph) -> _Example:
        capacity = round_up(len(graph.objects), MAX_DETECTIONS)
        return detector.preprocess_image(load_graph_image(graph)), build_targets(graph, objects, capacity)

    def run_batch(examples: list[_Example]) -> Float[Array, "batch boxes feature_dim"]:
        inputs, targets = stack_and_shard(examples)
        with jax.default_matmul_precision("highest"):  # As in evaluation, which shares the feature cache.
            prompt = detector.encode_classes(objects)
            return _gather_box_features(detector.run_batch(inputs, prompt), prompt, targets)

    def remove_padding(example: _Example, features: np.ndarray) -> np.ndarray:
        _, targets = example
        return features[: targets.box_count]

    results = map_batched(graphs, preprocess_graph, run_batch, remove_padding, get_default_batch_size())
    readable_graphs: list[SceneGraph] = []

    def iterate_features() -> Iterator[np.ndarray]:
        """Yields the features of each readable image, and appends its graph to `readable_graphs`."""
        for graph, result in zip(graphs, report_feature_progress(results, len(graphs)), strict=True):
            if isinstance(result, InputError):
                skipped_inputs.record(result)
            else:
                readable_graphs.append(graph)
                yield result

    features = concatenate_on_disk(iterate_features())
    if not readable_graphs:
        raise InputError("no image in data.train can be read")
    return readable_graphs, features


@jax.jit
def _gather_box_features(
    outputs: DetectorOutput, prompt: ClassPrompt, targets: Targets
) -> Float[Array, "batch boxes feature_dim"]:
    def gather_image_features(
        output: DetectorOutput, image_targets: Targets
    ) -> Float[Array, "boxes feature_dim"]:
        return output.get_detection_features(prompt, convert_targets_to_detections(image_targets))

    return jax.vmap(gather_image_features)(outputs, targets)
