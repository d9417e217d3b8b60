"""Matches predictions to the ground truth at each supervised stage: decoder layers and query selection.

The edge head is OvSGTR's relation classifier.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ovsgg_jax.models.edge_head import EdgeHead
from ovsgg_jax.models.grounding_dino.detector import GroundingDinoOutput
from ovsgg_jax.models.inputs import Prompt, Targets
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.matching import match_targets
from ovsgg_jax.models.ovsgtr import OvSGTR


class MatchedStage(NamedTuple):
    """The student's or the teacher's outputs at one stage, or at all stages along a leading axis.

    Attributes:
        logits: The logit of each query for each prompt token.
        boxes: The predicted boxes, as normalized (cx, cy, w, h).
        matches: The query assigned to each ground-truth box.
        node_features: The features of that query, which are the input of the edge head.
        relation_features: The features of the relation queries.
        text_features: The features of the prompt tokens, which all stages share.
        head_params: The parameters of the edge head, which all stages share.
    """

    logits: Float[Array, "*stages queries tokens"]
    boxes: Float[Array, "*stages queries 4"]
    matches: Int[Array, "*stages boxes"]
    node_features: Float[Array, "*stages boxes embed_dim"]
    relation_features: Float[Array, "*stages relations embed_dim"]
    text_features: Float[Array, "tokens embed_dim"]
    head_params: Params

    def bind_edge_head(self, model: OvSGTR) -> EdgeHead:
        """Returns the edge head of `model`, bound to `head_params`."""
        return model.bind({"params": {"edge_head": self.head_params}}).edge_head

    def compute_edge_features(
        self, model: OvSGTR, subjects: Int[Array, "*#pairs"], objects: Int[Array, "*#pairs"]
    ) -> Float[Array, "*pairs embed_dim"]:
        """Returns the edge features of `model` for the ground-truth box indices `subjects` and `objects`."""
        return self.bind_edge_head(model).compute_features(
            self.node_features[subjects], self.node_features[objects], self.relation_features
        )


STAGE_AXES = MatchedStage._make([0, 0, 0, 0, 0, None, None])
"""The `in_axes` with which `jax.vmap` maps a `MatchedStage` over its stages."""


def match_stages(
    output: GroundingDinoOutput, head_params: Params, targets: Targets, prompt: Prompt
) -> MatchedStage:
    """Runs Hungarian matching at every stage of one image.

    Args:
        output: The detector's output.
        head_params: The parameters of that detector's edge head.
        targets: The ground truth.
        prompt: Provides the tokens of each object class.
    """

    def append_selection(layer_values: Array, selection_value: Array) -> Array:
        return jnp.concatenate([layer_values, selection_value[None]])

    layer_states = output.queries.contents
    logits = output.compute_token_logits(append_selection(layer_states, output.selection.states))
    boxes = append_selection(output.queries.boxes, output.selection.boxes)
    matches = jax.vmap(match_targets, (0, 0, None, None))(logits, boxes, targets, prompt)
    # Query selection has no features for the edge head, so its matches index the last decoder layer's.
    layer_indices = jnp.minimum(jnp.arange(len(boxes)), len(layer_states) - 1)
    node_features = layer_states[layer_indices[:, None], matches]
    relation_features = output.relations[layer_indices]
    return MatchedStage(logits, boxes, matches, node_features, relation_features, output.text, head_params)
