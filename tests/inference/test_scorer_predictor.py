"""The inputs that `ScorerPredictor` passes to a custom relation scorer, which scores pairs of detections.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from PIL import Image

from ovsgg_jax.detectors.detections import ScoreThresholds
from ovsgg_jax.detectors.grounding_dino import GroundingDinoDetector
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.inference.scorer_predictor import ScorerPredictor
from ovsgg_jax.weights.dual_encoder_random import RANDOM_OWLVIT
from tests.random_models import build_layout_model
from tests.tiny_model import build_random_model


class PixelEncoder:
    """A `ScorerImageEncoder` whose tokens are the pixels."""

    image_size = 4
    encode_batch = staticmethod(
        Partial(lambda pixels: pixels.reshape(len(pixels), -1, 3).astype(jnp.float32))
    )

    def preprocess_image(self, image):
        return np.asarray(image.resize((self.image_size, self.image_size)))


class BrightnessPredictor(ScorerPredictor):
    """Scores each predicate with the image's mean intensity, if the detections have finite features."""

    prunes_to_forest_by_default = False  # Relations that form a cycle are kept.

    def needs_images(self, annotation_kind):
        return True

    @staticmethod
    def score_predicates(scorer, inputs):
        features = inputs.detector_output.get_detection_features(inputs.class_prompt, inputs.detections)
        is_finite = jnp.isfinite(features).all(axis=1)
        pair_mask = (is_finite[:, None] & is_finite)[..., None]
        return pair_mask * inputs.vocabulary.predicate_mask * inputs.image_tokens.mean() / 255


@pytest.mark.parametrize("detector_name", ["owlvit", pytest.param("grounding_dino", marks=pytest.mark.slow)])
def test_scorer_reads_image_and_detector_features(detector_name):
    owlvit = OwlViTDetector(RANDOM_OWLVIT, jnp.float32)
    detector = (
        owlvit if detector_name == "owlvit" else GroundingDinoDetector(build_random_model(), jnp.float32)
    )
    predictor = BrightnessPredictor(
        build_layout_model(), nn.Dense(1), detector, owlvit.embed_texts, PixelEncoder()
    )
    inputs = predictor.preprocess_image(
        Image.new("RGB", (64, 64), (51, 51, 51)), aspect_ratio=1, annotation_kind="nothing"
    )
    vocabulary = predictor.encode_vocabulary(("dog", "cat"), ("on",))

    ranking = predictor.rank_batch([inputs], vocabulary, None, 1, ScoreThresholds(0, 0))
    detections, pairs = jax.tree.map(lambda array: np.asarray(array)[0], ranking)
    subject_score, object_score = detections.scores[[pairs.subject_indices[0], pairs.object_indices[0]]]
    assert pairs.scores[0, 0] == pytest.approx(np.cbrt(subject_score * 0.2 * object_score), rel=1e-5)
