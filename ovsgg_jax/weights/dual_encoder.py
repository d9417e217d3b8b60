"""A pretrained dual encoder (CLIP, SigLIP, OWL-ViT or OWLv2), which embeds images and texts in one space."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8
from PIL import Image
from tokenizers import Tokenizer

from ovsgg_jax.compilation import lazy_jit
from ovsgg_jax.errors import InputError
from ovsgg_jax.models.clip import Clip, ClipConfig, TextEncoder, TextEncoderConfig, TransformerConfig
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.owlvit import Owlv2Config, OwlViT, OwlViTConfig
from ovsgg_jax.models.siglip import Siglip, SiglipConfig
from ovsgg_jax.models.text_packing import PackedChunks, TokenIds, encode_chunks, pack_texts, pad_token_ids
from ovsgg_jax.ops.padding import round_up
from ovsgg_jax.storage.cache import ArrayCache
from ovsgg_jax.storage.hashing import compute_checksum, hash_repr

DualEncoderConfig = ClipConfig | SiglipConfig | OwlViTConfig

MAX_CACHED_TEXTS = 8192
TEXT_CACHE_KEY = "texts"
_ACCELERATOR_CHUNK_BATCH_SIZE = 16

_EmbeddingsByHash = dict[str, Float[np.ndarray, "projection_dim"]]


@dataclasses.dataclass(frozen=True, eq=False)
class DualEncoder[Config: DualEncoderConfig]:
    """A dual encoder with its weights and its tokenizer.

    Attributes:
        config: The hyperparameters. Their class determines the architecture.
        params: Read-only NumPy arrays, which the caller transfers to its devices. `get_dual_encoder_shapes`
            describes the tree.
        tokenizer: Adds the start and end tokens by default.
        text_cache: The disk cache for the results of `embed_texts`, or None. It is not an `__init__`
            argument, so that `dataclasses.replace` does not pass it to a copy with different weights.
    """

    config: Config
    params: Params = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    text_cache: ArrayCache | None = dataclasses.field(default=None, init=False, repr=False)

    def embed_texts(self, texts: Sequence[str]) -> Float[np.ndarray, "texts projection_dim"]:
        """Returns the L2-normalized embeddings of `texts`, which are cached in memory and in `text_cache`.

        Raises:
            InputError: If `tokenize_name` rejects a text.
        """
        keys, embeddings = [hash_repr(str(text)) for text in texts], self._cached_embeddings
        uncached_texts = {
            key: self.tokenize_name(text)
            for key, text in zip(keys, texts, strict=True)
            if key not in embeddings
        }
        if uncached_texts:
            embeddings |= zip(uncached_texts, self.embed_tokens(list(uncached_texts.values())), strict=True)
            if self.text_cache:
                add_text_embeddings(self.text_cache, {key: embeddings[key] for key in keys})
        return np.array([embeddings[key] for key in keys], np.float32).reshape(
            -1, self.config.text.projection_dim
        )

    def embed_tokens(self, texts: Sequence[TokenIds]) -> Float[np.ndarray, "texts projection_dim"]:
        """Returns the L2-normalized embeddings of the tokenized `texts`, without caching."""
        return embed_token_ids(self.config.text, self.params["text"], pad_token_ids(texts))

    def tokenize_name(self, text: str) -> TokenIds:
        """Tokenizes `text` without truncation.

        Raises:
            InputError: If `text` exceeds the text encoder's maximum length, or is not valid Unicode.
        """
        token_ids, max_length = tokenize_text(self.tokenizer, text), self.config.text.max_length
        if len(token_ids) > max_length:
            raise InputError(
                f"{text!r} is too long: it has {len(token_ids)} tokens including special tokens, and the "
                f"text encoder accepts at most {max_length}. Use a short English name"
            )
        return token_ids

    def tokenize_descriptions(self, texts: Sequence[str]) -> list[TokenIds]:
        """Tokenizes `texts`, and truncates each to the maximum length while keeping its end token."""
        sequences = (tokenize_text(self.tokenizer, text) for text in texts)
        return [
            (*token_ids[:-1][: self.config.text.max_length - 1], token_ids[-1]) for token_ids in sequences
        ]

    def resize_image(self, image: Image.Image) -> UInt8[np.ndarray, "size size 3"]:
        """Resizes the RGB `image` to the square input without cropping, which preserves normalized boxes."""
        size = self.config.image.image_size
        return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))

    @property
    def image_params(self) -> Params:
        """The parameters of `build_image_module(config)`."""
        return {name: value for name, value in self.params.items() if name not in ("text", "logit_scale")}

    @functools.cached_property
    def image_checksum(self) -> str:
        return _compute_encoder_checksum(self.config.image.transformer, self.image_params)

    @functools.cached_property
    def text_checksum(self) -> str:
        return _compute_encoder_checksum(self.config.text.transformer, self.params["text"])

    @property
    def full_checksum(self) -> str:
        return self.image_checksum + self.text_checksum

    @functools.cached_property
    def tokenizer_checksum(self) -> str:
        """A hash of everything that `tokenize_descriptions` depends on."""
        return hash_repr((self.tokenizer.to_str(), self.config.text.max_length))

    @functools.cached_property
    def _cached_embeddings(self) -> _EmbeddingsByHash:
        return load_text_embeddings(self.text_cache) if self.text_cache else {}


def build_image_module(config: DualEncoderConfig, dtype: DTypeLike = jnp.float32) -> nn.Module:
    """Returns the Flax module that encodes images for `config`, with matmuls in `dtype`."""
    module_classes: dict[type, Any] = {
        ClipConfig: Clip,
        SiglipConfig: Siglip,
        OwlViTConfig: OwlViT,
        Owlv2Config: OwlViT,
    }
    return module_classes[type(config)](config, dtype)


def get_dual_encoder_shapes(config: DualEncoderConfig) -> Params:
    """Returns the parameter shapes for `config`.

    The tree has the image module's parameters, plus "text", plus "logit_scale" unless the model is OWL-ViT.
    """

    def init_params() -> Params:
        key, token_ids = jax.random.key(0), np.zeros(1, np.int32)
        pixels = np.zeros((config.image.image_size, config.image.image_size, 3), np.uint8)
        text_params = TextEncoder(config.text).init(key, token_ids, token_ids, np.ones((1, 1), bool))[
            "params"
        ]
        logit_scale = {} if isinstance(config, OwlViTConfig) else {"logit_scale": jnp.zeros(1)}
        return {**build_image_module(config).init(key, pixels)["params"], "text": text_params, **logit_scale}

    return jax.eval_shape(init_params)


def check_encoder_unchanged(source: str, checksum: str, expected_checksum: str) -> None:
    """Checks that a frozen encoder still has the weights that a model was trained with.

    Args:
        source: The encoder's Hugging Face name or directory.
        checksum: The checksum of its current weights.
        expected_checksum: The checksum that the model recorded.

    Raises:
        InputError: If the checksums differ.
    """
    if checksum != expected_checksum:
        raise InputError(
            f"the weights of {source} differ from those that this model was trained with "
            f"(checksum {checksum}, expected {expected_checksum}); restore the original weights, "
            "or train again in a new --workdir"
        )


def _compute_encoder_checksum(config: TransformerConfig, params: Params) -> str:
    return compute_checksum([(config.num_heads, config.epsilon), *jax.tree.leaves(params)])


def tokenize_text(tokenizer: Tokenizer, text: str, add_special_tokens: bool = True) -> TokenIds:
    """Returns the ids that `tokenizer` gives `text`, with the start and end tokens if `add_special_tokens`.

    Raises:
        InputError: If `text` is not valid Unicode.
    """
    try:
        text.encode()
    except UnicodeEncodeError:  # Python decodes invalid bytes in command-line arguments to lone surrogates.
        raise InputError(f"{text!r} is not valid text; encode it as UTF-8") from None
    return tuple(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)


def get_chunk_batch_size() -> int:
    """Returns how many chunks (sequences of packed texts, see `pack_texts`) a device encodes per call."""
    return 1 if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_BATCH_SIZE


def embed_token_ids(
    config: TextEncoderConfig,
    params: Params,
    token_ids: Int[np.ndarray, "texts max_length"],
    learned_embeddings: Float[np.ndarray, "learned_tokens dim"] | None = None,
) -> Float[np.ndarray, "texts projection_dim"]:
    """Returns the L2-normalized embedding of each tokenized text.

    Args:
        config: The text encoder's config.
        params: The text encoder's parameters.
        token_ids: The result of `pad_token_ids`.
        learned_embeddings: The input vectors that negative token ids refer to.
    """
    chunks, text_indices = pack_texts(token_ids, config)
    batch_size = get_chunk_batch_size()
    chunks = chunks.pad_chunks(round_up(len(chunks.ids), batch_size))
    params, learned_embeddings = jax.device_put((params, learned_embeddings))
    outputs = np.empty((*chunks.output_indices.shape, config.projection_dim), np.float32)
    for start in range(0, len(outputs), batch_size):
        batch_slice = slice(start, start + batch_size)
        batch = jax.tree.map(operator.itemgetter(batch_slice), chunks)
        outputs[batch_slice] = _embed_chunks(config, params, batch, learned_embeddings)
    return outputs.reshape(-1, config.projection_dim)[text_indices]


@lazy_jit(static_argnums=[0])
def _embed_chunks(
    config: TextEncoderConfig,
    params: Params,
    chunks: PackedChunks,
    learned_embeddings: Float[Array, "learned_tokens dim"] | None,
) -> Float[Array, "chunks texts projection_dim"]:
    with jax.default_matmul_precision("highest"):  # The results are cached, and reused on any device.
        return encode_chunks(config, params, chunks, learned_embeddings)


def load_text_embeddings(cache: ArrayCache) -> _EmbeddingsByHash:
    """Returns the embeddings in `cache` by the hash of their text, oldest first."""
    arrays = cache.load(TEXT_CACHE_KEY)
    return dict(zip(arrays["digests"].tolist(), arrays["embeddings"], strict=True)) if arrays else {}


def add_text_embeddings(cache: ArrayCache, embeddings: _EmbeddingsByHash) -> None:
    """Merges `embeddings` into those that any process has stored in `cache`.

    The oldest entries beyond `MAX_CACHED_TEXTS` are evicted.
    """
    older_embeddings = {
        key: value for key, value in load_text_embeddings(cache).items() if key not in embeddings
    }
    keys, values = zip(*list((older_embeddings | embeddings).items())[-MAX_CACHED_TEXTS:], strict=True)
    cache.save(TEXT_CACHE_KEY, {"digests": keys, "embeddings": values})
