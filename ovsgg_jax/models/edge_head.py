"""OvSGTR's edge head: features of object pairs, and three kinds of predicate classifier.

Relation queries are learned decoder queries that attend to the entire image, and give each pair context.
"""

import dataclasses
import functools
from typing import Annotated, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ovsgg_jax.models.inputs import Prompt, average_name_tokens
from ovsgg_jax.models.layers import DenseWeights, compute_einsum
from ovsgg_jax.models.serialization import SerializableConfig, serialize_as


@dataclasses.dataclass(frozen=True, repr=False)
class EdgeConfig(SerializableConfig):
    """The edge head's hyperparameters.

    Attributes:
        kind: How predicates are scored.
            "text": sigmoids of dot products with the predicates' tokens, for an open vocabulary.
            "classifier": sigmoids of a linear layer over a fixed list of predicates (the base classes).
            "frequency": a softmax of that layer plus a bias for each pair of object classes (closed set).
        mlp_dim: The hidden dimension of the MLP over pairs.
        num_objects: The number of object classes, without background. Unused by the text head.
        num_predicates: The number of predicate classes, without background. Unused by the text head.
    """

    kind: Literal["text", "classifier", "frequency"] = "text"
    mlp_dim: Annotated[int, serialize_as("hidden")] = 2048
    num_objects: Annotated[int, serialize_as("objects")] = 150
    num_predicates: Annotated[int, serialize_as("predicates")] = 50


def _build_uniform_initializer(fan_in: int) -> nn.initializers.Initializer:
    """Returns PyTorch's default initializer for a linear layer's kernel and bias."""
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -1, 1) * fan_in**-0.5


class EdgeHead(nn.Module):
    """Scores the predicates of object pairs: `compute_features`, `compute_logits`, then `compute_scores`."""

    config: EdgeConfig
    embed_dim: int
    relation_queries: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        config, zeros = self.config, nn.initializers.zeros
        input_dim = (3 if self.relation_queries else 2) * self.embed_dim
        num_classes = config.num_predicates + 1
        input_init = _build_uniform_initializer(input_dim)
        hidden_init = _build_uniform_initializer(config.mlp_dim)
        self.layer_0 = DenseWeights(input_dim, config.mlp_dim, input_init, input_init)
        self.layer_1 = DenseWeights(config.mlp_dim, self.embed_dim, hidden_init, hidden_init)
        if config.kind == "classifier":
            self.classifier = nn.Dense(
                num_classes, kernel_init=zeros, bias_init=nn.initializers.constant(-np.log(9))
            )
        if config.kind == "frequency":
            self.classifier = nn.Dense(num_classes, kernel_init=_build_uniform_initializer(self.embed_dim))
            self.frequency_bias = nn.Embed((config.num_objects + 1) ** 2, num_classes, embedding_init=zeros)

    def compute_features(
        self,
        subjects: Float[Array, "*#pairs dim"],
        objects: Float[Array, "*#pairs dim"],
        relations: Float[Array, "relation_queries *#pairs dim"],
    ) -> Float[Array, "*pairs dim"]:
        """Applies an MLP to [subject, object, relation query], and averages over the relation queries.

        The first layer is applied to each input before broadcasting, so once per object, not once per pair.

        Args:
            subjects: The subjects' features.
            objects: The objects' features.
            relations: The relation queries' features.
        """
        kernel, bias = self.layer_0()

        def project_input(input_index: int, x: Array) -> Array:
            kernel_rows = kernel[input_index * self.embed_dim : (input_index + 1) * self.embed_dim]
            return compute_einsum("...w,wh->...h", x, kernel_rows, self.dtype)

        pair_terms = project_input(0, subjects) + project_input(1, objects)
        relation_terms = project_input(2, relations) + bias if self.relation_queries else bias[None]
        activations = (nn.relu(pair_terms + relation_term) for relation_term in relation_terms)
        mean_activation = functools.reduce(jnp.add, activations) / len(relation_terms)
        kernel, bias = self.layer_1()
        return compute_einsum("...h,hw->...w", mean_activation, kernel, self.dtype) + bias

    def compute_logits(
        self,
        features: Float[Array, "*pairs dim"],
        text: Float[Array, "tokens dim"],
        subject_labels: Int[Array, "*#pairs"],
        object_labels: Int[Array, "*#pairs"],
    ) -> Float[Array, "*pairs columns"]:
        """Returns a logit for each prompt token (text head), or for background and each predicate class.

        Args:
            features: The result of `compute_features`.
            text: The prompt's token features. Used only by the text head.
            subject_labels: The subjects' 1-based classes. Used only by the frequency head.
            object_labels: The objects' 1-based classes, likewise.
        """
        if self.config.kind == "text":
            return features @ text.T
        logits = self.classifier(features)
        if self.config.kind == "frequency":
            logits += self.frequency_bias(subject_labels * (self.config.num_objects + 1) + object_labels)
        return logits

    def compute_scores(
        self, logits: Float[Array, "*pairs columns"], prompt: Prompt
    ) -> Float[Array, "*pairs predicates"]:
        """Converts `logits` to a score in [0, 1] for each predicate of `prompt`, and 0 for padding."""
        if self.config.kind == "text":
            return average_name_tokens(jax.nn.sigmoid(logits), prompt.predicate_tokens)
        scores = jax.nn.softmax(logits) if self.config.kind == "frequency" else jax.nn.sigmoid(logits)
        return jnp.where(prompt.predicate_labels > 0, scores[..., prompt.predicate_labels], 0)
