"""Reads Grounding DINO in the format of the transformers library. It does not need PyTorch."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
import pydantic
import safetensors.numpy

from ovsgg_jax.models.bert import BertConfig
from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.ovsgtr import OvSGTRConfig
from ovsgg_jax.models.swin import SwinConfig
from ovsgg_jax.weights.conversion import convert_state_dict
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel
from ovsgg_jax.weights.read_errors import report_read_errors
from ovsgg_jax.weights.transformers_config import HF_CONFIG_FILE, HF_WEIGHTS_FILE, read_transformers_config
from ovsgg_jax.weights.transformers_key_map import IGNORED_KEYS, build_key_map, rename_to_published_keys
from ovsgg_jax.weights.variants import get_grounding_dino_shapes


# A Literal field has only one supported value. It is checked here, since tensor shapes do not reveal it.
class _SwinSchema(pydantic.BaseModel):
    model_type: Literal["swin"]
    hidden_act: Literal["gelu"]
    embed_dim: int
    depths: tuple[int, int, int, int]
    num_heads: tuple[int, int, int, int]
    window_size: int


class BertSchema(pydantic.BaseModel):
    """The fields of a BERT's config.json."""

    model_type: Literal["bert"]
    hidden_act: Literal["gelu"]
    vocab_size: Literal[30522]  # The tokenizer is always that of bert-base-uncased.
    max_position_embeddings: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int

    def build_config(self) -> BertConfig:
        """Returns these fields as a `BertConfig`."""
        return BertConfig(
            vocab_size=self.vocab_size,
            max_length=self.max_position_embeddings,
            embed_dim=self.hidden_size,
            mlp_dim=self.intermediate_size,
            num_heads=self.num_attention_heads,
            num_layers=self.num_hidden_layers,
        )


class _GroundingDinoSchema(pydantic.BaseModel):
    model_type: Literal["grounding-dino"]
    activation_function: Literal["relu"]
    positional_embedding_temperature: Literal[20]
    decoder_bbox_embed_share: Literal[True]
    backbone_config: _SwinSchema
    text_config: BertSchema
    d_model: int
    encoder_ffn_dim: int
    encoder_attention_heads: int
    decoder_attention_heads: int
    encoder_n_points: int
    encoder_layers: int
    decoder_layers: int
    num_queries: int

    @pydantic.model_validator(mode="after")
    def _check_head_counts(self) -> Self:
        if self.encoder_attention_heads != self.decoder_attention_heads:
            raise ValueError(
                f"encoder_attention_heads={self.encoder_attention_heads} must equal "
                f"decoder_attention_heads={self.decoder_attention_heads}"
            )
        return self


def read_transformers_checkpoint(directory: Path) -> OvSGTRModel:
    """Converts the output of `save_pretrained` in `directory`. The result has no relation parameters.

    Raises:
        InputError: If a file is missing or corrupt, or the model is not a supported Grounding DINO.
    """
    config = read_grounding_dino_config(directory / HF_CONFIG_FILE)
    state_dict: dict[str, np.ndarray] = {}
    # A large model may be saved in shards.
    for path in sorted(directory.glob("model-*-of-*.safetensors")) or [directory / HF_WEIGHTS_FILE]:
        with report_read_errors(path):
            state_dict |= safetensors.numpy.load_file(path)
    params = convert_state_dict(
        rename_to_published_keys(state_dict),
        build_key_map(),
        get_grounding_dino_shapes(config),
        IGNORED_KEYS,
        str(directory),
    )
    return OvSGTRModel(config, params)


def read_grounding_dino_config(path: Path) -> OvSGTRConfig:
    """Converts the config.json at `path` into a config without relation queries."""
    source = read_transformers_config(path, _GroundingDinoSchema)
    swin = source.backbone_config
    return OvSGTRConfig(
        SwinConfig(swin.embed_dim, swin.depths, swin.num_heads, swin.window_size),
        source.text_config.build_config(),
        DetectorConfig(
            embed_dim=source.d_model,
            mlp_dim=source.encoder_ffn_dim,
            num_heads=source.encoder_attention_heads,
            num_points=source.encoder_n_points,
            encoder_layers=source.encoder_layers,
            decoder_layers=source.decoder_layers,
            num_queries=source.num_queries,
            relation_queries=0,
            logit_epsilon=1e-5,  # transformers' value; the official implementation uses 1e-3.
        ),
    )
