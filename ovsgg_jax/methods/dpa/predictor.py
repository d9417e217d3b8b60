"""Prediction with DPA-SGG. Boxes are cropped on the host, so a batch runs one image at a time.

Fusion combines the scores of the model's branches (`BranchScores`). `annotation_kind` is the kind of
annotation that the input supplies: "nothing", "boxes", or "objects" (boxes with classes).
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jax.tree_util import Partial
from jaxtyping import Array, Bool

from ovsgg_jax.datasets.targets import stack_trees
from ovsgg_jax.detectors.base import ClassPrompt, Detector, DetectorOutput, run_on_image
from ovsgg_jax.detectors.detections import Detections, ScoreThresholds, convert_targets_to_detections
from ovsgg_jax.detectors.export_spec import CropStages, ExportSpec
from ovsgg_jax.detectors.loading import load_detector
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Names
from ovsgg_jax.inference.method import InputAnnotationKind, PredictorSettings
from ovsgg_jax.inference.postprocessing import build_score_thresholds
from ovsgg_jax.inference.ranking import RankedPairs, prune_to_spanning_forest, select_top_pairs
from ovsgg_jax.methods.dpa.model import DpaModel
from ovsgg_jax.methods.dpa.network import BranchScores, FusionConfig, fuse_branch_scores
from ovsgg_jax.methods.dpa.prompt_scorer import PromptScorer
from ovsgg_jax.methods.dpa.region_encoder import RegionEncoder, gather_region_embeddings
from ovsgg_jax.models.inputs import PADDING, Targets
from ovsgg_jax.ops.padding import round_up
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT

_CAPACITY_MULTIPLE = 16


class _ImageInputs(NamedTuple):
    """Wraps an image, so that `id` distinguishes two examples that share one PIL image."""

    image: PIL.Image.Image


class DpaPredictor:
    """The `MethodPredictor` of a `DpaModel`.

    Without `settings.detector`, boxes come from the dual encoder if it is an OWL-ViT, or else from the
    default OWL-ViT.
    """

    accepts_detector: ClassVar[bool] = True
    image_is_optional: ClassVar[bool] = False
    # The prompts of a batch's uncached classes share packed text-encoder inputs, so image order affects
    # rounding. Encoding each class alone would avoid that, but would cost one padded encoder call per class.
    requires_ordered_batches: ClassVar[bool] = True

    def __init__(self, model: DpaModel, settings: PredictorSettings) -> None:
        encoder = model.load_encoder()
        self._fusion = model.fusion
        self._region_encoder = RegionEncoder(
            model.encoder_source, encoder, settings.dtype, model.cache_features
        )
        self._prompt_scorer = PromptScorer(model, encoder)
        encoder_detector = self._region_encoder.detector if settings.detector is None else None
        self._encoder_is_detector = encoder_detector is not None
        self._detector: Detector = encoder_detector or load_detector(
            OWLVIT if settings.detector is None else settings.detector, settings.dtype
        )

        self.objects, self.predicates = model.objects, model.predicates
        self.seen_class_names = model.objects + model.predicates
        self.max_boxes = self._detector.max_boxes
        detector_fingerprint_parts = "" if settings.detector is None else self._detector.fingerprint_parts
        self.fingerprint_parts: Any = (
            model.params,
            model.fusion,
            model.encoder_checksum,
            detector_fingerprint_parts,
        )

    def needs_images(self, annotation_kind: InputAnnotationKind) -> bool:
        return True

    def get_thresholds(
        self, min_score: float | None, annotation_kind: InputAnnotationKind
    ) -> ScoreThresholds:
        thresholds = build_score_thresholds(min_score, annotation_kind, prune_to_forest=True)
        # Scores are a softmax over the requested predicates, so no one threshold is valid for all lists.
        return (
            thresholds._replace(relation=0.0)
            if min_score is None and annotation_kind != "nothing"
            else thresholds
        )

    def encode_vocabulary(self, objects: Names, predicates: Names) -> tuple[Names, Names]:
        self._prompt_scorer.check_vocabulary(objects, predicates)
        return objects, predicates

    def preprocess_image(
        self, image: PIL.Image.Image | None, aspect_ratio: float, annotation_kind: InputAnnotationKind
    ) -> _ImageInputs:
        assert image is not None
        return _ImageInputs(image)

    def rank_batch(
        self,
        inputs: Sequence[_ImageInputs],
        vocabulary: tuple[Names, Names],
        targets: Targets | None,
        pair_count: int,
        thresholds: ScoreThresholds,
    ) -> tuple[Detections, RankedPairs]:
        (objects, predicates), targets = vocabulary, jax.device_get(targets)
        has_input_classes = _has_all_classes(targets)
        # A partial batch is padded with repeated examples, which need to run only once.
        row_by_id = {id(example): row for row, example in enumerate(inputs)}
        outputs_by_row = {}
        for row in row_by_id.values():
            image_targets = jax.tree.map(operator.itemgetter(row), targets)
            if has_input_classes:
                outputs_by_row[row] = build_input_detections(image_targets), None
            else:
                outputs_by_row[row] = self._detect_objects(
                    inputs[row].image, objects, image_targets, thresholds
                )
        max_count = max(int(detections.valid_mask.sum()) for detections, _ in outputs_by_row.values())
        capacity = get_detection_capacity(max_count)

        results = {}
        for row, (detections, output) in outputs_by_row.items():
            image, detections = inputs[row].image, _compact_detections(detections, capacity)
            embeddings = self._region_encoder.embed_regions(image, detections, objects, output)
            branch_scores = self._prompt_scorer.compute_branch_scores(
                embeddings, detections, image.width / image.height, objects, predicates
            )
            pairs = self._rank_all_predicates(detections, branch_scores, pair_count, thresholds)
            if not has_input_classes:  # The geometric mean puts a triplet on the scale of the detections.
                pairs = dataclasses.replace(pairs, scores=np.cbrt(pairs.scores))
            results[row] = detections, pairs
        return stack_trees([results[row_by_id[id(example)]] for example in inputs])

    def build_export_spec(
        self, vocabulary: tuple[Names, Names], pair_count: int, thresholds: ScoreThresholds
    ) -> ExportSpec:
        objects, predicates = vocabulary
        if self._region_encoder.detector is not None and not self._encoder_is_detector:
            raise InputError(
                "a DPA-SGG model on OWL-ViT can be exported only with that OWL-ViT's boxes; omit --detector"
            )

        def detect_objects(output: DetectorOutput, prompt: ClassPrompt, aspect_ratio: Array) -> Detections:
            return _select_detections(output, prompt, None, thresholds)

        def rank_embeddings(
            score_branches: Partial, detections: Detections, embeddings: Array, aspect_ratio: Array
        ) -> tuple[Detections, RankedPairs]:
            branch_scores = score_branches(embeddings, detections, aspect_ratio)
            pairs = self._rank_all_predicates(detections, branch_scores, pair_count, thresholds)
            return detections, dataclasses.replace(pairs, scores=jnp.cbrt(pairs.scores))

        def rank_detector_output(
            score_branches: Partial, output: DetectorOutput, prompt: ClassPrompt, aspect_ratio: Array
        ) -> tuple[Detections, RankedPairs]:
            detections = detect_objects(output, prompt, aspect_ratio)
            embeddings = gather_region_embeddings(output, prompt, detections)
            return rank_embeddings(score_branches, detections, embeddings, aspect_ratio)

        score_branches = self._prompt_scorer.build_export_function(objects, predicates)
        prompt = self._detector.encode_classes(objects)
        if self._encoder_is_detector:
            return self._detector.build_export_spec(prompt, Partial(rank_detector_output, score_branches))
        crop_size, embed_crop = self._region_encoder.build_export_function()
        crop_stages = CropStages(crop_size, embed_crop, Partial(rank_embeddings, score_branches))
        spec = self._detector.build_export_spec(prompt, Partial(detect_objects))
        return spec._replace(crop_stages=crop_stages)

    def _rank_all_predicates(
        self, detections: Detections, scores: BranchScores, pair_count: int, thresholds: ScoreThresholds
    ) -> RankedPairs:
        predicate_mask = np.ones(len(scores.global_cosines), bool)
        return rank_pairs(
            detections, scores, self._fusion, predicate_mask, pair_count, thresholds.prune_to_forest
        )

    def _detect_objects(
        self, image: PIL.Image.Image, objects: Names, targets: Targets | None, thresholds: ScoreThresholds
    ) -> tuple[Detections, Any]:
        """Returns the detections on the host, and the detector's output if the region encoder needs it."""
        prompt = self._detector.encode_classes(objects)
        output = run_on_image(self._detector, image, prompt)
        detections = jax.device_get(_select_detections(output, prompt, targets, thresholds))
        return detections, output if self._encoder_is_detector else None


def get_detection_capacity(detection_count: int) -> int:
    """Returns the padded length for `detection_count` detections."""
    return round_up(max(detection_count, 1), _CAPACITY_MULTIPLE)


def build_input_detections(targets: Targets) -> Detections:
    """Returns one image's labeled `targets` as detections on the host."""
    return jax.device_get(_convert_targets_to_detections(targets))


@functools.partial(jax.jit, static_argnames="pair_count")
def rank_pairs(
    detections: Detections,
    branch_scores: BranchScores,
    fusion: FusionConfig,
    predicate_mask: Bool[Array, "predicates"],
    pair_count: int,
    prune_to_forest: bool = False,
) -> RankedPairs:
    """Fuses one image's branch scores and returns its top pairs.

    Args:
        detections: The image's detections.
        branch_scores: Their scores from each branch.
        fusion: The weights and temperatures of the branches.
        predicate_mask: The predicates that the softmax covers.
        pair_count: The number of pairs to rank.
        prune_to_forest: Whether to prune the pairs to a spanning forest.
    """
    pairs = select_top_pairs(
        detections, fuse_branch_scores(branch_scores, fusion, predicate_mask), pair_count
    )
    return prune_to_spanning_forest(pairs, detections, prune_to_forest)


_convert_targets_to_detections = jax.jit(convert_targets_to_detections)


@jax.jit
def _select_detections(
    output: DetectorOutput, prompt: ClassPrompt, targets: Targets | None, thresholds: ScoreThresholds
) -> Detections:
    return output.select_detections(prompt, targets, thresholds)


def _has_all_classes(targets: Targets | None) -> bool:
    """Returns whether there are input boxes, and every one in the batch has a class."""
    return targets is not None and bool(
        np.all((targets.class_indices != PADDING).sum(-1) == targets.box_count)
    )


def _compact_detections(detections: Detections, capacity: int) -> Detections:
    """Moves the valid detections to the front, and truncates or pads the arrays to `capacity`."""
    order = np.resize(np.argsort(~detections.valid_mask, kind="stable"), capacity)
    reordered_detections = jax.tree.map(operator.itemgetter(order), detections)
    return dataclasses.replace(
        reordered_detections, valid_mask=np.arange(capacity) < detections.valid_mask.sum()
    )
