"""Language-guided query selection: the image tokens most similar to the prompt propose the initial boxes."""

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.grounding_dino.pyramid import LevelGeometry
from ovsgg_jax.models.layers import Dense, LayerNorm, Mlp


@flax.struct.dataclass
class SelectedQueries:
    """The encoder's proposals."""

    scores: Float[Array, "image_tokens"]  # each image token's maximum logit over the prompt
    indices: Int[Array, "queries"]  # of the selected image tokens, by descending score
    states: Float[Array, "queries dim"]
    boxes: Float[Array, "queries 4"]  # normalized cxcywh


def build_box_head(embed_dim: int, name: str) -> Mlp:
    """Returns the submodule `name`, which maps `embed_dim` features to offsets of a box's logits."""
    return Mlp((embed_dim, embed_dim, 4), output_kernel_init=nn.initializers.zeros, name=name)


class QuerySelection(nn.Module):
    """Selects the top `config.num_queries` image tokens.

    It always runs in float32 and ranks at full precision, since a token's rank determines which learned
    content query it is paired with.
    """

    config: DetectorConfig

    @nn.compact
    def __call__(
        self,
        image_tokens: Float[Array, "image_tokens dim"],
        text: Float[Array, "tokens dim"],
        levels: LevelGeometry,
        text_mask: Bool[Array, "tokens"],
    ) -> SelectedQueries:
        anchor_sizes = jnp.broadcast_to(0.05 * 2.0 ** levels.level_indices[:, None], levels.coordinates.shape)
        anchors = jnp.concatenate([levels.centers, anchor_sizes], axis=1)
        is_valid = (levels.valid_mask & ((anchors > 0.01) & (anchors < 0.99)).all(axis=1))[:, None]
        anchor_logits = jnp.where(is_valid, jnp.log(anchors / (1 - anchors)), jnp.inf)

        image_tokens = jnp.where(is_valid, image_tokens, 0)
        projection, norm = Dense(self.config.embed_dim, name="project"), LayerNorm(name="norm")
        with jax.default_matmul_precision("highest"):
            scores = jnp.where(text_mask, norm(projection(image_tokens)) @ text.T, -jnp.inf).max(axis=1)
        # `extent_mask` covers the processed region, which, unlike `valid_mask`, may include batch padding.
        scores = jnp.where(levels.extent_mask, scores, -jnp.inf)[: len(image_tokens) - levels.padding_length]
        scores = jax.lax.stop_gradient(scores)
        _, indices = jax.lax.top_k(scores, self.config.num_queries)

        # Recomputed, so that the backward pass processes only the selected tokens.
        states = norm(projection(image_tokens[indices]))
        offsets = build_box_head(self.config.embed_dim, "box_head")(states)
        return SelectedQueries(scores, indices, states, jax.nn.sigmoid(offsets + anchor_logits[indices]))
