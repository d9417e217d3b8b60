"""Prediction with the visual scorer, on input objects or on any detector's output.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
Actions are the predicates that have a binary classifier, such as "holding". An actor is an action's subject.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ovsgg_jax.detectors.base import Detector, DetectorOptions
from ovsgg_jax.detectors.detections import Detections, ScoreThresholds
from ovsgg_jax.detectors.loading import load_detector
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.graphs import Names
from ovsgg_jax.inference.method import InputAnnotationKind, PredictorSettings
from ovsgg_jax.inference.ranking import RankedPairs, prune_low_score_detections
from ovsgg_jax.inference.scorer_predictor import EncodedVocabulary, ScorerInputs, ScorerPredictor
from ovsgg_jax.inference.vocabulary import VocabularyEmbeddings
from ovsgg_jax.methods.layout.predictor import compute_pair_salience
from ovsgg_jax.methods.visual.entailments import Entailments, build_entailments
from ovsgg_jax.methods.visual.finetuned_network import FineTunedScorer
from ovsgg_jax.methods.visual.image_features import Dinov2Features
from ovsgg_jax.methods.visual.model import VisualModel, encode_resolved_predicates
from ovsgg_jax.methods.visual.network import PredicateRows, VisualScorer
from ovsgg_jax.methods.visual.paraphrases import UNRESOLVED, ResolvedPredicate
from ovsgg_jax.methods.visual.parts import PartRules, build_part_rules
from ovsgg_jax.methods.visual.token_cache import CachedDinov2Features
from ovsgg_jax.methods.visual.triplet_filter import TripletFilter, build_triplet_filter, load_filter_weights
from ovsgg_jax.methods.visual.verifier import match_verified_classes, verify_detections
from ovsgg_jax.models.layers import Params

# A pair's salience is a factor that grows with the sizes of its boxes (`compute_pair_salience`).
_SALIENCE_EXPONENT = 0.1
# Scales the scores of non-action predicates, to rank "riding horse" above "wearing shirt".
_NON_ACTION_FACTOR = 0.4
# The fields of `ScoreThresholds` that differ from the layout scorer's if `min_score` is None. The keys are
# the annotations that the input supplies. They were tuned on V-COCO validation images.
_DEFAULT_THRESHOLDS: dict[InputAnnotationKind, dict[str, Any]] = {
    "nothing": {"top_relation": 0.15, "detection": 0.13},
    "boxes": {"top_relation": 0.15},
    "objects": {"top_relation": 0.02},
}
# The thresholds for an image without input boxes, if the detection scores are calibrated.
_CALIBRATED_THRESHOLDS: dict[str, Any] = {
    "relation": 0.22,
    "object": 0.25,
    "top_relation": 0.2,
    "detection": 0.06,
    "confident_detection": 0.25,
    "filter_triplets": True,
}


class _VocabularyRules(NamedTuple):
    """The arrays that the predictor derives from one vocabulary, besides its embeddings."""

    parts: PartRules
    entailments: Entailments
    triplet_filter: TripletFilter
    action_matrix: Float[Array | np.ndarray, "actions columns"]  # the fields of `PredicateRows`
    # For `verify_detections`, which rescores detections from image features. None if it does not run.
    class_matches: Bool[Array | np.ndarray, "classes verified_classes"] | None


class VisualPredictor(ScorerPredictor):
    """The `MethodPredictor` of a `VisualModel`."""

    accepts_detector = True
    image_is_optional = True

    def __init__(self, model: VisualModel, settings: PredictorSettings) -> None:
        source, layout = settings.detector or model.detector, model.layout
        # The calibration is for one detector, and for general-domain images, not a fine-tuning domain.
        self._is_calibrated = (
            bool(model.config.calibration_dim) and source == model.detector and not model.is_fine_tuned
        )
        calibration = model.params["detection_calibration"] if self._is_calibrated else None
        options = DetectorOptions(
            expand_classes=True, cache_features=model.cache_features, calibration=calibration
        )
        detector: Detector = load_detector(source, settings.dtype, options)
        if isinstance(detector, OwlViTDetector) and source == layout.text_encoder:
            text_encoder = detector
        else:  # This loads no weights until a name needs them, and never runs its image encoder.
            text_encoder = OwlViTDetector(layout.text_encoder, settings.dtype)
        image_encoder = Dinov2Features(model.load_image_encoder, settings.dtype)
        if model.cache_features:
            image_encoder = CachedDinov2Features(model.load_image_encoder)
        network = VisualScorer(model.config)
        if model.is_fine_tuned:
            network = FineTunedScorer(model.config, len(model.finetuned_predicates))
        super().__init__(model, network, detector, text_encoder.embed_texts, image_encoder)
        # A fine-tuned model learns the edge density from its data, so it is not pruned to a spanning forest.
        self.prunes_to_forest_by_default = not model.is_fine_tuned
        self.seen_class_names += layout.objects + layout.predicates + tuple(map(str, model.actions))
        self.fingerprint_parts = (
            model.params,
            model.config,
            model.finetuned_predicates,
            layout.text_encoder,
            model.sentence_encoder,
            model.image_encoder_checksum,
            detector.fingerprint_parts,
            load_filter_weights(),
        )

    def needs_images(self, annotation_kind: InputAnnotationKind) -> bool:
        return True

    def needs_detector(self, annotation_kind: InputAnnotationKind) -> bool:
        return annotation_kind != "objects"

    def get_thresholds(
        self, min_score: float | None, annotation_kind: InputAnnotationKind
    ) -> ScoreThresholds:
        thresholds = super().get_thresholds(min_score, annotation_kind)
        if min_score is not None:
            return thresholds
        is_calibrated = self._is_calibrated and annotation_kind == "nothing"
        return thresholds._replace(
            **_CALIBRATED_THRESHOLDS if is_calibrated else _DEFAULT_THRESHOLDS[annotation_kind]
        )

    def encode_vocabulary(self, objects: Names, predicates: Names) -> EncodedVocabulary:
        vocabulary, model = super().encode_vocabulary(objects, predicates), self._model
        if model.is_fine_tuned:
            return vocabulary
        embeddings = vocabulary.embeddings
        padding_count = len(embeddings.predicates) - len(predicates)
        resolved_predicates = model.resolver.resolve_predicates(predicates) + [UNRESOLVED] * padding_count
        padded_objects = objects + ("",) * (len(embeddings.objects) - len(objects))
        padded_predicates = predicates + ("",) * padding_count
        verified_classes = model.config.verified_classes if self._is_calibrated else ()
        rules = _VocabularyRules(
            build_part_rules(padded_objects, padded_predicates),
            build_entailments(resolved_predicates, model.actions),
            build_triplet_filter(padded_objects, padded_predicates),
            self._action_matrix,
            match_verified_classes(padded_objects, verified_classes) if verified_classes else None,
        )
        return vocabulary._replace(embeddings=embeddings._replace(rules=jax.device_put(rules)))

    @functools.cached_property
    def _action_matrix(self) -> Float[np.ndarray, "actions columns"]:
        model = self._model
        actions = [ResolvedPredicate({action: 1.0}) for action in model.actions]
        return encode_resolved_predicates(actions, model.layout, model.actions, self._embed_texts)

    @staticmethod
    def rescore_detections(
        params: Params,
        vocabulary: VocabularyEmbeddings,
        image_tokens: Float[Array, "tokens dim"] | None,
        detections: Detections,
    ) -> Detections:
        rules: _VocabularyRules | None = vocabulary.rules
        if rules is None or rules.class_matches is None or image_tokens is None:
            return detections
        return verify_detections(
            params["verifier"], detections, image_tokens, jnp.asarray(rules.class_matches)
        )

    @staticmethod
    def score_predicates(
        scorer: VisualScorer, inputs: ScorerInputs
    ) -> Float[Array, "detections detections predicates"]:
        detections, vocabulary = inputs.detections, inputs.vocabulary
        name_embeddings = vocabulary.objects[detections.class_indices]
        node_inputs = name_embeddings, detections.boxes_xyxy, inputs.aspect_ratio
        if isinstance(scorer, FineTunedScorer):
            return scorer(*node_inputs, vocabulary.predicates, inputs.image_tokens)

        # The actions are scored too, since they entail other predicates even if the user did not list them.
        rules: _VocabularyRules = vocabulary.rules
        predicate_matrix = jnp.concatenate([vocabulary.predicates, rules.action_matrix])
        scores = scorer(*node_inputs, predicate_matrix, inputs.image_tokens)
        is_actor = scorer.classify_actors(name_embeddings)[:, None, None]
        if not inputs.has_input_boxes:
            predicates = PredicateRows.split_matrix(predicate_matrix, scorer.config.num_actions)
            action_fractions = is_actor * predicates.actions.sum(axis=1)
            competition_factors = compute_competition_factors(
                predicates.transpose_inverses(scores), detections
            )
            # The object of an action, such as a ball or a phone, gets no penalty for a small box.
            non_action_factors = (
                _NON_ACTION_FACTOR * compute_pair_salience(inputs, _SALIENCE_EXPONENT)[..., None]
            )
            factors = action_fractions * competition_factors + (1 - action_fractions) * non_action_factors
            scores *= predicates.transpose_inverses(factors)
        scores, action_scores = jnp.split(scores, [len(vocabulary.predicates)], axis=-1)
        if inputs.image_tokens is not None:
            scores = rules.entailments.merge_entailed_scores(scores, is_actor * action_scores)
        return jnp.where(rules.parts.find_impossible_triplets(detections.class_indices), 0, scores)

    @staticmethod
    def filter_pairs(pairs: RankedPairs, inputs: ScorerInputs, thresholds: ScoreThresholds) -> RankedPairs:
        rules: _VocabularyRules | None = inputs.vocabulary.rules
        if rules is None or inputs.has_input_boxes:
            return pairs
        pairs = prune_low_score_detections(pairs, inputs.detections, thresholds.confident_detection)
        is_likely = rules.triplet_filter.find_likely_pairs(pairs, inputs.detections)
        return pairs.apply_filter(is_likely | jnp.logical_not(thresholds.filter_triplets))


def compute_competition_factors(
    scores: Float[Array, "detections detections predicates"], detections: Detections
) -> Float[Array, "detections detections predicates"]:
    """Returns factors that lower an action's score if another subject or object has a higher triplet score.

    The action classifiers were trained only on boxes that take part in some action, so they give high
    scores to uninvolved boxes too. One action rarely has two subjects or two objects.

    Args:
        scores: The scores of active-voice predicates, indexed by subject, object and predicate.
        detections: The detections that `scores` indexes.
    """
    is_other_box = detections.query_indices[:, None] != detections.query_indices
    detection_scores = jnp.maximum(detections.scores, 0)
    triplet_scores = scores * (is_other_box * detection_scores[:, None] * detection_scores)[..., None]
    subject_ratios, object_ratios = (
        triplet_scores / (triplet_scores.max(axis, keepdims=True) + 1e-30) for axis in (0, 1)
    )
    return subject_ratios**2 * object_ratios
