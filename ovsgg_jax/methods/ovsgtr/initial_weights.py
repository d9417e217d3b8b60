"""The pretrained weights that initialize OvSGTR's training.

The edge head is OvSGTR's relation classifier.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pydantic
from flax.traverse_util import flatten_dict, unflatten_dict
from tokenizers import Tokenizer

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Names
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import OvSGTRConfig, get_ovsgtr_shapes
from ovsgg_jax.weights.hub import resolve_ovsgtr_weights
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel
from ovsgg_jax.weights.variants import get_backbone_name

# These may differ between a run's config and its source checkpoint.
_OVERRIDABLE_FIELDS = ("relation_queries", "fusion_drop_rate", "logit_epsilon")


@dataclasses.dataclass(frozen=True)
class InitialOvSGTRWeights:
    """The parameters, tokenizer and classes that a training run inherits from a checkpoint.

    Attributes:
        params: The checkpoint's parameters that match the run's config. Training initializes the others.
        tokenizer: The checkpoint's tokenizer.
        has_trained_edge_head: Whether the edge head is inherited. If so, `params` is complete.
        objects: The checkpoint's object classes, in the order of a classifier head's labels.
        predicates: The checkpoint's predicate classes, likewise.
        trained_predicates: The predicates that the inherited edge head was trained on.
    """

    params: Params
    tokenizer: Tokenizer
    has_trained_edge_head: bool
    objects: Names
    predicates: Names
    trained_predicates: Names


def load_initial_ovsgtr_weights(source: str | Path, config: OvSGTRConfig) -> InitialOvSGTRWeights:
    """Loads the parameters of a checkpoint that a new model can inherit.

    Args:
        source: The name or path of an OvSGTR or a standalone Grounding DINO.
        config: The config of the model to train.

    Raises:
        InputError: If `source` cannot be read, or its backbone or dimensions differ from those of `config`.
    """
    model = resolve_ovsgtr_weights(source)
    _check_dimensions(model.config, config, source)
    params = dict(model.params)
    has_trained_edge_head = _has_compatible_edge_head(model, config)
    if not has_trained_edge_head:
        params.pop("edge_head", None)
    if "predicate_projection" not in params:
        params["predicate_projection"] = jax.tree.map(np.copy, params["object_projection"])

    expected_shapes = {path: leaf.shape for path, leaf in flatten_dict(get_ovsgtr_shapes(config)).items()}
    matching_params = {
        path: leaf for path, leaf in flatten_dict(params).items() if leaf.shape == expected_shapes.get(path)
    }
    return InitialOvSGTRWeights(
        params=unflatten_dict(matching_params),
        tokenizer=model.tokenizer,
        has_trained_edge_head=has_trained_edge_head,
        objects=model.objects,
        predicates=model.predicates,
        trained_predicates=model.trained_predicates if has_trained_edge_head else (),
    )


def _has_compatible_edge_head(model: OvSGTRModel, config: OvSGTRConfig) -> bool:
    def get_signature(config: OvSGTRConfig, params: Params) -> tuple[str, int, Params]:
        shapes = jax.tree.map(lambda leaf: leaf.shape, params.get("edge_head"))
        return config.edges.kind, config.detector.relation_queries, shapes

    return get_signature(model.config, model.params) == get_signature(config, get_ovsgtr_shapes(config))


def _check_dimensions(actual: OvSGTRConfig, expected: OvSGTRConfig, source: str | Path) -> None:
    if (backbone := get_backbone_name(actual.swin)) != get_backbone_name(expected.swin):
        raise InputError(f"{source} is {backbone} but the config is {get_backbone_name(expected.swin)}")
    # The serialized field names are those that the user sees in ovsgg.json.
    serialize = pydantic.TypeAdapter(OvSGTRConfig).dump_python
    actual_fields, expected_fields = flatten_dict(serialize(actual)), flatten_dict(serialize(expected))
    differences = [
        f"{section}.{name} is {value} but the config has {expected_fields[section, name]}"
        for (section, name), value in actual_fields.items()
        if value != expected_fields[section, name] and section != "edges" and name not in _OVERRIDABLE_FIELDS
    ]
    if differences:
        raise InputError(f"the dimensions of {source} differ from the config: {'; '.join(differences)}")
