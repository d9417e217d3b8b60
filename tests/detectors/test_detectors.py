"""OWL-ViT and Grounding DINO with small random weights, against the transformers library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from ovsgg_jax.datasets.targets import stack_trees
from ovsgg_jax.detectors.base import DetectorOptions, run_on_image
from ovsgg_jax.detectors.feature_cache import get_feature_cache_directory
from ovsgg_jax.detectors.loading import load_detector
from ovsgg_jax.weights.dual_encoder_random import RANDOM_OWLVIT
from ovsgg_jax.weights.ovsgtr_model import load_bert_tokenizer
from tests.oracles.ovsgtr import weights
from tests.weights.transformers_models import IMAGE, build_grounding_dino, save_owlvit

# As in `ovsgg captions`.
OPTIONS = DetectorOptions(tile_panoramas=False, float16_features=True, max_image_sides=(600, 1000))


def score_classes(directory, image, names):
    detector = load_detector(str(directory), jnp.float32, OPTIONS)
    boxes_xyxy, scores = detector.score_classes(stack_trees([detector.build_scoring_inputs(image, names)]))
    return np.asarray(boxes_xyxy[0]), np.asarray(scores[0, :, : len(names)])


def test_owlvit_class_scores_match_transformers(tmp_path):
    save_owlvit(tmp_path)
    processor = transformers.OwlViTProcessor.from_pretrained(tmp_path)
    inputs = processor(text=[["a photo of a cat", "a photo of a ox"]], images=IMAGE, return_tensors="pt")
    expected = transformers.OwlViTForObjectDetection.from_pretrained(tmp_path).requires_grad_(False)(**inputs)
    expected_boxes = transformers.image_transforms.center_to_corners_format(expected.pred_boxes[0])

    boxes_xyxy, scores = score_classes(tmp_path, IMAGE, ("cat", "ox"))
    np.testing.assert_allclose(boxes_xyxy, expected_boxes, atol=1e-5)
    np.testing.assert_allclose(scores, expected.logits[0].sigmoid(), atol=1e-3)  # The features are float16.


@pytest.mark.slow
def test_grounding_dino_class_scores_match_transformers(tmp_path):
    reference_model = build_grounding_dino()
    pixels = weights.image("a", 600, 800)  # a deterministic synthetic image; "a" is its seed
    reference_model.save_pretrained(tmp_path)
    expected = reference_model(
        pixel_values=torch.from_numpy(weights.normalise(pixels)).permute(2, 0, 1)[None],
        input_ids=torch.tensor([load_bert_tokenizer().encode("traffic light. cat.").ids]),
    )
    expected_boxes = transformers.image_transforms.center_to_corners_format(expected.pred_boxes[0])
    token_scores = expected.logits[0].sigmoid()
    expected_scores = np.transpose([token_scores[:, 1:3].mean(axis=1), token_scores[:, 4]])

    boxes_xyxy, scores = score_classes(tmp_path, Image.fromarray(pixels), ("traffic light", "cat"))
    np.testing.assert_allclose(boxes_xyxy, expected_boxes, atol=1e-4)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)


def test_feature_cache_separates_float16_and_float32_features(tmp_path, monkeypatch):
    def run_detector(**options):
        detector = load_detector(RANDOM_OWLVIT, jnp.float32, DetectorOptions(**options))
        return run_on_image(detector, IMAGE, detector.encode_classes(("cat",)))

    monkeypatch.setenv("OVSGG_CACHE", str(tmp_path))
    for float16_features in (True, False) * 2:  # Two misses, and then two hits.
        expected = run_detector(float16_features=float16_features)
        actual = run_detector(float16_features=float16_features, cache_features=True)
        assert jax.tree.all(jax.tree.map(np.array_equal, actual, expected))
    assert len(list(get_feature_cache_directory().rglob("*.npz"))) == 2
