"""The shared predictor of methods that run a small relation scorer on a frozen detector's output.

A relation scorer is the network that scores each predicate for each pair of detections. `annotation_kind` is
what the caller supplies with each image: "nothing" (SGDet), "boxes" (SGCls) or "objects" (PredCls).
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jax.tree_util import Partial
from jaxtyping import Array, Float, UInt8

from ovsgg_jax.compilation import lazy_jit
from ovsgg_jax.detectors.base import ClassPrompt, Detector, DetectorInputs, DetectorOutput
from ovsgg_jax.detectors.detections import Detections, ScoreThresholds, convert_targets_to_detections
from ovsgg_jax.detectors.export_spec import ExportSpec
from ovsgg_jax.graphs import Names
from ovsgg_jax.inference.batching import stack_and_shard
from ovsgg_jax.inference.method import InputAnnotationKind
from ovsgg_jax.inference.postprocessing import build_score_thresholds
from ovsgg_jax.inference.ranking import (
    RankedPairs,
    prune_to_spanning_forest,
    select_top_pairs,
)
from ovsgg_jax.inference.vocabulary import EmbedTexts, VocabularyEmbeddings, embed_vocabulary
from ovsgg_jax.models.inputs import PADDING, Targets
from ovsgg_jax.models.layers import Params


class ScorerInputs(NamedTuple):
    """What a relation scorer can read about one image.

    Attributes:
        detections: The detected or input objects.
        has_input_boxes: Whether the caller supplied the boxes. It is a Python bool.
        vocabulary: The embeddings of the object classes and predicates.
        aspect_ratio: The image's width divided by its height.
        detector_output: The detector's per-query features and boxes, or None if no image was read.
        class_prompt: The detector's encoding of the object classes, or None if no image was read.
        image_tokens: The output of the scorer's own image encoder, or None if there is none or no image.
    """

    detections: Detections
    has_input_boxes: bool
    vocabulary: VocabularyEmbeddings
    aspect_ratio: Float[Array, ""]
    detector_output: DetectorOutput | None
    class_prompt: ClassPrompt | None
    image_tokens: Float[Array, "tokens dim"] | None


class ScorerImageEncoder(Protocol):
    """A scorer's own image encoder, which reads the full image, resized to a square."""

    @property
    def image_size(self) -> int:
        """The side of that square in pixels."""

    def preprocess_image(self, image: PIL.Image.Image) -> UInt8[np.ndarray, "size size 3"]:
        """Resizes the RGB `image` bicubically."""

    @property
    def encode_batch(self) -> Partial:
        """A traceable function from a batch of resized images to their tokens, bound to its weights."""


class _ImageInputs(NamedTuple):
    aspect_ratio: Float[np.ndarray, "*batch"]
    detector_inputs: DetectorInputs | None = None
    scorer_pixels: UInt8[np.ndarray, "*batch size size 3"] | None = None


class EncodedVocabulary(NamedTuple):
    """The object classes and predicates of a call, as `ScorerPredictor` reads them."""

    objects: Names  # The detector encodes them later, and only if it runs.
    embeddings: VocabularyEmbeddings


class _RankingConfig(NamedTuple):
    """The static arguments of ranking."""

    network: nn.Module
    predictor_class: "type[ScorerPredictor]"
    pair_count: int


class ScorerPredictor(abc.ABC):
    """A `MethodPredictor` for a detector followed by a relation scorer.

    A subclass implements `score_predicates` and `needs_images`, and sets `fingerprint_parts`.

    Args:
        model: A `StoredModel` that is also a `NameEncoder`.
        network: The scorer's Flax module, whose parameters are `model.params`.
        detector: The detector.
        embed_texts: The text encoder that `model` encodes names with.
        image_encoder: The scorer's own image encoder, if it has one.
    """

    accepts_detector: ClassVar[bool] = False
    image_is_optional: ClassVar[bool] = False
    requires_ordered_batches: ClassVar[bool] = False
    prunes_to_forest_by_default: bool  # whether `prune_to_spanning_forest` applies if `min_score` is None
    fingerprint_parts: Any

    def __init__(
        self,
        model: Any,
        network: nn.Module,
        detector: Detector,
        embed_texts: EmbedTexts,
        image_encoder: ScorerImageEncoder | None = None,
    ) -> None:
        self._model = model
        self._network = network
        self._detector = detector
        self._embed_texts = embed_texts
        self._image_encoder = image_encoder
        self._params = jax.device_put(model.params)
        self.objects: Names = model.objects
        self.predicates: Names = model.predicates
        self.seen_class_names: Names = model.objects + model.predicates
        self.max_boxes = detector.max_boxes

    @staticmethod
    def rescore_detections(
        params: Params,
        vocabulary: VocabularyEmbeddings,
        image_tokens: Float[Array, "tokens dim"] | None,
        detections: Detections,
    ) -> Detections:
        """Returns one image's detected boxes with their final scores, in descending order, under `jit`.

        Args:
            params: The model's parameters.
            vocabulary: The result of `encode_vocabulary`.
            image_tokens: The output of the scorer's own image encoder, if it has one.
            detections: The detector's top boxes, before any threshold.
        """
        return detections

    @staticmethod
    @abc.abstractmethod
    def score_predicates(
        scorer: Any, inputs: ScorerInputs
    ) -> Float[Array, "detections detections predicates"]:
        """Returns one image's predicate scores, which are 0 for padding predicates. It runs under `jit`.

        Args:
            scorer: The network, bound to its parameters.
            inputs: The image's detections and features.
        """

    @staticmethod
    def filter_pairs(pairs: RankedPairs, inputs: ScorerInputs, thresholds: ScoreThresholds) -> RankedPairs:
        """Masks out those of one image's `pairs` that the method's own filters reject. It runs under `jit`.

        Args:
            pairs: The ranked pairs, before they are pruned to a spanning forest.
            inputs: The image's detections and features.
            thresholds: The result of `get_thresholds`.
        """
        return pairs

    @abc.abstractmethod
    def needs_images(self, annotation_kind: InputAnnotationKind) -> bool:
        """Returns whether prediction reads pixels when the caller supplies `annotation_kind`."""

    def needs_detector(self, annotation_kind: InputAnnotationKind) -> bool:
        """Returns whether the detector runs on an image when the caller supplies `annotation_kind`."""
        return self.needs_images(annotation_kind)

    def get_thresholds(
        self, min_score: float | None, annotation_kind: InputAnnotationKind
    ) -> ScoreThresholds:
        return build_score_thresholds(min_score, annotation_kind, self.prunes_to_forest_by_default)

    def encode_vocabulary(self, objects: Names, predicates: Names) -> EncodedVocabulary:
        embeddings = embed_vocabulary(self._model, objects, predicates, self._embed_texts)
        return EncodedVocabulary(objects, embeddings)

    def preprocess_image(
        self, image: PIL.Image.Image | None, aspect_ratio: float, annotation_kind: InputAnnotationKind
    ) -> _ImageInputs:
        ratio = np.array(aspect_ratio, np.float32)
        if image is None:
            return _ImageInputs(ratio)
        detector_inputs = (
            self._detector.preprocess_image(image) if self.needs_detector(annotation_kind) else None
        )
        scorer_pixels = self._image_encoder.preprocess_image(image) if self._image_encoder else None
        return _ImageInputs(ratio, detector_inputs, scorer_pixels)

    def rank_batch(
        self,
        inputs: Sequence[_ImageInputs],
        vocabulary: EncodedVocabulary,
        targets: Targets | None,
        pair_count: int,
        thresholds: ScoreThresholds,
    ) -> tuple[Detections, RankedPairs]:
        batch = stack_and_shard(inputs)
        outputs = class_prompt = image_tokens = None
        if batch.detector_inputs is not None:
            class_prompt = self._detector.encode_classes(vocabulary.objects)
            outputs = self._detector.run_batch(batch.detector_inputs, class_prompt)
        if self._image_encoder and batch.scorer_pixels is not None:
            image_tokens = self._image_encoder.encode_batch(batch.scorer_pixels)
        return _rank_batch_relations(
            _RankingConfig(self._network, type(self), pair_count),
            thresholds,
            self._params,
            vocabulary.embeddings,
            outputs,
            class_prompt,
            batch.aspect_ratio,
            targets,
            image_tokens,
        )

    def build_export_spec(
        self, vocabulary: EncodedVocabulary, pair_count: int, thresholds: ScoreThresholds
    ) -> ExportSpec:
        config = _RankingConfig(self._network, type(self), pair_count)
        rank_image = functools.partial(_rank_image_relations, config, thresholds)
        class_prompt = self._detector.encode_classes(vocabulary.objects)
        postprocess = Partial(rank_image, self._params, vocabulary.embeddings)
        if self._image_encoder is None:
            return self._detector.build_export_spec(class_prompt, postprocess)

        def run(detect: Partial, encode_batch: Partial, rank: Partial, *inputs: Array) -> Any:
            *detector_inputs, scorer_pixels = inputs
            return rank(*detect(*detector_inputs), image_tokens=encode_batch(scorer_pixels[None])[0])

        spec = self._detector.build_export_spec(class_prompt, Partial(lambda *outputs: outputs))
        return spec._replace(
            run=Partial(run, spec.run, self._image_encoder.encode_batch, postprocess),
            scorer_image_size=self._image_encoder.image_size,
        )


@lazy_jit(static_argnums=[0], prefers_eigen=True, fuses_softmax=False)
def _rank_batch_relations(
    config: _RankingConfig,
    thresholds: ScoreThresholds,
    params: Params,
    vocabulary: VocabularyEmbeddings,
    detector_outputs: DetectorOutput | None,
    class_prompt: ClassPrompt | None,
    aspect_ratios: Float[Array, "batch"],
    targets: Targets | None,
    image_tokens: Float[Array, "batch tokens dim"] | None,
) -> tuple[Detections, RankedPairs]:
    """Applies `_rank_image_relations` to a batch. It compiles separately from the much larger detector."""
    rank_image = functools.partial(_rank_image_relations, config, thresholds, params, vocabulary)
    return jax.vmap(rank_image, (0, None, 0, 0, 0))(
        detector_outputs, class_prompt, aspect_ratios, targets, image_tokens
    )


def _rank_image_relations(
    config: _RankingConfig,
    thresholds: ScoreThresholds,
    params: Params,
    vocabulary: VocabularyEmbeddings,
    detector_output: DetectorOutput | None,
    class_prompt: ClassPrompt | None,
    aspect_ratio: Float[Array, ""],
    targets: Targets | None = None,
    image_tokens: Float[Array, "tokens dim"] | None = None,
) -> tuple[Detections, RankedPairs]:
    predictor_class = config.predictor_class
    if detector_output is None:
        assert targets is not None
        detections = convert_targets_to_detections(targets)
    else:
        rescore = functools.partial(predictor_class.rescore_detections, params, vocabulary, image_tokens)
        detections = detector_output.select_detections(class_prompt, targets, thresholds, rescore)
    inputs = ScorerInputs(
        detections, targets is not None, vocabulary, aspect_ratio, detector_output, class_prompt, image_tokens
    )
    scores = predictor_class.score_predicates(config.network.bind({"params": params}), inputs)
    pairs = select_top_pairs(detections, scores, config.pair_count)
    pairs = predictor_class.filter_pairs(pairs, inputs, thresholds)
    pairs = prune_to_spanning_forest(pairs, detections, thresholds.prune_to_forest)

    # The geometric mean of a triplet's three scores puts it on the scale of the detection scores. With
    # input classes two of the three are 1, so the product is already on that scale.
    has_predicted_classes = targets is None or (targets.valid_mask & (targets.class_indices == PADDING)).any()
    triplet_scores = jnp.where(has_predicted_classes, jnp.cbrt(pairs.scores), pairs.scores)
    return detections, dataclasses.replace(pairs, scores=triplet_scores)
