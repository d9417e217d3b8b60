"""Lowers an `ExportSpec` with `jax.export`. Weights are arguments, so that several programs share them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from ovsgg_jax.detectors.detections import Detections, ScoreThresholds
from ovsgg_jax.detectors.export_spec import ExportSpec
from ovsgg_jax.export.runtime.preprocessing import Signatures
from ovsgg_jax.inference.postprocessing import OutputOptions, compute_output_mask, select_top_triplets
from ovsgg_jax.inference.ranking import RankedPairs
from ovsgg_jax.ops.platforms import portable

PLATFORMS = ("cpu", "cuda", "tpu")
# Maps each field of `Detections` to its key in the dict that the stages exchange. The export format fixes
# these keys.
_DETECTION_KEYS = {
    "query_indices": "queries",
    "class_indices": "names",
    "scores": "scores",
    "boxes_xyxy": "corners",
    "valid_mask": "real",
}


class ExportStage(NamedTuple):
    """A function with its weights. It is lowered to one program for each of `signatures`."""

    function: Partial
    signatures: Signatures

    @property
    def weights(self) -> list[Array]:
        return jax.tree.leaves(self.function)

    def lower_program(self, name: str) -> jax.export.Exported:
        """Lowers the function for the signature `name`, with the list of weights as its first argument."""

        def run_program(weights: list[Array], *inputs: Any) -> Any:
            return jax.tree.unflatten(jax.tree.structure(self.function), weights)(*inputs)

        weight_shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in self.weights]
        # `portable` traces the function once per platform.
        export = jax.export.export(jax.jit(portable(run_program)), platforms=PLATFORMS)
        return export(weight_shapes, *self.signatures[name])


def build_stages(
    spec: ExportSpec, predicate_count: int, options: OutputOptions, thresholds: ScoreThresholds
) -> dict[str, ExportStage]:
    """Returns the stages of an export in order, by their names in the manifest.

    Without `spec.crop_stages`, the only stage is "rank". With them, "find" detects the objects, "embed"
    encodes one crop, and "relate" ranks the object pairs.

    Args:
        spec: The pipeline to export.
        predicate_count: The number of predicates, without padding.
        options: Which relations the last stage outputs.
        thresholds: The minimum scores.
    """
    compute_graph = functools.partial(_compute_graph_arrays, predicate_count, options, thresholds)
    signatures, crop_stages = spec.preprocessing.get_signatures(), spec.crop_stages
    if size := spec.scorer_image_size:
        image_shape = jax.ShapeDtypeStruct((size, size, 3), np.uint8)
        signatures = {name: (*shapes, image_shape) for name, shapes in signatures.items()}
    if crop_stages is None:
        return {"rank": ExportStage(Partial(compute_graph, spec.run), signatures)}

    def detect_objects(run: Callable[..., Detections], *inputs: Array) -> dict[str, Array]:
        detections = run(*inputs)
        return {key: getattr(detections, field) for field, key in _DETECTION_KEYS.items()}

    def rank_crops(rank_pairs: Partial, arrays: dict[str, Array], *inputs: Array) -> dict[str, Array]:
        detections = Detections(**{field: arrays[key] for field, key in _DETECTION_KEYS.items()})
        return compute_graph(rank_pairs, detections, *inputs)

    detection_function = Partial(detect_objects, spec.run)
    embed_crop = cast(Partial, crop_stages.embed_crop)  # mypy treats a callable field as a method.
    crop_shape = jax.ShapeDtypeStruct((crop_stages.crop_size, crop_stages.crop_size, 3), np.uint8)
    detection_shapes = _trace_output_shapes(detection_function, *next(iter(signatures.values())))
    embedding = _trace_output_shapes(embed_crop, crop_shape)
    region_count = 1 + len(detection_shapes["scores"])
    rank_signature = (
        detection_shapes,
        jax.ShapeDtypeStruct((region_count, *embedding.shape), embedding.dtype),
        jax.ShapeDtypeStruct((), np.float32),  # the aspect ratio
    )
    return {
        "find": ExportStage(detection_function, signatures),
        "embed": ExportStage(embed_crop, {"embed": (crop_shape,)}),
        "relate": ExportStage(Partial(rank_crops, crop_stages.rank_pairs), {"relate": rank_signature}),
    }


def _trace_output_shapes(function: Partial, *inputs: Any) -> Any:
    outputs = jax.eval_shape(lambda function, *inputs: function(*inputs), function, *inputs)
    return jax.tree.map(lambda output: jax.ShapeDtypeStruct(output.shape, output.dtype), outputs)


def _compute_graph_arrays(
    predicate_count: int,
    options: OutputOptions,
    thresholds: ScoreThresholds,
    rank_pairs: Callable[..., tuple[Detections, RankedPairs]],
    *inputs: Any,
) -> dict[str, Array]:
    """Returns a graph as padded arrays. The two counts give the number of valid leading rows."""
    detections, pairs = rank_pairs(*inputs)
    triplets = select_top_triplets(pairs, predicate_count, options, thresholds)
    keep_mask = compute_output_mask(detections, triplets, thresholds)
    order, output_indices = jnp.argsort(~keep_mask, stable=True), jnp.cumsum(keep_mask) - 1
    triplet_columns = [
        output_indices[triplets.subject_indices],
        triplets.predicate_indices,
        output_indices[triplets.object_indices],
    ]
    return {
        "object_count": keep_mask.sum(),
        "names": detections.class_indices[order],  # indices into the manifest's "objects"
        "boxes": detections.boxes_xyxy[order],
        "object_scores": detections.scores[order],
        "triplet_count": triplets.valid_mask.sum(),
        "triplets": jnp.stack(triplet_columns, axis=1),
        "triplet_scores": triplets.scores,
    }
