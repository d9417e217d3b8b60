"""The Swin Transformer (Liu et al., 2021), for images in the top left corner of a padded array.

Windows are computed from the extent, which is the (height, width) of the region to process, and not from the
array's shape. The extent is a traced value, so one compiled program handles every image that fits the array.
"""

import dataclasses
from typing import Annotated, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.models.inputs import build_extent_mask
from ovsgg_jax.models.layers import (
    MASK_VALUE,
    Dense,
    LayerNorm,
    Mlp,
    OutputDense,
    compute_attention,
    gelu,
    make_pure_function,
    stack_layers,
)
from ovsgg_jax.models.serialization import SerializableConfig, serialize_as
from ovsgg_jax.ops.barriers import materialize
from ovsgg_jax.ops.chunks import CHUNK_ROWS, map_rows
from ovsgg_jax.ops.padding import ceil_divide, get_padding_length, pad_axis, round_up

PATCH_SIZE = 4


@dataclasses.dataclass(frozen=True, repr=False)
class SwinConfig(SerializableConfig):
    """`depths` and `num_heads` have one entry per stage. `embed_dim` is that of the first stage."""

    embed_dim: Annotated[int, serialize_as("width")]
    depths: tuple[int, ...]
    num_heads: Annotated[tuple[int, ...], serialize_as("heads")]
    window_size: Annotated[int, serialize_as("window")]


SWIN_T = SwinConfig(embed_dim=96, depths=(2, 2, 6, 2), num_heads=(3, 6, 12, 24), window_size=7)
SWIN_B = SwinConfig(embed_dim=128, depths=(2, 2, 18, 2), num_heads=(4, 8, 16, 32), window_size=12)


class FeatureMap(NamedTuple):
    """A feature map in the top left corner of a padded array."""

    values: Float[Array, "height width channels"]  # undefined outside the extent
    extent: Int[Array, "2"]  # (height, width)

    @property
    def extent_mask(self) -> Bool[Array, "height width 1"]:
        return build_extent_mask(self.values.shape, self.extent)[..., None]


class _WindowPartition(NamedTuple):
    """Swin's padding, cyclic shift and window partition as one gather, and their inverse as another."""

    gather_indices: Int[Array, "windows window_tokens"]  # into the flattened feature map
    valid_mask: Bool[Array, "windows window_tokens"]  # False for Swin's own zero padding
    region_ids: Int[Array, "windows window_tokens"]  # differ for tokens that the cyclic shift made adjacent
    inverse_indices: Int[Array, "image_tokens"]  # into the flattened windows


def _compute_window_partition(
    map_shape: tuple[int, ...], extent: Int[Array, "2"], window_size: int, shift: Int[Array, ""]
) -> _WindowPartition:
    def partition_axis(axis: int) -> tuple[Array, Array, Array, Array]:
        padded_extent = round_up(extent[axis], window_size)
        shifted_indices = jnp.arange(round_up(map_shape[axis], window_size)).reshape(-1, window_size)
        source_indices = (shifted_indices + shift) % padded_extent
        destination_indices = (jnp.arange(map_shape[axis]) - shift) % padded_extent
        return (
            jnp.minimum(source_indices, map_shape[axis] - 1),
            source_indices < extent[axis],
            shifted_indices + shift >= padded_extent,
            destination_indices,
        )

    source_rows, valid_rows, wrapped_rows, destination_rows = partition_axis(0)
    source_columns, valid_columns, wrapped_columns, destination_columns = partition_axis(1)

    window_length = window_size**2 + get_padding_length(window_size**2)  # Attention masks the padding.

    def compute_outer_sum(row_terms: Array, column_terms: Array) -> Array:
        sums = (row_terms[:, None, :, None] + column_terms[None, :, None, :]).reshape(-1, window_size**2)
        return pad_axis(sums, window_length - window_size**2, axis=1)

    window_indices = (
        destination_rows[:, None] // window_size * len(source_columns) + destination_columns // window_size
    )
    inverse_indices = (
        window_indices * window_length
        + destination_rows[:, None] % window_size * window_size
        + destination_columns % window_size
    )
    return _WindowPartition(
        gather_indices=compute_outer_sum(source_rows * map_shape[1], source_columns),
        valid_mask=~compute_outer_sum(~valid_rows, ~valid_columns),
        region_ids=compute_outer_sum(2 * wrapped_rows, wrapped_columns),
        inverse_indices=pad_axis(inverse_indices.ravel(), get_padding_length(inverse_indices.size)),
    )


class WindowAttention(nn.Module):
    """Pre-norm self-attention within each window, with a relative position bias."""

    num_heads: int
    window_size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "windows window_tokens dim"],
        valid_mask: Bool[Array, "windows window_tokens"],
        region_ids: Int[Array, "windows window_tokens"],
    ) -> Float[Array, "windows window_tokens dim"]:
        embed_dim, offset_count = x.shape[-1], 2 * self.window_size - 1
        bias_table = self.param(
            "position_bias", nn.initializers.normal(0.02), (offset_count**2, self.num_heads)
        )
        rows, columns = np.divmod(np.arange(self.window_size**2), self.window_size)
        positions = rows * offset_count + columns
        relative_indices = positions[:, None] - positions + offset_count**2 // 2
        window_length = x.shape[1]
        bias = bias_table.T[:, np.pad(relative_indices, (0, window_length - len(positions)))]
        bias = jnp.where(np.arange(window_length) < len(positions), bias, MASK_VALUE)
        bias += jnp.where(region_ids[:, None, :, None] == region_ids[:, None, None, :], 0.0, -100.0)

        x = jnp.where(valid_mask[..., None], LayerNorm(name="norm")(x), 0)
        projections = OutputDense(3 * embed_dim, dtype=self.dtype, name="qkv")(x)
        queries, keys, values = jnp.split(projections.astype(self.dtype), 3, axis=-1)
        attention_output = compute_attention(queries, keys, values, bias, self.num_heads)
        return OutputDense(embed_dim, dtype=self.dtype, name="out")(attention_output)


class FeedForward(nn.Module):
    """A pre-norm MLP with a residual connection."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "image_tokens dim"]) -> Float[Array, "image_tokens dim"]:
        embed_dim = x.shape[-1]
        update = Mlp((4 * embed_dim, embed_dim), gelu, self.dtype, name="mlp")(LayerNorm(name="norm")(x))
        return (x + update).astype(self.dtype)


class SwinBlock(nn.Module):
    """Shifted-window attention and an MLP, with the signature that `stack_layers` expects."""

    num_heads: int
    window_size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "image_tokens dim"], partition: _WindowPartition
    ) -> tuple[Float[Array, "image_tokens dim"], None]:
        apply_attention = make_pure_function(
            WindowAttention(self.num_heads, self.window_size, self.dtype, name="attention"),
            x[partition.gather_indices],
            partition.valid_mask,
            partition.region_ids,
        )
        attention_output = map_rows(
            lambda indices, valid_mask, region_ids: apply_attention(x[indices], valid_mask, region_ids),
            partition.gather_indices,
            partition.valid_mask,
            partition.region_ids,
            chunk_size=CHUNK_ROWS // self.window_size**2,
        )
        update = jax.lax.collapse(attention_output, 0, 2)[partition.inverse_indices]
        x = materialize((x + update).astype(self.dtype))
        return map_rows(make_pure_function(FeedForward(self.dtype, name="feed_forward"), x), x), None


def _extract_patches(features: FeatureMap, patch_size: int) -> FeatureMap:
    """Zero-pads to a multiple of `patch_size`, and flattens each patch in row-major order."""
    x = jnp.where(features.extent_mask, features.values, 0)
    x = jnp.pad(x, [(0, -x.shape[0] % patch_size), (0, -x.shape[1] % patch_size), (0, 0)])
    height, width = x.shape[0] // patch_size, x.shape[1] // patch_size
    patches = x.reshape(height, patch_size, width, -1).swapaxes(1, 2).reshape(height, width, -1)
    return FeatureMap(patches, ceil_divide(features.extent, patch_size))


class PatchMerging(nn.Module):
    """Halves the resolution and doubles the number of channels."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, features: FeatureMap) -> FeatureMap:
        # Swin concatenates each 2x2 patch in column-major order.
        x, extent = _extract_patches(FeatureMap(features.values.swapaxes(0, 1), features.extent[::-1]), 2)
        x = LayerNorm(name="norm")(materialize(x.swapaxes(0, 1)))
        x = Dense(x.shape[-1] // 2, use_bias=False, dtype=self.dtype, name="reduce")(x)
        return FeatureMap(x, extent[::-1])


class Swin(nn.Module):
    """The image backbone of Grounding DINO. Its matmuls and its residual stream are in `dtype`."""

    config: SwinConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, image: FeatureMap) -> list[FeatureMap]:
        """Maps a normalized `image` to the outputs of every stage but the first: strides 8, 16 and 32."""
        config = self.config
        patches, extent = _extract_patches(image, PATCH_SIZE)
        x = Dense(config.embed_dim, dtype=self.dtype, name="patch_embed")(patches)
        features = FeatureMap(LayerNorm(dtype=self.dtype, name="patch_norm")(x), extent)

        outputs = []
        for stage, (depth, num_heads) in enumerate(zip(config.depths, config.num_heads, strict=True)):
            if stage:
                features = PatchMerging(self.dtype, name=f"merge_{stage}")(features)
            shape, tokens = features.values.shape, jax.lax.collapse(features.values, 0, 2)
            blocks = stack_layers(SwinBlock, depth, in_axes=0)(
                num_heads, config.window_size, self.dtype, name=f"stage_{stage}"
            )
            shifts = jnp.arange(depth) % 2 * (config.window_size // 2)
            partitions = jax.vmap(_compute_window_partition, (None, None, None, 0))(
                shape[:2], features.extent, config.window_size, shifts
            )
            x, _ = blocks(pad_axis(tokens, get_padding_length(len(tokens))), partitions)
            features = features._replace(values=x[: len(tokens)].reshape(shape))
            if stage:
                outputs.append(features._replace(values=LayerNorm(name=f"norm_{stage}")(features.values)))
        return outputs
