"""Every entry of `registry.METHODS` references classes that exist and are consistent with each other."""

import subprocess
import sys

import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.registry import METHODS, get_method
from ovsgg_jax.training.recipe import Recipe
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.stored_model import StoredModel

IMPORT_INFERENCE_CODE = """
import sys
import ovsgg_jax.inference.predictor
from ovsgg_jax.registry import METHODS
for method in METHODS:
    method.import_model_class(), method.import_predictor_class(), method.import_published_models()
print(*sys.modules)
"""


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_method_references_consistent_classes(method):
    model_class = method.import_model_class()
    assert get_method(method.name) is method
    assert issubclass(model_class, StoredModel)
    assert model_class.kind == method.model_kind
    assert issubclass(method.import_recipe_class(), Recipe)  # A recipe defines how the method is trained.
    assert isinstance(method.import_predictor_class().accepts_detector, bool)
    if method.packaged_model:
        assert isinstance(resolve_model(method.name), model_class)


def test_get_method_lists_choices_for_unknown_name():
    with pytest.raises(
        InputError,
        match=r"method is 'other'; choose from ovsgtr, layout, visual, .*, dpa",
    ):
        get_method("other")


def test_models_and_predictors_import_no_training_library():
    libraries = {"clu", "grain", "ml_collections", "orbax", "tensorflow_datasets", "torch", "transformers"}
    modules = subprocess.check_output([sys.executable, "-c", IMPORT_INFERENCE_CODE], text=True).split()
    assert not libraries & set(modules)
