"""The fine-tuning loss: binary cross-entropy for each predicate of each pair.

The head adds a correction from image features to the scores of the frozen layout scorer, which reads only
class names and boxes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from ovsgg_jax.methods.finetune.batches import FineTuneBatch
from ovsgg_jax.methods.layout.loss import sample_uniform_noise
from ovsgg_jax.methods.layout.network import LayoutScorer
from ovsgg_jax.methods.visual.finetuned_network import FineTunedHead, compute_layout_log_scores
from ovsgg_jax.methods.visual.loss import apply_feature_dropout, build_pair_inputs
from ovsgg_jax.methods.visual.network import standardize_tokens
from ovsgg_jax.methods.visual.regions import PairRegions
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.step import Metrics


@dataclasses.dataclass(frozen=True)
class FineTuneLoss:
    """A `LossFunction`. Its constants are the frozen parameters of the model.

    Attributes:
        head: The network to train.
        name_noise: The standard deviation of the noise on name embeddings.
        feature_dropout: The dropout rate of the image features.
        image_dropout: The probability of dropping all image features of a pair, as in a graph with no image.
    """

    head: FineTunedHead
    name_noise: float
    feature_dropout: float
    image_dropout: float

    def __call__(
        self, params: Params, constants: Params, batch: FineTuneBatch, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Metrics]:
        name_key, feature_key, image_key, dropout_key = jax.random.split(key, 4)
        layout = LayoutScorer(self.head.config.layout).bind({"params": constants["layout"]})
        pairs = build_pair_inputs(batch.name_embeddings, batch.boxes_xyxy, batch.aspect_ratios)
        layout_rows = constants["finetuned_layout_rows"]  # each predicate's encoding for the layout scorer
        layout_log_scores = compute_layout_log_scores(layout, *layout.encode_pairs(*pairs), layout_rows)

        features = standardize_tokens(constants["token_statistics"], jnp.asarray(batch.features))
        features = apply_feature_dropout(feature_key, features, self.feature_dropout)
        features *= jax.random.bernoulli(image_key, 1 - self.image_dropout, (len(features), 1, 1))
        noise = self.name_noise * sample_uniform_noise(name_key, batch.name_embeddings.shape)
        noisy_pairs = build_pair_inputs(batch.name_embeddings + noise, batch.boxes_xyxy, batch.aspect_ratios)

        def run_head(head: FineTunedHead) -> Float[Array, "pairs predicates"]:
            regions = head.branch.project_regions(PairRegions(*features.swapaxes(0, 1)))
            return head(noisy_pairs, regions, layout_log_scores)

        logits: Any = self.head.apply({"params": params}, method=run_head, rngs={"dropout": dropout_key})
        losses = optax.sigmoid_binary_cross_entropy(logits, batch.labels).sum(axis=1)
        return (losses * batch.weights).mean(), {}
