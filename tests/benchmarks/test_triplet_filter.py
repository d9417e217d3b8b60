"""The fitting of the logistic regression that removes likely false triplets."""

import json

import pytest

from benchmarks.triplet_filter import cross_validate_filter, fit_filter_weights, read_labelled_triplets
from ovsgg_jax.graphs.default_vocabulary import VISUAL_OBJECTS, VISUAL_PREDICATES
from ovsgg_jax.methods.visual.triplet_filter import WEIGHTS_FILE
from ovsgg_jax.weights.hub import load_packaged_model


@pytest.fixture(scope="module")
def model():
    return load_packaged_model("visual")


def test_packaged_filter_weights_match_fit_for_default_vocabulary(model):
    assert (model.objects, model.predicates) == (VISUAL_OBJECTS, VISUAL_PREDICATES)
    actual, expected = (
        json.loads(WEIGHTS_FILE.read_text()),
        fit_filter_weights(model, read_labelled_triplets(model)),
    )
    assert actual.pop("actions") == expected.pop("actions")
    assert actual == {name: pytest.approx(values, abs=0.01) for name, values in expected.items()}


def test_cross_validated_filter_removes_less_accurate_triplets(model):
    triplets = read_labelled_triplets(model)
    is_kept = cross_validate_filter(triplets)
    assert triplets.is_true[is_kept].mean() > triplets.is_true[~is_kept].mean() + 0.2
