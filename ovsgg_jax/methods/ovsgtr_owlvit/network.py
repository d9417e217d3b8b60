"""OvSGTR's edge head on a frozen detector, with box geometry added because its features lack position.

The edge head is OvSGTR's relation classifier.
The layout scorer predicts relations from class names and boxes, without pixels.
"""

import dataclasses
import functools
from typing import Annotated, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ovsgg_jax.methods.ovsgtr.losses.config import FOCAL_LOGIT_SCALE
from ovsgg_jax.models.box_features import compute_box_features, compute_pair_features
from ovsgg_jax.models.edge_head import EdgeConfig, EdgeHead
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.serialization import SerializableConfig, serialize_as


@dataclasses.dataclass(frozen=True, repr=False)
class EdgeScorerConfig(SerializableConfig):
    """The edge scorer's dimensions. The last three are named after their `--config.model` keys.

    Attributes:
        image_feature_dim: The dimension of the detector's features, or 0 to use none.
        text_embed_dim: The dimension of the text encoder's embeddings.
        name_width: The number of principal components of a text embedding that are used.
        width: The dimension of node and edge features.
        hidden: The hidden dimension of the edge head's MLP.
    """

    image_feature_dim: Annotated[int, serialize_as("image_width")]
    text_embed_dim: Annotated[int, serialize_as("text_width")]
    name_width: int
    width: int
    hidden: int


class NodeInputs(NamedTuple):
    """The nodes of one image."""

    name_embeddings: Float[Array, "nodes name_dim"]
    boxes_xyxy: Float[Array, "nodes 4"]  # normalized
    features: Float[Array, "nodes image_feature_dim"] | None  # the detector's
    aspect_ratio: Float[Array, ""]  # the image's width divided by its height


class EdgeScorer(nn.Module):
    """An edge head in which each pair's box geometry replaces OvSGTR's per-image relation query.

    Attributes:
        config: The dimensions.
        dropout: The dropout rate of the detector's features.
    """

    config: EdgeScorerConfig
    dropout: float = 0.0

    def setup(self) -> None:
        embed_dim = self.config.width
        self.node_projection = nn.Dense(embed_dim, name="node")
        self.geometry_projection = nn.Dense(embed_dim, name="geometry")
        self.predicate_projection = nn.Dense(embed_dim, name="predicate")
        # Zero-initialized, to limit overfitting: there are many features, and few training images.
        self.feature_projection = nn.Dense(
            embed_dim, use_bias=False, kernel_init=nn.initializers.zeros, name="appearance"
        )
        # A module's name seeds its random stream.
        self.feature_dropout = nn.Dropout(self.dropout, deterministic=not self.dropout, name="drop")
        self.edge_head = EdgeHead(EdgeConfig("text", self.config.hidden), embed_dim, relation_queries=1)

    def __call__(
        self, nodes: NodeInputs, predicate_embeddings: Float[Array, "predicates name_dim"]
    ) -> Float[Array, "nodes nodes predicates"]:
        """Returns a score in [0, 1] for each pair of `nodes` and each of `predicate_embeddings`.

        A score depends only on its own pair and predicate.
        """
        indices = jnp.arange(len(nodes.boxes_xyxy))
        edge_features = self.compute_edge_features(nodes, indices[:, None], indices)
        # Calibrated scores can be multiplied with the detector's, and share the layout scorer's thresholds.
        return nn.sigmoid(FOCAL_LOGIT_SCALE * self.compute_logits(edge_features, predicate_embeddings))

    def compute_edge_features(
        self, nodes: NodeInputs, subject_indices: Int[Array, "*#pairs"], object_indices: Int[Array, "*#pairs"]
    ) -> Float[Array, "*pairs dim"]:
        """Returns the features of the pairs that `subject_indices` and `object_indices` select in `nodes`."""
        boxes = nodes.boxes_xyxy
        box_features = compute_box_features(boxes, nodes.aspect_ratio)
        x = self.node_projection(jnp.concatenate([nodes.name_embeddings, box_features], axis=-1))
        if nodes.features is not None:
            image_features = self.feature_dropout(nodes.features.astype(jnp.float32))
            x += self.feature_projection(image_features) * self.config.image_feature_dim**-0.5
        x = nn.relu(x)
        pair_features = compute_pair_features(boxes[subject_indices], boxes[object_indices])
        geometry = nn.relu(self.geometry_projection(pair_features))
        return self.edge_head.compute_features(x[subject_indices], x[object_indices], geometry[None])

    def compute_logits(
        self,
        edge_features: Float[Array, "*pairs dim"],
        predicate_embeddings: Float[Array, "predicates name_dim"],
    ) -> Float[Array, "*pairs predicates"]:
        """Returns the scaled dot products of `edge_features` with the projected `predicate_embeddings`."""
        return edge_features @ self.predicate_projection(predicate_embeddings).T * self.config.width**-0.5


def init_edge_scorer_params(config: EdgeScorerConfig, key: PRNGKeyArray) -> Params:
    """Returns the parameters for `config`, initialized from the random `key`.

    The two text projections are zero. Training fits them by PCA, and they receive no gradients.
    """
    embeddings = jnp.zeros((1, config.name_width))
    features = jnp.zeros((1, config.image_feature_dim)) if config.image_feature_dim else None
    nodes = NodeInputs(embeddings, jnp.zeros((1, 4)), features, jnp.ones(()))
    variables = EdgeScorer(config).init(key, nodes, embeddings)
    projection = {
        "mean": jnp.zeros(config.text_embed_dim),
        "basis": jnp.zeros((config.text_embed_dim, config.name_width)),
    }
    return dict(variables["params"]) | {"object_texts": projection, "predicate_texts": projection}


def get_edge_scorer_shapes(config: EdgeScorerConfig) -> Params:
    """Returns the shape and dtype of each parameter for `config`."""
    return jax.eval_shape(functools.partial(init_edge_scorer_params, config), jax.random.key(0))
