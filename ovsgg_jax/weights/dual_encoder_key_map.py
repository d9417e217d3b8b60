"""The key map for CLIP, SigLIP, OWL-ViT and OWLv2 in the format of the transformers library.

A key map gives the PyTorch tensors of each Flax parameter (see `weights.conversion`). The Flax names "words"
and "positions" are the token and position embeddings.
"""

import numpy as np

from ovsgg_jax.models.clip import ClipConfig
from ovsgg_jax.models.owlvit import Owlv2Config
from ovsgg_jax.models.siglip import SiglipConfig
from ovsgg_jax.weights.conversion import (
    KeyMap,
    TensorSource,
    map_dense,
    map_mlp,
    map_norm,
    map_packed_attention,
    map_patch_convolution,
    map_tensor,
    merge_key_maps,
)
from ovsgg_jax.weights.dual_encoder import DualEncoderConfig

# Buffers, parameters that only the contrastive loss uses, and OWLv2's objectness head.
IGNORED_KEYS = (
    r".*\.position_ids|logit_bias|(owlvit|owlv2)\.(logit_scale|visual_projection\.weight)|objectness_head\..*"
)


def build_key_map(config: DualEncoderConfig) -> KeyMap:
    """Returns the key map for a model with `config`."""
    logit_scale = {"logit_scale": TensorSource(("logit_scale",), np.ravel)}
    if isinstance(config, SiglipConfig):
        return merge_key_maps(
            _map_siglip_image_encoder(config),
            _map_text_encoder(config, "text_model", "text_model.head"),
            logit_scale,
        )
    if isinstance(config, ClipConfig):
        return merge_key_maps(
            _map_clip_image_encoder(config, "vision_model", "pre_layrnorm"),  # The typo is in transformers.
            map_dense("projection", "visual_projection"),
            _map_text_encoder(config, "text_model", "text_projection"),
            logit_scale,
        )
    prefix = "owlv2" if isinstance(config, Owlv2Config) else "owlvit"
    return merge_key_maps(
        _map_clip_image_encoder(config, f"{prefix}.vision_model", "pre_layernorm"),
        _map_text_encoder(config, f"{prefix}.text_model", f"{prefix}.text_projection"),
        map_norm("norm", "layer_norm"),
        map_mlp("box_head", *(f"box_head.dense{index}" for index in range(3))),
        map_dense("class_head", "class_head.dense0"),
        map_dense("shift", "class_head.logit_shift"),
        map_dense("scale", "class_head.logit_scale"),
    )


def _map_clip_image_encoder(config: DualEncoderConfig, source: str, input_norm: str) -> KeyMap:
    return merge_key_maps(
        map_patch_convolution("image/patch_embed", f"{source}.embeddings.patch_embedding"),
        map_tensor("image/class_token", f"{source}.embeddings.class_embedding"),
        map_tensor("image/positions", f"{source}.embeddings.position_embedding.weight"),
        map_norm("image/norm", f"{source}.{input_norm}"),
        _map_transformer("image/transformer", source, config.image.transformer.num_layers, "post_layernorm"),
    )


def _map_siglip_image_encoder(config: SiglipConfig) -> KeyMap:
    source, head = "vision_model", "vision_model.head"
    return merge_key_maps(
        map_patch_convolution("patch_embed", f"{source}.embeddings.patch_embedding"),
        map_tensor("positions", f"{source}.embeddings.position_embedding.weight"),
        _map_transformer("transformer", source, config.image.transformer.num_layers, "post_layernorm"),
        {"probe": TensorSource((f"{head}.probe",), lambda probe: probe[0])},
        map_packed_attention("attention", f"{head}.attention"),
        map_norm("norm", f"{head}.layernorm"),
        map_mlp("mlp", f"{head}.mlp.fc1", f"{head}.mlp.fc2"),
    )


def _map_text_encoder(config: DualEncoderConfig, source: str, projection: str) -> KeyMap:
    return merge_key_maps(
        map_tensor("text/words/embedding", f"{source}.embeddings.token_embedding.weight"),
        map_tensor("text/positions/embedding", f"{source}.embeddings.position_embedding.weight"),
        _map_transformer("text/transformer", source, config.text.transformer.num_layers, "final_layer_norm"),
        map_dense("text/projection", projection),
    )


def _map_transformer(target: str, source: str, num_layers: int, output_norm: str) -> KeyMap:
    key_map = map_norm(f"{target}/norm", f"{source}.{output_norm}")
    for index in range(num_layers):
        target_layer, source_layer = f"{target}/block_{index}", f"{source}.encoder.layers.{index}"
        key_map |= merge_key_maps(
            map_norm(f"{target_layer}/attention_norm", f"{source_layer}.layer_norm1"),
            map_dense(f"{target_layer}/attention/query", f"{source_layer}.self_attn.q_proj"),
            map_dense(f"{target_layer}/attention/key", f"{source_layer}.self_attn.k_proj"),
            map_dense(f"{target_layer}/attention/value", f"{source_layer}.self_attn.v_proj"),
            map_dense(f"{target_layer}/attention/out", f"{source_layer}.self_attn.out_proj"),
            map_norm(f"{target_layer}/mlp_norm", f"{source_layer}.layer_norm2"),
            map_mlp(f"{target_layer}/mlp", f"{source_layer}.mlp.fc1", f"{source_layer}.mlp.fc2"),
        )
    return key_map
