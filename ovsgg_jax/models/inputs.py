"""The models' inputs: a padded image, a tokenized vocabulary, and target boxes."""

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt8

PADDING = -1


@flax.struct.dataclass
class PaddedImage:
    """An image in the top left corner of a larger array.

    Attributes:
        pixels: The padded array. Values outside `size` are ignored.
        size: The image's (height, width).
        extent: The (height, width) of the top left region that the model processes: the results are the same
            as if `pixels` were cropped to it. Normally it equals `size`. A larger extent reproduces the
            official implementation, whose results depend on how much a batch pads each image.
    """

    pixels: UInt8[Array, "height width 3"]
    size: Int[Array, "2"]
    extent: Int[Array, "2"]


@flax.struct.dataclass
class Prompt:
    """Object names followed by predicates, as one token sequence. A phrase is a name and its final period.

    Attributes:
        features: BERT's output.
        positions: Each token's position within its phrase.
        phrase_ids: Each token's phrase, and `PADDING` after the last valid token.
        is_predicate: Whether each token is in the list of predicates.
        object_tokens: For each object name, the mask of its tokens.
        predicate_tokens: For each predicate, the mask of its tokens.
        object_labels: Each object name's 1-based class in a classifier head, and 0 for padding.
        predicate_labels: Each predicate's class, likewise.
    """

    features: Float[Array, "tokens text_dim"]
    positions: Int[Array, "tokens"]
    phrase_ids: Int[Array, "tokens"]
    is_predicate: Bool[Array, "tokens"]
    object_tokens: Bool[Array, "objects tokens"]
    predicate_tokens: Bool[Array, "predicates tokens"]
    object_labels: Int[Array, "objects"]
    predicate_labels: Int[Array, "predicates"]

    @property
    def valid_mask(self) -> Bool[Array, "tokens"]:
        return self.phrase_ids != PADDING


@flax.struct.dataclass
class Targets:
    """An image's ground-truth or user-supplied objects. Rows after the first `box_count` are padding."""

    boxes: Float[Array, "boxes 4"]  # normalized cxcywh
    class_indices: Int[Array, "boxes"]  # into the prompt's object names, or PADDING if the class is unknown
    box_count: Int[Array, ""]

    @property
    def valid_mask(self) -> Bool[Array, "boxes"]:
        return jnp.arange(len(self.class_indices)) < self.box_count


def build_phrase_mask(phrase_ids: Int[Array, "tokens"]) -> Bool[Array, "tokens tokens"]:
    """Returns the attention mask that connects tokens with equal `phrase_ids`."""
    return phrase_ids[:, None] == phrase_ids


def build_extent_mask(shape: tuple[int, ...], extent: Int[Array, "2"]) -> Bool[Array, "height width"]:
    """Returns the mask of the top left (height, width) `extent` of an array of `shape`."""
    return (jnp.arange(shape[0])[:, None] < extent[0]) & (jnp.arange(shape[1]) < extent[1])


def average_name_tokens(
    scores: Float[Array, "... tokens"], name_tokens: Bool[Array, "names tokens"]
) -> Float[Array, "... names"]:
    """Averages per-token `scores` over each row of the mask `name_tokens`. An empty row gives 0."""
    weights = name_tokens / (name_tokens.sum(axis=1, keepdims=True) + 1e-6)
    return jnp.matmul(scores, weights.T, precision="highest")
