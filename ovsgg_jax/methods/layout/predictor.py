"""Prediction with the layout scorer, on input objects or on OWL-ViT's detections.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.detectors.tiling import compute_area_in_tiles
from ovsgg_jax.graphs.default_vocabulary import DEFAULT_OBJECTS, DEFAULT_PREDICATES
from ovsgg_jax.inference.method import InputAnnotationKind, PredictorSettings
from ovsgg_jax.inference.scorer_predictor import ScorerInputs, ScorerPredictor
from ovsgg_jax.language.trigram_encoder import TRIGRAM_ENCODER
from ovsgg_jax.methods.layout.model import LayoutModel, load_pretrained_layout
from ovsgg_jax.methods.layout.network import LayoutScorer
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT

# Salience is a score factor that grows with a box's area (`compute_pair_salience`). It reaches 1 at this
# fraction of the image, or of one tile of a very wide image.
_FULL_SALIENCE_AREA = 0.25
_SALIENCE_EXPONENT = 0.15


class LayoutPredictor(ScorerPredictor):
    """The `MethodPredictor` of a `LayoutModel`."""

    prunes_to_forest_by_default = True  # Keep only a spanning forest of the predicted relations.

    def __init__(self, model: LayoutModel, settings: PredictorSettings) -> None:
        source = OWLVIT if model.text_encoder == TRIGRAM_ENCODER else model.text_encoder
        detector = OwlViTDetector(source, settings.dtype)
        super().__init__(model, LayoutScorer(model.config), detector, detector.embed_texts)
        if model.params is load_pretrained_layout().params:
            self.objects, self.predicates = DEFAULT_OBJECTS, DEFAULT_PREDICATES
            self.seen_class_names += self.objects + self.predicates
        self.fingerprint_parts = model.params, model.config, model.text_encoder

    def needs_images(self, annotation_kind: InputAnnotationKind) -> bool:
        return annotation_kind != "objects"

    @staticmethod
    def score_predicates(
        scorer: LayoutScorer, inputs: ScorerInputs
    ) -> Float[Array, "detections detections predicates"]:
        detections, vocabulary = inputs.detections, inputs.vocabulary
        scores = scorer(
            vocabulary.objects[detections.class_indices],
            detections.boxes_xyxy,
            inputs.aspect_ratio,
            vocabulary.predicates,
            vocabulary.predicate_mask,
        )
        return (
            scores
            if inputs.has_input_boxes
            else scores * compute_pair_salience(inputs, _SALIENCE_EXPONENT)[..., None]
        )


def compute_pair_salience(inputs: ScorerInputs, exponent: float) -> Float[Array, "detections detections"]:
    """Returns a weight of at most 1 for each pair of detections in `inputs`, which is lower for small boxes.

    Each box contributes its relative area to the power `exponent`.
    Small objects are annotated less often, which a scorer cannot learn from annotated boxes alone.
    """
    boxes_xyxy = inputs.detections.boxes_xyxy
    areas = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).prod(axis=1)
    relative_areas = areas * compute_area_in_tiles(inputs.aspect_ratio) / _FULL_SALIENCE_AREA
    salience = jnp.minimum(relative_areas, 1) ** exponent
    return jnp.outer(salience, salience)
