"""The layout scorer: predicts relations from the class names and boxes of two objects, without pixels.

A phrase is a predicate's canonical form: a verb and a preposition. Relatedness is the probability that a pair
has any relation.
"""

import dataclasses
import functools
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ovsgg_jax.models.box_features import append_box_features, compute_pair_features
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.serialization import SerializableConfig, serialize_as

_SOFTPLUS_BETA = 8


@dataclasses.dataclass(frozen=True, repr=False)
class LayoutConfig(SerializableConfig):
    """The layout scorer's dimensions.

    Attributes:
        text_embed_dim: The dimension of the text encoder's embeddings.
        name_width: The number of principal components of a text embedding that are used.
        hidden: The hidden dimension.
        layers: The number of residual layers.
        predicate_dim: The dimension of predicate embeddings.
        num_trained_phrases: The number of predicate phrases seen in training, and of rows in
            `params["known"]`. Each row is an embedding followed by a log prior.
        num_softmax_classes: The number of leading phrases over which the softmax is normalized.
    """

    text_embed_dim: Annotated[int, serialize_as("text_width")] = 512
    name_width: int = 64
    hidden: int = 256
    layers: int = 2
    predicate_dim: Annotated[int, serialize_as("code_width")] = 64
    num_trained_phrases: Annotated[int, serialize_as("known")] = 1
    num_softmax_classes: Annotated[int, serialize_as("rivals")] = 1


class LayoutScorer(nn.Module):
    """Computes P(related) * P(predicate | related).

    The second factor is normalized over the trained softmax classes, not over the caller's predicates. A
    score therefore depends only on its own pair and predicate.

    Attributes:
        config: The dimensions.
        dropout: The dropout rate before the output layer.
    """

    config: LayoutConfig
    dropout: float = 0.0

    def setup(self) -> None:
        config = self.config
        self.subject_projection = nn.Dense(config.hidden, name="subject")
        self.object_projection = nn.Dense(config.hidden, name="object")
        self.geometry_projection = nn.Dense(config.hidden, name="geometry")
        self.blocks = [nn.Dense(config.hidden) for _ in range(config.layers)]
        self.head = nn.Dense(1 + config.predicate_dim, kernel_init=nn.initializers.normal(0.01))
        # A module's name seeds its random stream.
        self.head_dropout = nn.Dropout(self.dropout, deterministic=not self.dropout, name="drop")

    def __call__(
        self,
        name_embeddings: Float[Array, "nodes name_dim"],
        boxes_xyxy: Float[Array, "nodes 4"],
        aspect_ratio: Float[Array, ""],
        predicate_embeddings: Float[Array, "predicates predicate_dim+2"],
        predicate_mask: Bool[Array, "predicates"],
    ) -> Float[Array, "nodes nodes predicates"]:
        """Returns a score in [0, 1] for each (subject, object, predicate).

        Args:
            name_embeddings: The projected embedding of each node's class name.
            boxes_xyxy: The nodes' normalized boxes.
            aspect_ratio: The image's width divided by its height.
            predicate_embeddings: Each predicate's embedding, its log prior, and 1 if it is passive or else 0.
            predicate_mask: False for padding, whose scores are 0.
        """
        relatedness_logits, queries = self.encode_pairs(
            name_embeddings[:, None],
            boxes_xyxy[:, None],
            name_embeddings[None],
            boxes_xyxy[None],
            aspect_ratio,
        )
        probabilities = jnp.exp(self.compute_log_probabilities(queries, predicate_embeddings))
        scores = nn.sigmoid(relatedness_logits)[..., None] * probabilities
        scores = jnp.where(predicate_embeddings[:, -1] > 0, scores.swapaxes(0, 1), scores)
        return jnp.where(predicate_mask, scores, 0)

    def compute_log_probabilities(
        self,
        queries: Float[Array, "*pairs predicate_dim"],
        predicate_embeddings: Float[Array, "predicates predicate_dim+2"],
    ) -> Float[Array, "*pairs predicates"]:
        """Returns log P(predicate | related) for `queries` and `predicate_embeddings`, in active voice."""
        classes = self.variables["params"]["known"][: self.config.num_softmax_classes]
        log_partition = nn.logsumexp(queries @ classes[:, :-1].T + classes[:, -1], axis=-1, keepdims=True)
        log_ratios = queries @ predicate_embeddings[:, :-2].T + predicate_embeddings[:, -2] - log_partition
        # The ratio can exceed 1 for a predicate outside the softmax classes. This caps it monotonically at 1.
        return -nn.softplus(-_SOFTPLUS_BETA * log_ratios) / _SOFTPLUS_BETA

    def encode_pairs(
        self,
        subject_embeddings: Float[Array, "*#pairs name_dim"],
        subject_boxes: Float[Array, "*#pairs 4"],
        object_embeddings: Float[Array, "*#pairs name_dim"],
        object_boxes: Float[Array, "*#pairs 4"],
        aspect_ratio: Float[Array, "*#pairs"],
    ) -> tuple[Float[Array, "*pairs"], Float[Array, "*pairs predicate_dim"]]:
        """Returns each pair's relatedness logit, and its query vector in the predicate embedding space.

        Args:
            subject_embeddings: The projected embeddings of the subjects' class names.
            subject_boxes: The subjects' normalized xyxy boxes.
            object_embeddings: The same embeddings for the objects.
            object_boxes: The same boxes for the objects.
            aspect_ratio: The image's width divided by its height.
        """
        # The projections are summed after they run, so that they run once per node and not once per pair.
        x = (
            self.subject_projection(append_box_features(subject_embeddings, subject_boxes, aspect_ratio))
            + self.object_projection(append_box_features(object_embeddings, object_boxes, aspect_ratio))
            + self.geometry_projection(compute_pair_features(subject_boxes, object_boxes))
        )
        x = nn.relu(x)
        for block in self.blocks:
            x = x + nn.relu(block(x))
        x = self.head(self.head_dropout(x))
        return x[..., 0], x[..., 1:]


def project_text_embeddings(projection: Params, embeddings: Any) -> Any:
    """Projects text embeddings onto their leading principal components, and scales them to unit RMS.

    Without the scaling, an unseen name would get a smaller norm, since less of it lies in those components.

    Args:
        projection: The "mean" and the "basis" of the components.
        embeddings: A NumPy or JAX array, with the embedding on the last axis.
    """
    components = (embeddings - projection["mean"]) @ projection["basis"]
    return components / ((components**2).mean(axis=-1, keepdims=True) + 1e-12) ** 0.5


def encode_phrases(encoder_params: Params, phrase_inputs: Any) -> Any:
    """Returns the embeddings of predicate phrases.

    It is a two-layer MLP ("first", "second") with a linear skip connection ("direct"). It uses only Python
    operators, so that it also runs in NumPy, without compiling for each number of phrases.

    Args:
        encoder_params: The "phrases" subtree of the parameters.
        phrase_inputs: The projected text embeddings of each phrase's verb and preposition, concatenated.
    """
    hidden = phrase_inputs @ encoder_params["first"] + encoder_params["bias"]
    return phrase_inputs @ encoder_params["direct"] + (hidden * (hidden > 0)) @ encoder_params["second"]


def init_layout_params(config: LayoutConfig, key: PRNGKeyArray) -> Params:
    """Returns the parameters for `config`, initialized from the random `key`.

    The text projections and the phrase table "known" are zero. Training computes them, without gradients.
    """
    scorer_key, *phrase_keys = jax.random.split(key, 4)
    node_inputs = jnp.zeros(config.name_width), jnp.zeros(4)
    variables = LayoutScorer(config).init(
        scorer_key, *node_inputs, *node_inputs, jnp.ones(()), method=LayoutScorer.encode_pairs
    )
    init_kernel = nn.initializers.variance_scaling(0.25, "fan_in", "normal")
    phrase_input_dim = 2 * config.name_width
    projection = {
        "mean": jnp.zeros(config.text_embed_dim),
        "basis": jnp.zeros((config.text_embed_dim, config.name_width)),
    }
    return dict(variables["params"]) | {
        "phrases": {
            "first": init_kernel(phrase_keys[0], (phrase_input_dim, config.hidden)),
            "bias": jnp.zeros(config.hidden),
            "second": init_kernel(phrase_keys[1], (config.hidden, config.predicate_dim)),
            "direct": init_kernel(phrase_keys[2], (phrase_input_dim, config.predicate_dim)),
        },
        "object_texts": projection,
        "predicate_texts": projection,
        "known": jnp.zeros((config.num_trained_phrases, config.predicate_dim + 1)),
    }


def get_layout_shapes(config: LayoutConfig) -> Params:
    """Returns the shape and dtype of each parameter for `config`."""
    return jax.eval_shape(functools.partial(init_layout_params, config), jax.random.key(0))
