"""The sampling operation of multi-scale deformable attention (Zhu et al., 2021)."""

from jaxtyping import Array, Float, Int

from ovsgg_jax.ops.deformable import fused, packed, unrolled
from ovsgg_jax.ops.deformable.bilinear import LevelShapes, Sampler
from ovsgg_jax.ops.platforms import get_platform

FORMS: dict[str, Sampler] = {
    "unrolled": unrolled.sample_levels,
    "fused": fused.sample_levels,
    "packed": packed.sample_levels,
}
"""The implementations of `sample_levels`, by name. Each runs on any platform."""


def sample_levels(
    values: Float[Array, "image_tokens heads channels"],
    level_shapes: LevelShapes,
    x: Float[Array, "queries heads samples"],
    y: Float[Array, "queries heads samples"],
    weights: Float[Array, "queries heads samples"],
    valid_sizes: Int[Array, "levels 2"],
) -> Float[Array, "queries heads channels"]:
    """Returns float32 weighted sums of bilinear samples.

    A sample reads zero outside its level's valid region, or at a NaN position. Samples are grouped by level,
    with the same number in each.

    Args:
        values: The feature maps, flattened and concatenated, followed by any padding. float32 or bfloat16,
            and finite in the padding too.
        level_shapes: The (height, width) of each feature map.
        x: The samples' column coordinates, in float32. Integers are the centers of the map's elements.
        y: The samples' row coordinates, likewise.
        weights: The samples' attention weights, in float32.
        valid_sizes: The (height, width) of the valid region, in the top left corner of each feature map.
    """
    return FORMS[select_implementation()](values, level_shapes, x, y, weights, valid_sizes)


def select_implementation() -> str:
    """Returns the key in `FORMS` for the target platform."""
    return {"cpu": "unrolled", "tpu": "packed"}.get(get_platform(), "fused")
