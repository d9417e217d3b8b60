"""DPA-SGG's score functions. Numbers in parentheses refer to the paper's equations.

The paper's global branch compares a predicate's prompt with the full image, and its local branch with each
box. Two optional branches are additions: the name branch compares each box with the predicate's name alone,
and the layout branch predicts relations from class names and boxes, without pixels.
"""

import dataclasses
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ovsgg_jax.methods.layout.network import LayoutConfig, get_layout_shapes
from ovsgg_jax.models.layers import MASK_VALUE, Params
from ovsgg_jax.models.serialization import SerializableConfig, serialize_as

GLOBAL, SUBJECT, OBJECT = BRANCHES = range(3)


@dataclasses.dataclass(frozen=True, repr=False)
class DualPromptConfig(SerializableConfig):
    """The shapes of DPA-SGG's parameters.

    Attributes:
        prefix_length: The number of learned tokens in each branch's prompt prefix.
        embed_dim: The text encoder's token embedding dimension.
        layout: The config of the optional layout branch.
        mean_embedding_dim: The dimension of the name branch's mean box embedding, or 0 without that branch.
    """

    prefix_length: Annotated[int, serialize_as("length")]
    embed_dim: Annotated[int, serialize_as("width")]
    layout: LayoutConfig | None = None
    mean_embedding_dim: int = dataclasses.field(default=0, repr=False)  # Stored files hash the repr.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FusionConfig:
    """How the branches are combined. The field names are keys of ovsgg.json.

    Attributes:
        local_weight: The weight λ of the local branch against the global one.
        temperature: The local branch's softmax temperature τ.
        global_temperature: The global branch's softmax temperature.
        layout_weight: The weight of the layout branch against all others.
        name_weight: The weight of the name branch against the local and global ones. None disables it.
    """

    local_weight: float
    temperature: float
    global_temperature: float
    layout_weight: float = 0.0
    name_weight: float | None = None


class BranchScores(NamedTuple):
    """One image's scores before fusion.

    Attributes:
        global_cosines: The cosine similarity of the image with each predicate's prompt.
        local_cosines: That of each node's crop with its prompts as a subject and as an object.
        layout_scores: The probabilities of the layout branch, if the model has one.
        name_cosines: The name branch, if the model has one: the dot product of each node's centered embedding
            with that of each predicate's name. It has no learned prefix, and no object class in its prompt.
    """

    global_cosines: Float[Array, "predicates"]
    local_cosines: Float[Array, "nodes 2 predicates"]
    layout_scores: Float[Array, "nodes nodes predicates"] | None = None
    name_cosines: Float[Array, "nodes predicates"] | None = None


def compute_log_probabilities(
    cosines: Float[Array, "... predicates"], temperature: float, candidate_mask: Bool[Array, "... predicates"]
) -> Float[Array, "... predicates"]:
    """Returns log p_g (3), or the log of one term of p_l (5).

    Args:
        cosines: One branch's cosine similarities.
        temperature: The softmax temperature.
        candidate_mask: The predicates that the softmax includes.
    """
    return jax.nn.log_softmax(jnp.where(candidate_mask, cosines / temperature, MASK_VALUE))


def compute_local_log_probabilities(
    subject_terms: Float[Array, "... predicates"], object_terms: Float[Array, "... predicates"]
) -> Float[Array, "... predicates"]:
    """Returns log(p_l / 2) (5). Halving p_l makes it a probability.

    Args:
        subject_terms: The result of `compute_log_probabilities` for the subject branch.
        object_terms: The same for the object branch.
    """
    return jnp.logaddexp(subject_terms, object_terms) - jnp.log(2)


def fuse_branch_scores(
    scores: BranchScores, fusion: FusionConfig, candidate_mask: Bool[Array, "predicates"]
) -> Float[Array, "nodes nodes predicates"]:
    """Returns the weighted geometric mean of the branches' probabilities (6).

    Args:
        scores: The branches' scores for one image.
        fusion: The weights and temperatures.
        candidate_mask: The predicates to score. The others get 0.
    """
    local_terms = compute_log_probabilities(scores.local_cosines, fusion.temperature, candidate_mask)
    global_terms = compute_log_probabilities(scores.global_cosines, fusion.global_temperature, candidate_mask)
    log_scores = fusion.local_weight * compute_local_log_probabilities(
        local_terms[:, None, 0], local_terms[None, :, 1]
    )
    log_scores += (1 - fusion.local_weight) * global_terms
    if scores.name_cosines is not None and fusion.name_weight is not None:
        pair_cosines = scores.name_cosines[:, None] + scores.name_cosines
        name_terms = compute_log_probabilities(pair_cosines, fusion.temperature, candidate_mask)
        log_scores = (1 - fusion.name_weight) * log_scores + fusion.name_weight * name_terms
    if scores.layout_scores is not None:
        log_scores *= 1 - fusion.layout_weight
        log_scores += fusion.layout_weight * jnp.log(scores.layout_scores + 1e-30)
    return jnp.where(candidate_mask, jnp.exp(log_scores), 0)


def get_dpa_shapes(config: DualPromptConfig) -> Params:
    """Returns the shape and dtype of each parameter of a model with `config`."""
    prefixes = jax.ShapeDtypeStruct((len(BRANCHES), config.prefix_length, config.embed_dim), jnp.float32)
    shapes: Params = {"prefixes": prefixes}
    if config.layout:
        shapes["layout"] = get_layout_shapes(config.layout)
    if config.mean_embedding_dim:
        shapes["mean_embedding"] = jax.ShapeDtypeStruct((config.mean_embedding_dim,), jnp.float32)
    return shapes
