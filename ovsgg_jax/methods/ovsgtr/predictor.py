"""Prediction with OvSGTR. Ranking compiles separately, so that new options do not recompile the detector.

The edge head is OvSGTR's relation classifier. The published protocol reproduces the authors' evaluation.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import PIL.Image
from jax.tree_util import Partial
from jaxtyping import Array, Float

from ovsgg_jax.compilation import lazy_jit
from ovsgg_jax.detectors.detections import Detections, ScoreThresholds
from ovsgg_jax.detectors.export_spec import ExportSpec
from ovsgg_jax.detectors.grounding_dino import GroundingDinoDetector, GroundingDinoDetectorOutput
from ovsgg_jax.graphs import Names
from ovsgg_jax.inference.batching import stack_and_shard
from ovsgg_jax.inference.method import InputAnnotationKind, PredictorSettings
from ovsgg_jax.inference.ranking import RankedPairs, select_top_pairs
from ovsgg_jax.models.inputs import PaddedImage, Prompt, Targets
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import OvSGTR
from ovsgg_jax.ops.chunks import CHUNK_ROWS, map_rows
from ovsgg_jax.ops.nms import compute_nms_mask
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel


class OvSGTRPredictor:
    """The `MethodPredictor` of an `OvSGTRModel`."""

    accepts_detector: ClassVar[bool] = False
    image_is_optional: ClassVar[bool] = False
    requires_ordered_batches: ClassVar[bool] = False

    def __init__(self, model: OvSGTRModel, settings: PredictorSettings) -> None:
        self._detector = GroundingDinoDetector(model, settings.dtype)
        self._network = self._detector.network
        self._edge_params = self._detector.model.params["edge_head"]
        self._use_published_protocol = settings.use_published_protocol
        self.objects, self.predicates = model.objects, model.predicates
        self.seen_class_names = tuple(
            name for name in model.objects + model.predicates if name not in model.novel
        )
        self.max_boxes = self._detector.query_count
        self.fingerprint_parts = self._detector.fingerprint_parts

    def needs_images(self, annotation_kind: InputAnnotationKind) -> bool:
        return True

    def get_thresholds(
        self, min_score: float | None, annotation_kind: InputAnnotationKind
    ) -> ScoreThresholds:
        return ScoreThresholds(relation=min_score or 0, object=math.inf if min_score is None else min_score)

    def encode_vocabulary(self, objects: Names, predicates: Names) -> Prompt:
        return self._detector.model.build_prompt(objects, predicates, self._network.dtype)

    def preprocess_image(
        self, image: PIL.Image.Image | None, aspect_ratio: float, annotation_kind: InputAnnotationKind
    ) -> PaddedImage:
        assert image is not None
        return self._detector.preprocess_image(image)

    def rank_batch(
        self,
        inputs: Sequence[PaddedImage],
        vocabulary: Prompt,
        targets: Targets | None,
        pair_count: int,
        thresholds: ScoreThresholds,
    ) -> tuple[Detections, RankedPairs]:
        outputs = self._detector.run_batch(stack_and_shard(inputs), vocabulary)
        return rank_batch_relations(
            self._network,
            self._edge_params,
            outputs,
            vocabulary,
            targets,
            pair_count,
            self._use_published_protocol,
        )

    def build_export_spec(
        self, vocabulary: Prompt, pair_count: int, thresholds: ScoreThresholds
    ) -> ExportSpec:
        def rank_image(
            edge_params: Params, output: GroundingDinoDetectorOutput, prompt: Prompt, aspect_ratio: Array
        ) -> tuple[Detections, RankedPairs]:
            return _rank_image_relations(
                self._network, edge_params, output, prompt, None, pair_count, self._use_published_protocol
            )

        return self._detector.build_export_spec(vocabulary, Partial(rank_image, self._edge_params))


@lazy_jit(static_argnums=[0, 5, 6])
def rank_batch_relations(
    network: OvSGTR,
    edge_params: Params,
    outputs: GroundingDinoDetectorOutput,
    prompt: Prompt,
    targets: Targets | None,
    pair_count: int,
    use_published_protocol: bool,
) -> tuple[Detections, RankedPairs]:
    """Returns each image's detections and top pairs.

    Args:
        network: The Flax module.
        edge_params: The parameters of its edge head.
        outputs: The detector's outputs for the batch.
        prompt: The object classes and predicates, which the batch shares.
        targets: The batch's input boxes, or None to detect objects.
        pair_count: The number of pairs to rank for each image.
        use_published_protocol: Whether to apply NMS to input boxes and to pair a box with itself under two
            classes, as the authors do.
    """

    def rank_image(
        output: GroundingDinoDetectorOutput, image_targets: Targets | None
    ) -> tuple[Detections, RankedPairs]:
        return _rank_image_relations(
            network, edge_params, output, prompt, image_targets, pair_count, use_published_protocol
        )

    return jax.vmap(rank_image)(outputs, targets)


def compute_predicate_scores(
    network: OvSGTR,
    edge_params: Params,
    output: GroundingDinoDetectorOutput,
    prompt: Prompt,
    detections: Detections,
) -> Float[Array, "detections detections predicates"]:
    """Applies the edge head to all ordered pairs of one image's `detections`, in chunks of subjects.

    The other arguments are those of `rank_batch_relations`, without a batch axis.
    """
    features = output.get_detection_features(prompt, detections)
    labels = prompt.object_labels[detections.class_indices]

    def score_subjects(subject_features: Array, subject_labels: Array) -> Array:
        head = network.bind({"params": {"edge_head": edge_params}}).edge_head
        edge_features = head.compute_features(subject_features[:, None], features, output.relation_features)
        logits = head.compute_logits(edge_features, output.text_features, subject_labels[:, None], labels)
        return head.compute_scores(logits, prompt)

    return map_rows(score_subjects, features, labels, chunk_size=max(1, CHUNK_ROWS // len(features)))


def _rank_image_relations(
    network: OvSGTR,
    edge_params: Params,
    output: GroundingDinoDetectorOutput,
    prompt: Prompt,
    targets: Targets | None,
    pair_count: int,
    use_published_protocol: bool,
) -> tuple[Detections, RankedPairs]:
    detections = output.select_detections(prompt, targets)
    if use_published_protocol and targets is not None:
        nms_mask = compute_nms_mask(detections.boxes_xyxy, detections.class_indices)
        detections = dataclasses.replace(detections, valid_mask=detections.valid_mask & nms_mask)
    scores = compute_predicate_scores(network, edge_params, output, prompt, detections)
    pairs = select_top_pairs(detections, scores, pair_count, allow_same_query=use_published_protocol)
    return detections, pairs
