"""Sinusoidal position encodings."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real


def compute_sine_encoding(
    positions: Real[Array, "..."], embed_dim: int, temperature: float
) -> Float[Array, "... dim"]:
    """Encodes each of `positions` as interleaved sines and cosines.

    Args:
        positions: Scalar positions.
        embed_dim: The length of each encoding, an even number.
        temperature: The periods increase geometrically from 1 toward this value.
    """
    periods = temperature ** (np.arange(0, embed_dim, 2) / embed_dim)
    angles = 2 * np.pi * positions[..., None] / periods.astype(np.float32)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*positions.shape, embed_dim)
