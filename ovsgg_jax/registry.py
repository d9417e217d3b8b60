"""The registry of scene graph generation methods, which docs/reference/architecture.md describes.

To add one, write `methods/NAME/` and a config, and add an entry to `METHODS`. Each class is referenced by a
"module:name" string and imported on first use, so prediction imports no training code.
"""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ovsgg_jax.errors import InputError

if TYPE_CHECKING:
    from ovsgg_jax.inference.method import MethodPredictor
    from ovsgg_jax.training.recipe import Recipe
    from ovsgg_jax.weights.stored_model import StoredModel

DEFAULT_MODEL = "visual"


@dataclasses.dataclass(frozen=True)
class Method:
    """The import paths of the classes that implement one scene graph generation method.

    Attributes:
        name: The value of `config.method`. It is also the name of the packaged model, if there is one.
        model_kind: The value of `kind` in ovsgg.json, and of the model class's `kind`.
        model: The `StoredModel` subclass.
        predictor: The `MethodPredictor` implementation.
        recipe: The `Recipe` subclass, which defines how the method is trained.
        packaged_model: A model directory that ships with the package, relative to the package root.
        published_models: A mapping from the name of each downloadable model to a function that loads it.
    """

    name: str
    model_kind: str
    model: str
    predictor: str
    recipe: str
    packaged_model: str | None = None
    published_models: str | None = None

    def import_model_class(self) -> "type[StoredModel]":
        """Returns the class that `model` names."""
        return pkgutil.resolve_name(self.model)

    def import_predictor_class(self) -> "type[MethodPredictor]":
        """Returns the class that `predictor` names."""
        return pkgutil.resolve_name(self.predictor)

    def import_recipe_class(self) -> "type[Recipe]":
        """Returns the class that `recipe` names."""
        return pkgutil.resolve_name(self.recipe)

    def import_published_models(self) -> "Mapping[str, Callable[[], StoredModel]]":
        """Returns the mapping that `published_models` names, or an empty one."""
        return pkgutil.resolve_name(self.published_models) if self.published_models else {}


METHODS = (
    Method(
        name="ovsgtr",
        model_kind="ovsgtr",
        model="ovsgg_jax.weights.ovsgtr_model:OvSGTRModel",
        predictor="ovsgg_jax.methods.ovsgtr.predictor:OvSGTRPredictor",
        recipe="ovsgg_jax.methods.ovsgtr.recipe:OvSGTRRecipe",
        published_models="ovsgg_jax.methods.ovsgtr.published:PUBLISHED_MODELS",
    ),
    # Predicts relations from class names and boxes, without pixels.
    Method(
        name="layout",
        model_kind="layout",
        model="ovsgg_jax.methods.layout.model:LayoutModel",
        predictor="ovsgg_jax.methods.layout.predictor:LayoutPredictor",
        recipe="ovsgg_jax.methods.layout.recipe:LayoutRecipe",
        packaged_model="methods/layout/pretrained",
    ),
    # Adds image features to the inputs of "layout".
    Method(
        name="visual",
        model_kind="visual",
        model="ovsgg_jax.methods.visual.model:VisualModel",
        predictor="ovsgg_jax.methods.visual.predictor:VisualPredictor",
        recipe="ovsgg_jax.methods.visual.recipe:VisualRecipe",
        packaged_model="methods/visual/pretrained",
    ),
    Method(
        name="visual_finetune",
        model_kind="visual",
        model="ovsgg_jax.methods.visual.model:VisualModel",
        predictor="ovsgg_jax.methods.visual.predictor:VisualPredictor",
        recipe="ovsgg_jax.methods.finetune.recipe:FineTuneRecipe",
    ),
    # OvSGTR's relation classifier (its edge head) on a frozen OWL-ViT.
    Method(
        name="ovsgtr_owlvit",
        model_kind="finetuned",
        model="ovsgg_jax.methods.ovsgtr_owlvit.model:EdgeHeadModel",
        predictor="ovsgg_jax.methods.ovsgtr_owlvit.predictor:EdgeHeadPredictor",
        recipe="ovsgg_jax.methods.ovsgtr_owlvit.recipe:EdgeHeadRecipe",
    ),
    Method(
        name="dpa",
        model_kind="dpa",
        model="ovsgg_jax.methods.dpa.model:DpaModel",
        predictor="ovsgg_jax.methods.dpa.predictor:DpaPredictor",
        recipe="ovsgg_jax.methods.dpa.recipe:DpaRecipe",
    ),
)
# Maps a method's name in the workdirs of release 0.1.0 to its current name.
RENAMED_METHODS = {"finetune": "ovsgtr_owlvit"}
METHODS_BY_MODEL_KIND = {method.model_kind: method for method in METHODS}
PACKAGED_MODEL_DIRECTORIES = {
    method.name: Path(__file__).parent / method.packaged_model for method in METHODS if method.packaged_model
}


def get_method(name: str) -> Method:
    """Returns the method whose `config.method` is `name`, or raises InputError."""
    for method in METHODS:
        if method.name == name:
            return method
    raise InputError(f"method is {name!r}; choose from {', '.join(method.name for method in METHODS)}")
