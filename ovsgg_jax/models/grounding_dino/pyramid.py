"""The feature pyramid: backbone feature maps as one sequence of image tokens, with their geometry.

An extent is the size of the top left region of an array that the model processes (see `PaddedImage`).
"""

import flax.linen as nn
import flax.struct
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.inputs import PaddedImage
from ovsgg_jax.models.layers import Dense
from ovsgg_jax.models.swin import FeatureMap
from ovsgg_jax.ops.padding import ceil_divide
from ovsgg_jax.ops.positions import compute_sine_encoding

_POSITION_TEMPERATURE = 20


@flax.struct.dataclass
class LevelGeometry:
    """The geometry of the feature levels, each flattened in row-major order, concatenated finest first.

    Attributes:
        shapes: The (height, width) of each level's array.
        extents: The (width, height) of each level that corresponds to `PaddedImage.extent`.
        sizes: The (width, height) of each level that corresponds to `PaddedImage.size`.
        padding_length: The number of padding tokens after the last level.
    """

    shapes: tuple[tuple[int, ...], ...] = flax.struct.field(pytree_node=False)
    extents: Int[Array, "levels 2"]
    sizes: Int[Array, "levels 2"]
    padding_length: int = flax.struct.field(pytree_node=False, default=0)

    @property
    def level_indices(self) -> Int[np.ndarray, "image_tokens"]:
        """Each token's level. Padding tokens are assigned the last level."""
        indices = np.repeat(np.arange(len(self.shapes)), np.prod(self.shapes, axis=1))
        return np.pad(indices, (0, self.padding_length), "edge")

    @property
    def coordinates(self) -> Int[np.ndarray, "image_tokens 2"]:
        """Each token's (column, row). Padding tokens lie outside the last level."""
        padding = np.tile(self.shapes[-1][::-1], (self.padding_length, 1))
        return np.concatenate([*(np.indices(shape)[::-1].reshape(2, -1).T for shape in self.shapes), padding])

    @property
    def extent_mask(self) -> Bool[Array, "image_tokens"]:
        """Whether each token lies within `extents`."""
        return (self.extents[self.level_indices] > self.coordinates).all(axis=1)

    @property
    def valid_mask(self) -> Bool[Array, "image_tokens"]:
        """Whether each token lies within `sizes`, and so covers the image and not its padding."""
        return (self.sizes[self.level_indices] > self.coordinates).all(axis=1)

    @property
    def centers(self) -> Float[Array, "image_tokens 2"]:
        """Each token's normalized (x, y)."""
        return (self.coordinates + 0.5) / self.sizes[self.level_indices]


class GroupNorm(nn.Module):
    """Group normalization whose statistics exclude everything outside the feature map's extent."""

    num_groups: int

    @nn.compact
    def __call__(self, features: FeatureMap) -> Float[Array, "height width channels"]:
        x, num_channels = features.values.astype(jnp.float32), features.values.shape[-1]

        def compute_group_mean(values: Array) -> Array:
            channel_means = (
                jnp.where(features.extent_mask, values, 0).sum(axis=(0, 1)) / features.extent.prod()
            )
            group_means = channel_means.reshape(self.num_groups, -1).mean(axis=1)
            return group_means.repeat(num_channels // self.num_groups)

        x -= compute_group_mean(x)
        scale = self.param("scale", nn.initializers.ones, (num_channels,))
        scale = scale / jnp.sqrt(compute_group_mean(x**2) + 1e-5)
        return x * scale + self.param("bias", nn.initializers.zeros, (num_channels,))


class StridedConvolution(nn.Module):
    """A 3x3 convolution with a stride of 2 and a padding of 1, computed as one matmul.

    Without autotuning, cuDNN's convolution takes a third of Grounding DINO's time on a GPU.
    """

    output_dim: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "height width channels"]) -> Float[Array, "rows columns output_dim"]:
        height, width, channel_count = x.shape
        kernel = self.param("kernel", nn.linear.default_kernel_init, (3, 3, channel_count, self.output_dim))
        bias = self.param("bias", nn.initializers.zeros, (self.output_dim,))
        x = jnp.pad(x.astype(self.dtype), [(1, 1), (1, 1), (0, 0)])
        slices = [x[row : row + height : 2, column : column + width : 2] for row, column in np.ndindex(3, 3)]
        matrix = kernel.reshape(-1, self.output_dim).astype(self.dtype)
        return jnp.concatenate(slices, axis=-1) @ matrix + bias.astype(self.dtype)


class FeaturePyramid(nn.Module):
    """Projects each backbone map to `config.embed_dim`, and adds one level at twice the last stride."""

    config: DetectorConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, feature_maps: list[FeatureMap], image: PaddedImage
    ) -> tuple[Float[Array, "image_tokens dim"], Float[Array, "image_tokens dim"], LevelGeometry]:
        """Returns the tokens of the `feature_maps` of `image`, their position encodings and geometry."""
        embed_dim, coarsest_map = self.config.embed_dim, feature_maps[-1]
        projected_maps = [
            FeatureMap(Dense(embed_dim, dtype=self.dtype, name=f"project_{level}")(values), extent)
            for level, (values, extent) in enumerate(feature_maps)
        ]
        # "halve" here and "level_codes" below are the stored parameter names of these variables.
        downsample = StridedConvolution(embed_dim, self.dtype, name="halve")
        downsampled_map = downsample(jnp.where(coarsest_map.extent_mask, coarsest_map.values, 0))
        projected_maps.append(FeatureMap(downsampled_map, ceil_divide(coarsest_map.extent, 2)))

        extents = jnp.stack([features.extent for features in projected_maps])
        sizes = ceil_divide(image.size * extents, image.extent)
        levels = LevelGeometry(
            tuple(features.values.shape[:2] for features in projected_maps), extents[:, ::-1], sizes[:, ::-1]
        )

        level_embeddings = self.param(
            "level_codes", nn.initializers.normal(1.0), (len(projected_maps), embed_dim)
        )
        image_tokens, positions = [], []
        for level, features in enumerate(projected_maps):
            norm = GroupNorm(self.config.norm_groups, name=f"norm_{level}")
            image_tokens.append(norm(features).reshape(-1, embed_dim))
            encodings = _compute_position_encodings(levels.shapes[level], sizes[level], embed_dim)
            positions.append(encodings + level_embeddings[level])
        return jnp.concatenate(image_tokens), jnp.concatenate(positions), levels


def _compute_position_encodings(
    shape: tuple[int, ...], size: Int[Array, "2"], embed_dim: int
) -> Float[Array, "image_tokens dim"]:
    """Encodes the normalized cumulative sum of the valid mask along each axis, as DETR does."""

    def encode_axis(axis: int) -> Array:
        cumulative_counts = jnp.minimum(jnp.arange(shape[axis]) + 1, size[axis])
        valid_mask = jnp.arange(shape[1 - axis]) < size[1 - axis]
        encodings = compute_sine_encoding(
            cumulative_counts / (size[axis] + 1e-6), embed_dim // 2, _POSITION_TEMPERATURE
        )
        return jnp.where(
            valid_mask[:, None],
            encodings[:, None],
            compute_sine_encoding(jnp.zeros(()), embed_dim // 2, _POSITION_TEMPERATURE),
        )

    return jnp.concatenate([encode_axis(0), encode_axis(1).swapaxes(0, 1)], axis=-1).reshape(-1, embed_dim)
