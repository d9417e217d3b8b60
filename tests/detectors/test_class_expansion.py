"""Querying OWL-ViT's classes by their synonyms and hyponyms."""

import json
from importlib.resources import files

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
from jax.tree_util import Partial

from ovsgg_jax.detectors.base import DetectorOptions, run_on_image
from ovsgg_jax.detectors.class_expansion import expand_class_names
from ovsgg_jax.detectors.detections import ScoreThresholds
from ovsgg_jax.detectors.loading import load_detector
from ovsgg_jax.detectors.owlvit_output import OwlViTDetectorOutput
from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.graphs.default_vocabulary import DEFAULT_OBJECTS
from ovsgg_jax.models.inputs import PADDING, Targets
from ovsgg_jax.models.owlvit import OwlViTOutput
from ovsgg_jax.weights.dual_encoder_random import RANDOM_OWLVIT

IMAGE = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))
NAMES = ("zebra", "person", "sofa")
OPTIONS = DetectorOptions(expand_classes=True)
compute_class_scores = jax.jit(OwlViTDetectorOutput.compute_class_scores)


@pytest.fixture(scope="module")
def detector():
    return load_detector(RANDOM_OWLVIT, jnp.float32, OPTIONS)


def test_expand_class_names_adds_synonyms_and_transitive_hyponyms():
    person_names, couch_names, unknown_names = expand_class_names(["Person", "couch", "flux capacitor"])
    assert {"man", "woman", "child", "kid", "girl"} <= set(person_names)
    assert (couch_names, unknown_names) == (("sofa",), ())


@pytest.mark.parametrize("child_name", ["child", "Kid"])
def test_expand_class_names_excludes_listed_hyponyms_from_their_hypernym(child_name):
    person_names, _, child_names = expand_class_names(["person", "man", child_name])
    assert "woman" in person_names
    assert not {"man", "child", "kid", "boy"} & set(person_names)
    assert "boy" in child_names


def test_expand_class_names_excludes_listed_synonyms():
    assert expand_class_names(["sofa", "couch"]) == [(), ()]


def test_expand_class_names_adds_at_most_two_queries_per_default_class():
    assert sum(map(len, expand_class_names(DEFAULT_OBJECTS))) <= 2 * len(DEFAULT_OBJECTS)


def test_expansion_table_is_normalized_and_acyclic():
    table = json.loads((files("ovsgg_jax.detectors") / "class_expansion.json").read_bytes())
    synonyms = [name for synonym_set in table["synonyms"] for name in synonym_set]
    assert len(synonyms) == len(set(synonyms))
    for name in (*synonyms, *table["hyponyms"]):
        (additional_names,) = expand_class_names([name])
        assert all(query == normalize_name(query) for query in (name, *additional_names))
        assert not any(name in table["hyponyms"].get(query, ()) for query in additional_names)


def test_expanded_class_score_is_maximum_over_queries(detector):
    unexpanded_detector = load_detector(RANDOM_OWLVIT, jnp.float32)
    prompt = detector.encode_classes(NAMES)
    output = run_on_image(detector, IMAGE, prompt)
    scores = np.asarray(compute_class_scores(output, prompt).scores)
    for index, additional_names in enumerate(expand_class_names(NAMES)):
        unexpanded_prompt = unexpanded_detector.encode_classes((NAMES[index], *additional_names))
        expected = np.max(compute_class_scores(output, unexpanded_prompt).scores, axis=1)
        np.testing.assert_allclose(scores[:, index], expected, atol=1e-5)
    assert not scores[:, len(NAMES) :].any()


def test_expanded_prompts_share_shapes(detector):
    shapes = [
        jax.tree.map(np.shape, detector.encode_classes(names)) for names in (("zebra",), DEFAULT_OBJECTS)
    ]
    assert shapes[0] == shapes[1]


def test_expansion_labels_and_matches_input_boxes_by_hyponym(detector):
    # The two patches have the same box, and the second matches "woman".
    embeddings = detector.embed_texts(["a photo of a zebra", "a photo of a woman"]) * np.float32(
        [[0.99], [1]]
    )
    boxes = np.full((2, 4), 0.5, np.float32)
    shift, scale = np.full((2, 1), -0.99, np.float32), np.full((2, 1), 500, np.float32)
    output = OwlViTDetectorOutput(OwlViTOutput(boxes, embeddings, embeddings, shift, scale))
    targets = Targets(boxes[:1], np.array([PADDING]), box_count=np.array(1))

    @jax.jit
    def classify_boxes(output, prompt):
        detections = output.select_detections(prompt, targets, ScoreThresholds(0, 0))
        return detections.class_indices[0], output.match_patches(prompt, detections)[0]

    assert classify_boxes(output, detector.encode_classes(NAMES)) == (NAMES.index("person"), 1)


def test_export_spec_scores_expanded_classes(detector):
    prompt = detector.encode_classes(NAMES)
    spec = detector.build_export_spec(
        prompt, Partial(lambda output, prompt, _: output.compute_class_scores(prompt))
    )
    _, inputs = spec.preprocessing.build_inputs(np.asarray(IMAGE))
    actual = jax.jit(lambda run, *inputs: run(*inputs))(spec.run, *inputs)
    expected = compute_class_scores(run_on_image(detector, IMAGE, prompt), prompt)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
