"""Grounding DINO, standalone or as part of an OvSGTR model, as a `Detector`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import PIL.Image
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ovsgg_jax.compilation import lazy_jit
from ovsgg_jax.datasets.size_buckets import compute_inference_buckets, resize_and_pad
from ovsgg_jax.detectors.base import MAX_INPUT_BOXES, ClassScores, DetectorOptions
from ovsgg_jax.detectors.detections import Detections, Rescore, ScoreThresholds, select_top_detections
from ovsgg_jax.detectors.export_spec import ExportSpec
from ovsgg_jax.export.runtime.geometry import compute_resized_size, select_size_bucket
from ovsgg_jax.export.runtime.preprocessing import BucketPreprocessing
from ovsgg_jax.models.inputs import PADDING, PaddedImage, Prompt, Targets, average_name_tokens
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.matching import match_targets
from ovsgg_jax.models.ovsgtr import OvSGTR
from ovsgg_jax.models.prompts import tokenize_prompt
from ovsgg_jax.ops.boxes import convert_cxcywh_to_xyxy
from ovsgg_jax.ops.devices import replicate_on_devices
from ovsgg_jax.storage.hashing import compute_checksum
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel


@flax.struct.dataclass
class GroundingDinoDetectorOutput:
    """Grounding DINO's `DetectorOutput`: the last decoder layer's outputs."""

    features: Float[Array, "queries embed_dim"]
    boxes_cxcywh: Float[Array, "queries 4"]  # normalized by the image size
    relation_features: Float[Array, "relation_queries embed_dim"]
    text_features: Float[Array, "tokens embed_dim"]

    @property
    def token_logits(self) -> Float[Array, "queries tokens"]:
        return self.features @ self.text_features.T

    def compute_class_scores(self, prompt: Prompt) -> ClassScores:
        scores = average_name_tokens(jax.nn.sigmoid(self.token_logits), prompt.object_tokens)
        return ClassScores(convert_cxcywh_to_xyxy(self.boxes_cxcywh), scores)

    def select_detections(
        self,
        prompt: Prompt,
        targets: Targets | None,
        thresholds: ScoreThresholds | None = None,
        rescore: Rescore | None = None,
    ) -> Detections:
        """Implements `DetectorOutput.select_detections`. It applies only NMS, and ignores `thresholds`."""
        boxes_xyxy, scores = self.compute_class_scores(prompt)
        if targets is None:
            detections = select_top_detections(scores, boxes_xyxy, prompt.object_labels > 0)
            return rescore(detections) if rescore else detections
        query_indices = match_targets(self.token_logits, self.boxes_cxcywh, targets, prompt)
        is_labeled, matched_scores = targets.class_indices != PADDING, scores[query_indices]
        return Detections(
            query_indices=query_indices,
            class_indices=jnp.where(is_labeled, targets.class_indices, matched_scores.argmax(axis=1)),
            scores=jnp.where(is_labeled, 1, matched_scores.max(axis=1)),
            boxes_xyxy=convert_cxcywh_to_xyxy(targets.boxes),
            valid_mask=targets.valid_mask,
        )

    def get_detection_features(
        self, prompt: Prompt, detections: Detections
    ) -> Float[Array, "detections embed_dim"]:
        return self.features[detections.query_indices]


class GroundingDinoDetector:
    """Grounding DINO.

    `Detector` documents the methods.

    Args:
        model: An OvSGTR, or a standalone Grounding DINO. Its relation classifier is not used.
        dtype: The dtype of the matrix multiplications.
        options: Only `max_image_sides` applies.

    Attributes:
        model: The model, with its parameters on the devices and the effective image sides.
        network: The Flax module.
        query_count: The number of object queries.
    """

    def __init__(self, model: OvSGTRModel, dtype: DTypeLike, options: DetectorOptions | None = None) -> None:
        short_side, long_side = model.short_side, model.long_side
        if options is not None and options.max_image_sides is not None:
            short_side, long_side = map(min, (short_side, long_side), options.max_image_sides)
        # A standalone Grounding DINO has no predicate projection, so it gets an unused placeholder.
        params = {"predicate_projection": model.params["object_projection"], **model.params}
        self.model = dataclasses.replace(
            model, params=replicate_on_devices(params), short_side=short_side, long_side=long_side
        )
        self.network = OvSGTR(model.config, dtype)
        self.query_count = model.config.detector.num_queries
        self.max_boxes = min(self.query_count, MAX_INPUT_BOXES)
        self._size_buckets = compute_inference_buckets(short_side, long_side, self.query_count)
        self._get_prompt = functools.lru_cache(maxsize=16)(self._build_prompt)

    @functools.cached_property
    def checksum(self) -> str:
        return compute_checksum(jax.tree.leaves((self.model.params, self.model.config)))

    @property
    def fingerprint_parts(self) -> Any:
        return self.model.params, self.model.config, self.model.short_side, self.model.long_side

    def check_class_name(self, name: str) -> None:
        tokenize_prompt(self.model.tokenizer, [name], ())

    def encode_classes(self, names: tuple[str, ...]) -> Prompt:
        # OvSGTR was trained with its predicates in the prompt.
        return self._get_prompt(names, self.model.predicates if self.model.predicts_relations else ())

    def preprocess_image(self, image: PIL.Image.Image) -> PaddedImage:
        size = compute_resized_size(image.height, image.width, self.model.short_side, self.model.long_side)
        return resize_and_pad(image, size, select_size_bucket(size, self._size_buckets), self.query_count)

    def run_batch(self, inputs: PaddedImage, prompt: Prompt) -> GroundingDinoDetectorOutput:
        return run_grounding_dino(self.network, self.model.params, inputs, prompt)

    def precompute_class_embeddings(self, names: Sequence[str]) -> None:
        """Does nothing, because each image's classes are encoded together as one prompt."""

    def build_scoring_inputs(
        self, image: PIL.Image.Image, names: tuple[str, ...]
    ) -> tuple[PaddedImage, Prompt]:
        # This runs in worker threads, which do not inherit the caller's matmul precision.
        with jax.default_matmul_precision("highest"):
            return self.preprocess_image(image), self._build_prompt(names, ())

    def score_classes(self, batch: tuple[PaddedImage, Prompt]) -> ClassScores:
        return _compute_batch_class_scores(self.network, self.model.params, *batch)

    def build_export_spec(self, prompt: Prompt, postprocess: Partial) -> ExportSpec:
        def run(params: Params, prompt: Prompt, postprocess: Callable[..., Any], *inputs: Array) -> Any:
            # Rounding errors reorder queries with nearly equal scores. To match `Predictor`, this uses a
            # batch of one, and an optimization barrier where the predictor's first compiled program ends.
            images = PaddedImage(*(array[None] for array in inputs))
            outputs = jax.lax.optimization_barrier(run_grounding_dino(self.network, params, images, prompt))
            height, width = images.size[0]
            return postprocess(jax.tree.map(lambda array: array[0], outputs), prompt, width / height)

        # BERT is most of the weights, and is not needed once `prompt` is encoded.
        params = {key: value for key, value in self.model.params.items() if key not in ("bert", "edge_head")}
        preprocessing = BucketPreprocessing(
            self.model.short_side, self.model.long_side, self.query_count, self._size_buckets
        )
        return ExportSpec(preprocessing, Partial(run, params, prompt, postprocess))

    def _build_prompt(self, objects: tuple[str, ...], predicates: tuple[str, ...]) -> Prompt:
        # A closed-set model's detector also accepts any class, so `objects` replaces the model's own list.
        model = dataclasses.replace(self.model, objects=objects)
        return model.build_prompt(objects, predicates, self.network.dtype)


@lazy_jit(static_argnums=[0])
def run_grounding_dino(
    network: OvSGTR, params: Params, images: PaddedImage, prompt: Prompt
) -> GroundingDinoDetectorOutput:
    """Applies `network` with `params` to the batch `images`, which shares `prompt`."""
    return jax.vmap(functools.partial(_run_on_image, network, params), (0, None))(images, prompt)


@lazy_jit(static_argnums=[0])
def _compute_batch_class_scores(
    network: OvSGTR, params: Params, images: PaddedImage, prompts: Prompt
) -> ClassScores:
    def score_image(image: PaddedImage, prompt: Prompt) -> ClassScores:
        return _run_on_image(network, params, image, prompt).compute_class_scores(prompt)

    return jax.vmap(score_image)(images, prompts)


def _run_on_image(
    network: OvSGTR, params: Params, image: PaddedImage, prompt: Prompt
) -> GroundingDinoDetectorOutput:
    detector_output = network.bind({"params": params})(image, prompt)
    queries = detector_output.queries
    return GroundingDinoDetectorOutput(
        queries.contents[-1], queries.boxes[-1], detector_output.relations[-1], detector_output.text
    )
