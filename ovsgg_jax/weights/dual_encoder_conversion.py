"""Converts a transformers config, tokenizer and weights of CLIP, SigLIP, OWL-ViT or OWLv2."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import flax.serialization
import jax
import pydantic
from flax.traverse_util import flatten_dict
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from ovsgg_jax.errors import InputError
from ovsgg_jax.models.clip import (
    ClipConfig,
    ImageEncoderConfig,
    TextEncoderConfig,
    TransformerConfig,
    quick_gelu,
)
from ovsgg_jax.models.layers import Params, gelu
from ovsgg_jax.models.owlvit import Owlv2Config, OwlViTConfig
from ovsgg_jax.models.siglip import SiglipConfig
from ovsgg_jax.weights.conversion import StateDict, convert_state_dict
from ovsgg_jax.weights.dual_encoder import DualEncoderConfig, get_dual_encoder_shapes
from ovsgg_jax.weights.dual_encoder_key_map import IGNORED_KEYS, build_key_map
from ovsgg_jax.weights.read_errors import report_read_errors
from ovsgg_jax.weights.safetensors_file import memory_map_tensors
from ovsgg_jax.weights.torch_checkpoint import read_state_dict
from ovsgg_jax.weights.transformers_config import HF_WEIGHTS_FILE, read_transformers_config

HF_TOKENIZER_FILE = "tokenizer.json"
# In order of preference. OpenAI's CLIP ViT-B has no safetensors file, and only the last needs PyTorch.
WEIGHT_FILES = HF_WEIGHTS_FILE, "flax_model.msgpack", "pytorch_model.bin"

_CLIP_START_TOKEN, _CLIP_END_TOKEN = "<|startoftext|>", "<|endoftext|>"
_CLIP_WORD_PATTERN = (
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
)
_ACTIVATIONS: dict[str, Any] = {"quick_gelu": quick_gelu, "gelu": gelu, "gelu_pytorch_tanh": jax.nn.gelu}


class _TransformerSchema(pydantic.BaseModel):
    hidden_act: Literal["quick_gelu", "gelu", "gelu_pytorch_tanh"]
    layer_norm_eps: pydantic.PositiveFloat
    num_hidden_layers: pydantic.PositiveInt
    hidden_size: pydantic.PositiveInt
    intermediate_size: pydantic.PositiveInt
    num_attention_heads: pydantic.PositiveInt

    def build_config(self) -> TransformerConfig:
        return TransformerConfig(
            embed_dim=self.hidden_size,
            mlp_dim=self.intermediate_size,
            num_heads=self.num_attention_heads,
            num_layers=self.num_hidden_layers,
            activation=_ACTIVATIONS[self.hidden_act],
            epsilon=self.layer_norm_eps,
        )


class _VisionSchema(_TransformerSchema):
    image_size: pydantic.PositiveInt
    patch_size: pydantic.PositiveInt


class _TextSchema(_TransformerSchema):
    vocab_size: pydantic.PositiveInt
    max_position_embeddings: pydantic.PositiveInt


class _DualEncoderSchema(pydantic.BaseModel):
    model_type: Literal["clip", "siglip", "owlvit", "owlv2"]
    vision_config: _VisionSchema
    text_config: _TextSchema
    projection_dim: pydantic.PositiveInt | None = None  # SigLIP has none.


def read_dual_encoder_config(path: Path) -> DualEncoderConfig:
    """Converts the config.json at `path`.

    Raises:
        InputError: If the file is missing or corrupt, or describes an unsupported model.
    """
    source = read_transformers_config(path, _DualEncoderSchema)
    vision, text = source.vision_config, source.text_config
    image_config = ImageEncoderConfig(vision.build_config(), vision.image_size, vision.patch_size)
    # SigLIP has no image projection, so it projects texts to the image encoder's dimension.
    text_config = TextEncoderConfig(
        text.build_config(), text.vocab_size, text.max_position_embeddings, projection_dim=vision.hidden_size
    )
    if source.model_type == "siglip":
        return SiglipConfig(
            image_config, dataclasses.replace(text_config, causal=False, projection_bias=True)
        )
    if source.projection_dim is None:
        raise InputError(f"{path} is invalid: projection_dim must be a positive integer")
    text_config = dataclasses.replace(text_config, projection_dim=source.projection_dim)
    if source.model_type == "clip":
        return ClipConfig(image_config, text_config)
    config_class = Owlv2Config if source.model_type == "owlv2" else OwlViTConfig
    return config_class(image_config, text_config)


def get_tokenizer_file_names(config: DualEncoderConfig) -> tuple[str, ...]:
    """Returns the tokenizer files that the Hugging Face Hub has for a model with `config`.

    Newer releases of transformers save `HF_TOKENIZER_FILE` instead, for any model.
    """
    return (HF_TOKENIZER_FILE,) if isinstance(config, SiglipConfig) else ("vocab.json", "merges.txt")


def read_tokenizer(paths: Mapping[str, Path], config: DualEncoderConfig) -> Tokenizer:
    """Returns a tokenizer that gives the token ids of transformers, and runs without that library.

    Unlike in transformers, a start or end token that occurs literally in a text is tokenized as text.

    Args:
        paths: The tokenizer's files by name: `HF_TOKENIZER_FILE`, or those of `get_tokenizer_file_names`.
        config: The model's config.

    Raises:
        InputError: If the files are corrupt, or are not the tokenizer of this model.
    """
    if isinstance(config, SiglipConfig):
        tokenizer = _read_siglip_tokenizer(paths[HF_TOKENIZER_FILE])
    else:
        tokenizer = _read_clip_tokenizer(paths)
    if isinstance(config, OwlViTConfig):
        tokenizer.add_special_tokens(["!"])  # It is OWL-ViT's pad token, so transformers splits texts at it.
    if tokenizer.get_vocab_size() > config.text.vocab_size:
        directory = next(iter(paths.values())).parent
        raise InputError(
            f"the tokenizer in {directory} has {tokenizer.get_vocab_size()} tokens, but "
            f"config.json has vocab_size={config.text.vocab_size}; save the model's own processor there"
        )
    return tokenizer


def _read_clip_tokenizer(paths: Mapping[str, Path]) -> Tokenizer:
    """Builds the pipeline of transformers' CLIPTokenizer, whose import takes seconds, on the files' BPE."""
    with report_read_errors(*paths.values()) as path:
        if HF_TOKENIZER_FILE in paths:
            model = Tokenizer.from_file(str(path)).model
        else:
            model = models.BPE.from_file(
                *map(str, paths.values()),
                unk_token=_CLIP_END_TOKEN,
                continuing_subword_prefix="",
                end_of_word_suffix="</w>",
            )

    def get_token_and_id(token: str) -> tuple[str, int]:
        if (token_id := model.token_to_id(token)) is None:
            raise InputError(
                f"the tokenizer in {path.parent} is not CLIP's, since it has no token {token}; "
                "save the model's own tokenizer there"
            )
        return token, token_id

    start, end = map(get_token_and_id, (_CLIP_START_TOKEN, _CLIP_END_TOKEN))
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Replace(Regex(r"\s+"), " "), normalizers.Lowercase()]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_CLIP_WORD_PATTERN), behavior="removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.post_processor = processors.RobertaProcessing(
        end, start, trim_offsets=False, add_prefix_space=False
    )
    return tokenizer


def _read_siglip_tokenizer(path: Path) -> Tokenizer:
    """Reads tokenizer.json, because transformers' SiglipTokenizer is Python code, which cannot be cached."""
    with report_read_errors(path):
        source = Tokenizer.from_file(str(path))
    if not isinstance(source.model, models.Unigram):
        raise InputError(f"{path} is not the tokenizer of SigLIP 1; SigLIP 2 is not supported")
    tokenizer = Tokenizer(source.model)  # without the added tokens
    tokenizer.pre_tokenizer, tokenizer.post_processor = source.pre_tokenizer, source.post_processor
    # SiglipTokenizer also removes these three characters and lowercases a final sigma; the file does not.
    replacements = ("[</>]", ""), (r"(?<=\p{L})Σ\b", "ς")
    tokenizer.normalizer = normalizers.Sequence(
        [
            *(normalizers.Replace(Regex(pattern), content) for pattern, content in replacements),
            source.normalizer,
        ]
    )
    return tokenizer


def read_dual_encoder_params(path: Path, config: DualEncoderConfig) -> Params:
    """Converts the weights at `path`, which is one of `WEIGHT_FILES`, for a model with `config`.

    The parameters may be non-contiguous views of the file.

    Raises:
        InputError: If the file is missing or corrupt, or its tensors do not match `config`.
    """
    with report_read_errors(path):
        if path.suffix == ".msgpack":
            state_dict = _convert_flax_to_state_dict(flax.serialization.msgpack_restore(path.read_bytes()))
        elif path.suffix == ".bin":
            state_dict = read_state_dict(path)
        else:
            state_dict = memory_map_tensors(path)
    return convert_state_dict(
        state_dict,
        build_key_map(config),
        get_dual_encoder_shapes(config),
        IGNORED_KEYS,
        str(path),
        copy=False,
    )


def _convert_flax_to_state_dict(params: Params) -> StateDict:
    """Gives the parameters of a Flax model of transformers 4 the names and layouts of its PyTorch model."""
    state_dict = {}
    for (*module_path, name), value in flatten_dict(params).items():
        if name == "kernel":
            value = value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T
        torch_name = "weight" if name in ("kernel", "scale", "embedding") else name
        state_dict[".".join([*module_path, torch_name])] = value
    return state_dict
