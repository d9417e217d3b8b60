"""The network of a fine-tuned visual scorer: the frozen scorer, plus a head for the user's predicates.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
Actions are the predicates that have a binary classifier, such as "holding".
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.methods.layout.network import LayoutScorer
from ovsgg_jax.methods.visual.network import (
    INITIAL_ACTION_LOGIT,
    EncodedPairs,
    ImageBranch,
    PairInputs,
    VisualConfig,
    VisualScorer,
    get_visual_shapes,
)
from ovsgg_jax.methods.visual.regions import PairRegions
from ovsgg_jax.models.layers import Params

_MIN_LOG_SCORE = -9.0  # Bounds the layout term, so that the head's logit can outweigh it.


class ClassifierMatch(NamedTuple):
    """The fine-tuned classifier of a predicate. These are the last two columns of the predicate matrix.

    Attributes:
        one_based_index: The classifier's index from 1. 0, also the padding value, means no classifier.
        is_inverse: Whether the predicate exchanges the classifier's subject and object.
    """

    one_based_index: int = 0
    is_inverse: bool = False


class FineTunedHead(nn.Module):
    """A binary classifier for each fine-tuned predicate: an image branch, plus the weighted layout score.

    Attributes:
        config: The dimensions of the frozen scorer.
        predicate_count: The number of classifiers.
        dropout: The dropout rate before the output layers.
    """

    config: VisualConfig
    predicate_count: int
    dropout: float = 0.0

    def setup(self) -> None:
        config = dataclasses.replace(self.config, num_actions=self.predicate_count)
        self.branch = ImageBranch(config, self.dropout)
        self.layout_weights = self.param("layout_weights", nn.initializers.ones, (self.predicate_count,))

    def __call__(
        self,
        pairs: PairInputs,
        regions: PairRegions[Array],
        layout_log_scores: Float[Array, "*pairs predicates"],
    ) -> Float[Array, "*pairs predicates"]:
        """Returns the logits of `pairs`, from their projected `regions` and their `layout_log_scores`."""
        output = self.branch(pairs, regions)
        # The branch adds INITIAL_ACTION_LOGIT to its logits. With a layout weight of 1, this cancels it.
        layout_logits = jnp.maximum(layout_log_scores, _MIN_LOG_SCORE) - INITIAL_ACTION_LOGIT
        shared_logits = output.relatedness_correction[..., None]
        return output.action_logits + shared_logits + self.layout_weights * layout_logits


class FineTunedScorer(VisualScorer):
    """Scores the fine-tuned predicates with `FineTunedHead`, and all others as `VisualScorer` does.

    Two frozen parameters have a row for each fine-tuned predicate. "finetuned_layout_rows" encodes it for the
    layout scorer. Its logit is a weighted mean of the head's logit and those of the frozen action
    classifiers, whose weights are "finetuned_action_weights".
    """

    predicate_count: int

    def setup(self) -> None:
        super().setup()
        self.finetuned_head = FineTunedHead(self.config, self.predicate_count)

    def find_inverse_predicates(
        self, predicate_matrix: Float[Array, "predicates columns+2"]
    ) -> Bool[Array, "predicates"]:
        one_based_indices, inverse_flags = predicate_matrix[:, -2:].T
        passive_flags = jnp.asarray(self.variables["params"]["finetuned_layout_rows"])[:, -1]
        is_inverse = inverse_flags != passive_flags[_convert_to_classifier_indices(one_based_indices)]
        is_frozen_inverse = super().find_inverse_predicates(predicate_matrix[:, :-2])
        return jnp.where(one_based_indices > 0, is_inverse, is_frozen_inverse)

    def score_pairs(
        self, encoded_pairs: EncodedPairs, predicate_matrix: Float[Array, "predicates columns+2"]
    ) -> Float[Array, "subjects nodes predicates"]:
        """Like the base class's method, but each row of `predicate_matrix` ends with a `ClassifierMatch`."""
        frozen_scores = super().score_pairs(encoded_pairs, predicate_matrix[:, :-2])
        pairs, relatedness_logits, queries, image_outputs = encoded_pairs
        head, layout_rows = self.finetuned_head, self.variables["params"]["finetuned_layout_rows"]
        layout_log_scores = compute_layout_log_scores(self.layout, relatedness_logits, queries, layout_rows)
        if image_outputs is None:  # The head accepts zeros, since training zeroes some pairs' features.
            regions = PairRegions(*[jnp.zeros(self.config.region_dim)] * len(PairRegions._fields))
            logits = head(pairs, regions, layout_log_scores)
        else:
            tokens, frozen_output = image_outputs
            logits = head(pairs, self.pool_regions(head.branch, pairs, tokens), layout_log_scores)
            weights = self.variables["params"]["finetuned_action_weights"]
            logits = (1 - weights.sum(axis=1)) * logits + frozen_output.action_logits @ weights.T

        one_based_indices = predicate_matrix[:, -2]
        scores = nn.sigmoid(logits)[..., _convert_to_classifier_indices(one_based_indices)]
        return jnp.where(one_based_indices > 0, scores, frozen_scores)


def _convert_to_classifier_indices(one_based_indices: Float[Array, "predicates"]) -> Int[Array, "predicates"]:
    """Returns zero-based indices. A predicate without a classifier gets 0."""
    return jnp.maximum(one_based_indices.astype(jnp.int32) - 1, 0)


def compute_layout_log_scores(
    layout: LayoutScorer,
    relatedness_logits: Float[Array, "*pairs"],
    queries: Float[Array, "*pairs predicate_dim"],
    layout_rows: Float[Array, "predicates predicate_dim+2"],
) -> Float[Array, "*pairs predicates"]:
    """Returns the log scores of `layout`, a bound Flax module, for the predicates that `layout_rows` encodes.

    `relatedness_logits` and `queries` are the outputs of `layout.encode_pairs`. The subject and object of a
    passive predicate are not exchanged.
    """
    log_probabilities = layout.compute_log_probabilities(queries, layout_rows)
    return nn.log_sigmoid(relatedness_logits)[..., None] + log_probabilities


def get_finetuned_shapes(config: VisualConfig, predicate_count: int) -> Params:
    """Returns the shapes of the parameters that `predicate_count` classifiers add to a scorer of `config`."""
    branch_shapes = get_visual_shapes(dataclasses.replace(config, num_actions=predicate_count))["branch"]
    row_dim = config.layout.predicate_dim + 2  # a predicate's embedding, its log prior and its passive flag
    return {
        "finetuned_head": {
            "branch": branch_shapes,
            "layout_weights": jax.ShapeDtypeStruct((predicate_count,), jnp.float32),
        },
        "finetuned_layout_rows": jax.ShapeDtypeStruct((predicate_count, row_dim), jnp.float32),
        "finetuned_action_weights": jax.ShapeDtypeStruct((predicate_count, config.num_actions), jnp.float32),
    }
