"""Prediction with ovsgg_jax, from an image file to 100 triplets."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.speed.settings import STREAMED_BATCH_COUNT, ImageSize, build_object_classes
from ovsgg_jax.compilation import configure_compilation
from ovsgg_jax.graphs import VG150_PREDICATES, read_graphs
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.weights.hub import resolve_model


def build_prediction_workload(
    model_directory: Path,
    dtype: str,
    image_directory: Path,
    class_count: int | None,
    resized_size: ImageSize | None = None,
    batch_size: int = 1,
) -> Callable[[], object]:
    """Returns a workload that predicts scene graphs. DPA-SGG gets ground-truth objects, as in its paper.

    Args:
        model_directory: The model to load.
        dtype: The predictor's `dtype`.
        image_directory: An output of `inputs.write_annotated_images` with one image.
        class_count: The number of object classes, with VG150's predicates. None selects the default classes.
        resized_size: Replaces OvSGTR's `short_side` and `long_side`.
        batch_size: If above 1, the workload streams `STREAMED_BATCH_COUNT` batches of copies of the image.
    """
    configure_compilation()
    model: Any = resolve_model(model_directory)
    if resized_size:
        model = dataclasses.replace(model, short_side=resized_size[0], long_side=resized_size[1])
    predictor = Predictor(model, dtype, batch_size=batch_size)
    (graph,) = read_graphs(image_directory / "graphs.jsonl")
    image_path = str(graph.image)
    vocabulary = (
        (None, None) if class_count is None else (build_object_classes(class_count), VG150_PREDICATES)
    )
    options: dict[str, Any] = {"top_k": 100, "min_score": 0}
    if model.kind == "dpa":
        options["boxes"] = [node.box for node in graph.objects]
        options["names"] = [node.name for node in graph.objects]
    if batch_size == 1:
        return lambda: predictor.predict(image_path, *vocabulary, **options)
    image_paths = [image_path] * batch_size * STREAMED_BATCH_COUNT
    return lambda: len(list(predictor.predict_many(image_paths, *vocabulary, **options)))
