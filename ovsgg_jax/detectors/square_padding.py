"""OWLv2's input geometry: an image keeps its aspect ratio, and is padded to a square."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jaxtyping import Array, Float, UInt8

from ovsgg_jax.export.runtime.preprocessing import compute_fitted_size, pad_to_square
from ovsgg_jax.models.owlvit import OwlViTOutput

_PADDING_LOGIT = -30.0


def resize_and_pad(image: PIL.Image.Image, side: int) -> UInt8[np.ndarray, "side side 3"]:
    """Resizes the RGB `image` to a long side of `side`, and pads it with zeros at the bottom or right.

    transformers pads first, which needs memory quadratic in the long side of the original image.
    """
    height, width = compute_fitted_size(image.height, image.width, side)
    return pad_to_square(np.asarray(image.resize((width, height), PIL.Image.Resampling.BILINEAR)))


@jax.jit
def remove_padding(proposals: OwlViTOutput, aspect_ratio: Float[Array, "*batch"]) -> OwlViTOutput:
    """Normalizes boxes by the unpadded size, and suppresses the proposals that are centered in the padding.

    Args:
        proposals: The output for padded images or tiles.
        aspect_ratio: The width divided by the height of each, before padding.
    """
    scale_xy = jnp.maximum(jnp.stack([1 / aspect_ratio, aspect_ratio], axis=-1), 1)
    boxes = proposals.boxes * jnp.concatenate([scale_xy, scale_xy], axis=-1)[..., None, :]
    is_padding = (boxes[..., :2] > 1).any(axis=-1, keepdims=True)
    return dataclasses.replace(
        proposals,
        boxes=boxes,
        shift=jnp.where(is_padding, _PADDING_LOGIT, proposals.shift),
        scale=jnp.where(is_padding, 1, proposals.scale),
    )
