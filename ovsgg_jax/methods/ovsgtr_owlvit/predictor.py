"""Prediction with an edge head that was trained on a frozen OWL-ViT.

The edge head is OvSGTR's relation classifier.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ovsgg_jax.inference.method import InputAnnotationKind, PredictorSettings
from ovsgg_jax.inference.scorer_predictor import ScorerInputs, ScorerPredictor
from ovsgg_jax.methods.ovsgtr_owlvit.model import EdgeHeadModel
from ovsgg_jax.methods.ovsgtr_owlvit.network import EdgeScorer, NodeInputs


class EdgeHeadPredictor(ScorerPredictor):
    """The `MethodPredictor` of an `EdgeHeadModel`."""

    # The head learns the edge density from its training data, so graphs are not pruned to a spanning forest.
    prunes_to_forest_by_default = False

    def __init__(self, model: EdgeHeadModel, settings: PredictorSettings) -> None:
        detector = model.load_detector(settings.dtype)
        super().__init__(model, EdgeScorer(model.config), detector, detector.embed_texts)
        self._uses_image_features = model.config.image_feature_dim > 0
        self.fingerprint_parts = model.params, model.config, model.detector_checksum

    def needs_images(self, annotation_kind: InputAnnotationKind) -> bool:
        return annotation_kind != "objects" or self._uses_image_features

    @staticmethod
    def score_predicates(
        scorer: EdgeScorer, inputs: ScorerInputs
    ) -> Float[Array, "detections detections predicates"]:
        detections, vocabulary = inputs.detections, inputs.vocabulary
        features = None
        if inputs.detector_output is not None and scorer.config.image_feature_dim:
            features = inputs.detector_output.get_detection_features(inputs.class_prompt, detections)
        name_embeddings = vocabulary.objects[detections.class_indices]
        nodes = NodeInputs(name_embeddings, detections.boxes_xyxy, features, inputs.aspect_ratio)
        return jnp.where(vocabulary.predicate_mask, scorer(nodes, vocabulary.predicates), 0)
