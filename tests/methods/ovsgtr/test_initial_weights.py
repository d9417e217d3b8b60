"""The parameters that training inherits from another OvSGTR.

The edge head is OvSGTR's relation classifier.
"""

from dataclasses import replace

import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr.initial_weights import load_initial_ovsgtr_weights
from ovsgg_jax.models.swin import SWIN_B
from ovsgg_jax.weights.folder import save_model
from tests.weights.checkpoint_builders import (
    SMALL_CONFIG,
    assert_same_params,
    build_small_model,
    get_flat_shapes,
)


@pytest.fixture(scope="module")
def model():
    return build_small_model(objects=("cat",), predicates=("on",))


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    save_model(model, directory)
    return directory


def test_initial_weights_inherit_all_params_for_equal_config(model, model_directory):
    weights = load_initial_ovsgtr_weights(model_directory, SMALL_CONFIG)
    assert weights.has_trained_edge_head
    assert (weights.objects, weights.predicates) == (("cat",), ("on",))
    assert_same_params(weights.params, model.params)


def test_initial_weights_omit_edge_head_of_another_kind(model, model_directory):
    config = replace(SMALL_CONFIG, edges=replace(SMALL_CONFIG.edges, kind="classifier"))
    weights = load_initial_ovsgtr_weights(model_directory, config)
    assert not weights.has_trained_edge_head
    assert model.params.keys() - weights.params.keys() == {"edge_head", "predicate_projection"}
    assert_same_params(weights.params["detector"], model.params["detector"])


def test_initial_weights_omit_relation_queries_and_edge_head_for_another_query_count(model, model_directory):
    config = replace(SMALL_CONFIG, detector=replace(SMALL_CONFIG.detector, relation_queries=3))
    weights = load_initial_ovsgtr_weights(model_directory, config)
    assert not weights.has_trained_edge_head
    assert get_flat_shapes(model.params).keys() - get_flat_shapes(weights.params).keys() == {
        "detector/decoder/relation_queries",
        *get_flat_shapes({"edge_head": model.params["edge_head"]}),
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"swin": SWIN_B}, "is a Swin of width 8 but the config is Swin-B"),
        ({"bert": replace(SMALL_CONFIG.bert, num_heads=4)}, "bert.heads is 2 but the config has 4"),
    ],
)
def test_initial_weights_reject_other_dimensions(changes, message, model_directory):
    with pytest.raises(InputError, match=message):
        load_initial_ovsgtr_weights(model_directory, replace(SMALL_CONFIG, **changes))
