"""OWL-ViT (Minderer et al., 2022): each patch of CLIP's image encoder proposes one object."""

import dataclasses

import flax.linen as nn
import flax.struct
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from ovsgg_jax.models.clip import ImageEncoder, ImageEncoderConfig, TextEncoderConfig
from ovsgg_jax.models.layers import Dense, LayerNorm, Mlp, gelu


@dataclasses.dataclass(frozen=True)
class OwlViTConfig:
    image: ImageEncoderConfig
    text: TextEncoderConfig


@dataclasses.dataclass(frozen=True)
class Owlv2Config(OwlViTConfig):
    """OWLv2 (Minderer et al., 2023): the same network, trained on images that are padded to a square.

    Its additional objectness head does not contribute to class scores, and is not loaded.
    """


@flax.struct.dataclass
class OwlViTOutput:
    """The outputs that do not depend on the vocabulary. `OwlViT` returns them in float32.

    Attributes:
        boxes: Normalized cxcywh boxes, which may extend beyond the image.
        features: The input of the box and class heads.
        embeddings: L2-normalized class embeddings, in the text embedding space.
        shift: Added to each cosine similarity.
        scale: Multiplies the shifted similarity. It is positive, so the nearest text has the largest logit.
    """

    boxes: Float[Array, "*batch patches 4"]
    features: Float[Array, "*batch patches dim"]
    embeddings: Float[Array, "*batch patches projection_dim"]
    shift: Float[Array, "*batch patches 1"]
    scale: Float[Array, "*batch patches 1"]

    def compute_logits(
        self, text_embeddings: Float[Array, "names projection_dim"]
    ) -> Float[Array, "*batch patches names"]:
        """Returns a sigmoid logit for each patch and each of the L2-normalized `text_embeddings`."""
        return (jnp.inner(self.embeddings, text_embeddings) + self.shift) * self.scale


class OwlViT(nn.Module):
    """The image encoder and the heads. `TextEncoder(config.text)` embeds the names, once per vocabulary."""

    config: OwlViTConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pixels: UInt8[Array, "size size 3"]) -> OwlViTOutput:
        image_config = self.config.image
        embed_dim = image_config.transformer.embed_dim
        tokens = ImageEncoder(image_config, self.dtype, name="image")(pixels)
        features = LayerNorm(epsilon=image_config.transformer.epsilon, name="norm")(tokens[1:] * tokens[0])

        # The heads are 2% of the computation, and stay in float32: bfloat16 would shift boxes by pixels.
        offsets = Mlp((embed_dim, embed_dim, 4), gelu, name="box_head")(features)
        embeddings = Dense(self.config.text.projection_dim, name="class_head")(features)
        return OwlViTOutput(
            boxes=nn.sigmoid(offsets + _compute_box_bias(image_config.grid_size)),
            features=features,
            embeddings=embeddings / (jnp.linalg.norm(embeddings, axis=-1, keepdims=True) + 1e-6),
            shift=Dense(1, name="shift")(features),
            scale=nn.elu(Dense(1, name="scale")(features)) + 1,
        )


def _compute_box_bias(grid_size: int) -> Float[np.ndarray, "patches 4"]:
    """Returns the logits of each patch's prior box: the patch's size, centered on its lower right corner."""
    row, column = np.divmod(np.arange(grid_size**2), grid_size)
    boxes = np.stack(np.broadcast_arrays(column + 1, row + 1, 1, 1), axis=-1) / grid_size
    return np.log((boxes + 1e-4) / (1 - boxes + 1e-4)).astype(np.float32)
