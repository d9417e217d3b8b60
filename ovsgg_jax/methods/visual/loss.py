"""The loss of the visual scorer's image branch: binary cross-entropy for relatedness and for each action.

The image branch is an MLP on image features. It corrects the frozen layout scorer, which reads only class
names and boxes. Relatedness is whether a pair has any relation. Actions are the predicates that have a binary
classifier, such as "holding".
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from ovsgg_jax.methods.layout.loss import sample_uniform_noise
from ovsgg_jax.methods.layout.network import LayoutScorer
from ovsgg_jax.methods.visual.batches import VisualBatch
from ovsgg_jax.methods.visual.network import BranchOutput, ImageBranch, PairInputs, standardize_tokens
from ovsgg_jax.methods.visual.regions import PairRegions
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.step import Metrics

_UNIFORM_NOISE_RANGE = 12**0.5  # of a uniform distribution with variance 1


@dataclasses.dataclass(frozen=True)
class VisualLoss:
    """A `LossFunction`. Its constants are the model's "layout" and "token_statistics" parameters.

    Attributes:
        branch: The network to train.
        name_noise: The standard deviation of the noise on name embeddings.
        feature_dropout: The dropout rate of the image features.
    """

    branch: ImageBranch
    name_noise: float
    feature_dropout: float

    def __call__(
        self, params: Params, constants: Params, batch: VisualBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        name_key, feature_key, dropout_key = jax.random.split(key, 3)

        def build_pairs(name_embeddings: ArrayLike) -> PairInputs:
            return build_pair_inputs(name_embeddings, batch.boxes_xyxy, batch.aspect_ratios)

        def run_branch(branch: ImageBranch) -> BranchOutput:
            features = standardize_tokens(constants["token_statistics"], jnp.asarray(batch.features))
            features = apply_feature_dropout(feature_key, features, self.feature_dropout)
            noise = self.name_noise * sample_uniform_noise(name_key, batch.name_embeddings.shape)
            regions = branch.project_regions(PairRegions(*features.swapaxes(0, 1)))
            return branch(build_pairs(batch.name_embeddings + noise), regions)

        output: Any = self.branch.apply({"params": params}, method=run_branch, rngs={"dropout": dropout_key})
        layout = LayoutScorer(self.branch.config.layout).bind({"params": constants["layout"]})
        layout_logits, _ = layout.encode_pairs(*build_pairs(batch.name_embeddings))
        relatedness_losses = optax.sigmoid_binary_cross_entropy(
            layout_logits + output.relatedness_correction, batch.is_related
        )
        action_losses = optax.sigmoid_binary_cross_entropy(output.action_logits, batch.action_labels)
        terms = {
            "related": (relatedness_losses * batch.relatedness_weights).mean(),
            "actions": (action_losses.sum(axis=1) * batch.action_weights).mean(),
        }
        return terms["related"] + terms["actions"], terms


def build_pair_inputs(
    name_embeddings: ArrayLike, boxes_xyxy: ArrayLike, aspect_ratios: ArrayLike
) -> PairInputs:
    """Splits a batch's `name_embeddings` and `boxes_xyxy` into subjects and objects, with `aspect_ratios`."""
    names, boxes = jnp.asarray(name_embeddings), jnp.asarray(boxes_xyxy)
    return PairInputs(names[:, 0], boxes[:, 0], names[:, 1], boxes[:, 1], jnp.asarray(aspect_ratios))


def apply_feature_dropout(
    key: PRNGKeyArray, features: Float[Array, "*shape"], rate: float
) -> Float[Array, "*shape"]:
    """Applies dropout with probability `rate` to `features`, using 8 random bits from `key` per element."""
    uniform = sample_uniform_noise(key, features.shape) / _UNIFORM_NOISE_RANGE + 0.5
    return features * ((uniform >= rate) / (1 - rate))
