"""OWLv2 with small random weights, against the transformers library."""

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from jax.tree_util import Partial

from ovsgg_jax.detectors import loading
from ovsgg_jax.detectors.base import DetectorOptions, run_on_image
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.detectors.owlvit_output import OwlViTDetectorOutput
from ovsgg_jax.detectors.square_padding import resize_and_pad
from ovsgg_jax.errors import InputError
from ovsgg_jax.export.lowering import ExportStage
from ovsgg_jax.export.runtime.geometry import convert_to_pixel_box
from ovsgg_jax.export.runtime.preprocessing import deserialize_preprocessing, serialize_preprocessing
from tests.weights.transformers_models import IMAGE, save_owlv2

NAMES = ("cat", "ox")
compute_class_scores = jax.jit(OwlViTDetectorOutput.compute_class_scores)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def reference(model_directory):
    return save_owlv2(model_directory)


@pytest.fixture(scope="module")
def detector(model_directory, reference):
    return loading.load_detector(str(model_directory), jnp.float32, DetectorOptions())


def score_image(detector, image):
    prompt = detector.encode_classes(NAMES)
    return jax.device_get(compute_class_scores(run_on_image(detector, image, prompt), prompt))


@pytest.mark.parametrize("size", [(32, 20), (20, 32), (32, 32)])
def test_owlv2_detections_match_transformers(detector, reference, size):
    (model, processor), image = reference, IMAGE.resize(size)  # Neither library resamples these sizes.
    texts = [[f"a photo of a {name}" for name in NAMES]]
    output = model(**processor(text=texts, images=image, return_tensors="pt"))
    (expected,) = processor.image_processor.post_process_object_detection(output, -1, [size[::-1]])
    expected_boxes = expected["boxes"].numpy()
    is_inside = (expected_boxes[:, :2] + expected_boxes[:, 2:] <= 2 * np.array(size)).all(axis=1)
    assert is_inside.any() and (size == (32, 32) or not is_inside.all())

    boxes_xyxy, scores = score_image(detector, image)
    np.testing.assert_allclose(boxes_xyxy * (size * 2), expected_boxes, atol=1e-3)
    expected_scores = torch.sigmoid(output.logits[0]).numpy() * is_inside[:, None]
    np.testing.assert_allclose(scores[:, : len(NAMES)], expected_scores, atol=1e-5)


@pytest.mark.parametrize("size", [(48, 36), (96, 128)])
def test_resize_and_pad_approximates_transformers(size):
    image = IMAGE.resize((4, 3)).resize(size, PIL.Image.Resampling.BICUBIC)
    processor = transformers.Owlv2ImageProcessorPil(size={"height": 64, "width": 64}, do_normalize=False)
    expected = 255 * processor(image, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    errors = np.abs(resize_and_pad(image, 64) - expected)
    # transformers blends the image with the padding in row or column 47 and 48.
    assert np.delete(errors, [47, 48], axis=int(image.height > image.width)).max() < 2


def test_resize_and_pad_keeps_one_row_of_a_thin_image():
    pixels = resize_and_pad(PIL.Image.new("RGB", (5000, 1), "white"), 32)
    assert pixels.shape == (32, 32, 3) and pixels[0].all() and not pixels[1:].any()


def test_owlv2_panorama_boxes_are_in_image_coordinates(detector):
    panorama = IMAGE.resize((1500, 300))
    expected_boxes = []
    for tile_box in detector.preprocess_image(panorama).tile_boxes:
        x1, y1, x2, y2 = convert_to_pixel_box(tile_box, panorama.height, panorama.width)
        tile_output = score_image(detector, panorama.crop((x1, y1, x2, y2)))
        expected_boxes.append(tile_output.boxes_xyxy * ((x2 - x1, y2 - y1) * 2) + (x1, y1) * 2)
    boxes_xyxy = score_image(detector, panorama).boxes_xyxy * (panorama.size * 2)
    # The tolerance allows for tiles being rounded to pixels.
    np.testing.assert_allclose(boxes_xyxy, np.concatenate(expected_boxes), atol=2)


def test_owlv2_export_matches_detector(detector):
    postprocess = Partial(lambda output, prompt, _: tuple(output.compute_class_scores(prompt)))
    spec = detector.build_export_spec(detector.encode_classes(NAMES), postprocess)
    preprocessing = deserialize_preprocessing(serialize_preprocessing(spec.preprocessing))
    panorama = IMAGE.resize((300, 60))
    program_name, inputs = preprocessing.build_inputs(np.asarray(panorama))
    stage = ExportStage(spec.run, preprocessing.get_signatures())
    outputs = stage.lower_program(program_name).call(stage.weights, *inputs)
    for actual, expected in zip(outputs, score_image(detector, panorama), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_class_expansion_skips_queries_that_are_too_long(detector):
    options = DetectorOptions(expand_classes=True)
    prompt = OwlViTDetector("", jnp.float32, options, detector.encoder).encode_classes(("cat", "sofa"))
    # With this tokenizer, the prompt for "couch" has the maximum of 16 tokens, and "kitten" has 17.
    assert np.asarray(prompt.expansion.class_indices)[:2].tolist() == [1, len(prompt.valid_mask)]


@pytest.mark.parametrize("source", ["google/owlvit-large-patch14", "google/owlv2-base-patch16-ensemble"])
def test_load_detector_accepts_hub_names(source):
    # Nothing is downloaded until the detector's first use.
    assert isinstance(loading.load_detector(source, jnp.float32), OwlViTDetector)


def test_load_detector_rejects_unknown_relative_path():
    with pytest.raises(InputError, match="is not a file, a directory or a published model"):
        loading.load_detector("runs/missing", jnp.float32)
