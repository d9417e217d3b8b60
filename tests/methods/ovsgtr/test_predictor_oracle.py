"""OvSGTR's postprocessing, against outputs recorded from the authors' model (the oracle).

Near ties make the order ambiguous, so detections and triplets are compared as sets.
"""

from typing import NamedTuple

import jax
import numpy as np
import pytest

from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.detectors.grounding_dino import GroundingDinoDetectorOutput
from ovsgg_jax.inference.ranking import RankedPairs
from ovsgg_jax.methods.ovsgtr.predictor import compute_predicate_scores, rank_batch_relations
from ovsgg_jax.models.inputs import Prompt
from ovsgg_jax.models.ovsgtr import OvSGTR
from tests import ovsgtr_oracle as oracle
from tests.ovsgtr_oracle import ACTIVATION_TOLERANCE, CASES, PIXEL_TOLERANCE, SCORE_TOLERANCE, assert_close

compute_predicate_scores_jit = jax.jit(compute_predicate_scores, static_argnums=0)


class Prediction(NamedTuple):
    network: OvSGTR
    edge_params: dict
    output: GroundingDinoDetectorOutput
    prompt: Prompt
    detections: Detections
    pairs: RankedPairs


def predict_case(case, image_index, variant="swint_open", targets=None, use_published_protocol=True):
    model = oracle.build_oracle_model(variant)
    # The two classifier variants differ only in their head.
    decoded = oracle.compute_outputs(case, variant.replace("ovd", "closed"))
    outputs = GroundingDinoDetectorOutput(
        decoded.queries.contents[:, -1], decoded.queries.boxes[:, -1], decoded.relations[:, -1], decoded.text
    )
    network, edge_params = OvSGTR(model.config), model.params["edge_head"]
    prompt = model.build_prompt(CASES[case]["objects"][0], CASES[case]["predicates"][0])
    ranking = rank_batch_relations(
        network, edge_params, outputs, prompt, targets, 100, use_published_protocol
    )
    output, detections, pairs = jax.tree.map(
        lambda array: np.asarray(array[image_index]), (outputs, *ranking)
    )
    return Prediction(network, edge_params, output, prompt, detections, pairs)


def assert_relations_match(prediction, expected, detection_indices):
    """`detection_indices` has the index in `prediction` of each of the oracle's detections."""
    network, edge_params, output, prompt, detections, pairs = prediction
    columns = (
        column[pairs.valid_mask] for column in (pairs.subject_indices, pairs.object_indices, pairs.scores)
    )
    score_by_triplet = {  # The oracle's predicate labels start at 1.
        (subject, object_, scores.argmax() + 1): scores.max()
        for subject, object_, scores in zip(*columns, strict=True)
    }
    subjects, objects, predicates = expected["triplets"].T
    triplets = list(zip(detection_indices[subjects], detection_indices[objects], predicates, strict=True))
    assert score_by_triplet.keys() == set(triplets)
    assert_close([score_by_triplet[row] for row in triplets], expected["triplet_scores"], SCORE_TOLERANCE)
    assert (np.diff(list(score_by_triplet.values())) <= 0).all()

    scores = np.asarray(compute_predicate_scores_jit(network, edge_params, output, prompt, detections))
    scores = scores[np.ix_(detection_indices, detection_indices)]
    expected_scores = expected["predicate_scores"][:, 1:]
    assert_close(scores[subjects, objects, : expected_scores.shape[1]], expected_scores, SCORE_TOLERANCE)
    detection_scores = detections.scores[detection_indices]
    pair_weights = np.outer(detection_scores, detection_scores) * (1 - np.eye(len(detection_indices)))
    assert_close(scores.max(axis=-1) * pair_weights, expected["pair_scores"], SCORE_TOLERANCE)

    features = output.features[detections.query_indices[detection_indices]]
    edge_features = network.bind({"params": {"edge_head": edge_params}}).edge_head.compute_features(
        features[subjects[:20]], features[objects[:20]], output.relation_features
    )
    assert_close(edge_features, expected["edge_features"], ACTIVATION_TOLERANCE)


@pytest.mark.parametrize(
    ("case", "image_index", "variant", "file_name", "prefix"),
    [
        ("single", 0, "swint_open", "single", "graph0_"),
        ("batch", 0, "swint_open", "batch", "graph0_"),
        ("batch", 1, "swint_open", "batch", "graph1_"),
        pytest.param("single", 0, "swint_closed", "closed", "graph0_", marks=pytest.mark.slow),
        pytest.param("single", 0, "swint_ovd", "closed", "ovd_graph0_", marks=pytest.mark.slow),
    ],
)
def test_detections_and_triplets_match_oracle(case, image_index, variant, file_name, prefix):
    prediction = predict_case(case, image_index, variant)
    detections, expected = prediction.detections, oracle.load_recorded_arrays(file_name, prefix)
    keys = zip(detections.query_indices, detections.class_indices + 1, strict=True)
    index_by_key = {key: index for index, key in enumerate(keys)}
    indices = np.array([index_by_key[key] for key in zip(expected["query"], expected["labels"], strict=True)])
    assert sorted(indices) == list(np.flatnonzero(detections.valid_mask))
    assert_close(detections.scores[indices], expected["scores"], SCORE_TOLERANCE)
    pixel_scale = np.tile(CASES[case]["original_sizes"][image_index][::-1], 2)
    assert_close(detections.boxes_xyxy[indices] * pixel_scale, expected["boxes_px"], PIXEL_TOLERANCE)
    assert_relations_match(prediction, expected, indices)


def test_predcls_matches_oracle():
    targets, _ = oracle.build_targets("predcls", "single")
    prediction = predict_case("single", 0, targets=targets)
    expected = oracle.load_recorded_arrays("single", "predcls0_")
    assert np.array_equal(prediction.detections.query_indices[:6], expected["matched_query"])
    assert np.array_equal(np.flatnonzero(prediction.detections.valid_mask), np.sort(expected["kept"]))
    assert_relations_match(prediction, expected, expected["kept"])


def test_standard_protocol_keeps_overlapping_input_boxes():
    targets, _ = oracle.build_targets("predcls", "single")
    prediction = predict_case("single", 0, targets=targets, use_published_protocol=False)
    assert prediction.detections.valid_mask.sum() == 6
    assert prediction.pairs.valid_mask.sum() == 30
