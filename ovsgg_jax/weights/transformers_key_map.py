"""The key map for Grounding DINO in the transformers format, with the keys of its Hugging Face files.

A key map gives the PyTorch tensors of each Flax parameter (see `weights.conversion`).
"""

import re

import numpy as np

from ovsgg_jax.weights.conversion import (
    KeyMap,
    StateDict,
    TensorSource,
    map_convolution,
    map_dense,
    map_mlp,
    map_norm,
    map_numbered_mlp,
    map_patch_convolution,
    map_tensor,
    merge_key_maps,
)
from ovsgg_jax.weights.official_key_map import map_bert, map_deformable_attention

_SWIN_PREFIX = "model.backbone.conv_encoder.model"

# Buffers, the unused last layers of Swin and BERT, and aliases of the shared box head.
IGNORED_KEYS = (
    r".*\.(position_ids|relative_position_index)"
    rf"|{re.escape(_SWIN_PREFIX)}\.layernorm\..*|model\.text_backbone\.pooler\..*|bbox_embed\.[1-9]\d*\..*"
)

# transformers 5 uses other keys in memory, and writes them when `save_original_format=False`.
_KEY_REPLACEMENTS = {
    r"conv_encoder\.model\.swin\.": "conv_encoder.model.",
    r"\.attention\.q_proj\.": ".attention.self.query.",
    r"\.attention\.k_proj\.": ".attention.self.key.",
    r"\.attention\.v_proj\.": ".attention.self.value.",
    r"\.attention\.o_proj\.": ".attention.output.dense.",
    r"\.attention\.relative_position_bias\.": ".attention.self.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
    # A file may store a shared tensor under any of its aliases.
    r"^model\.decoder\.bbox_embed\.": "bbox_embed.",
}


def rename_to_published_keys(state_dict: StateDict) -> StateDict:
    """Returns `state_dict` with the keys that the files on the hub use."""

    def rename_key(key: str) -> str:
        for pattern, replacement in _KEY_REPLACEMENTS.items():
            key = re.sub(pattern, replacement, key)
        return key

    return {rename_key(key): value for key, value in state_dict.items()}


def build_key_map() -> KeyMap:
    """Returns the key map for a state dict that `rename_to_published_keys` has normalized."""
    return merge_key_maps(
        _map_swin("swin", _SWIN_PREFIX),
        map_bert("bert", "model.text_backbone"),
        map_dense("object_projection", "model.text_projection"),
        _map_pyramid("detector/pyramid", "model.input_proj_vision"),
        _map_encoder("detector/encoder", "model.encoder.layers.{}"),
        map_dense("detector/selection/project", "model.enc_output"),
        map_norm("detector/selection/norm", "model.enc_output_norm"),
        map_numbered_mlp("detector/selection/box_head", "model.encoder_output_bbox_embed", 3),
        map_tensor("detector/query_contents", "model.query_position_embeddings.weight"),
        _map_decoder("detector/decoder", "model.decoder"),
    )


def _map_swin(target: str, source: str) -> KeyMap:
    key_maps = [
        map_patch_convolution(f"{target}/patch_embed", f"{source}.embeddings.patch_embeddings.projection"),
        map_norm(f"{target}/patch_norm", f"{source}.embeddings.norm"),
    ]
    for stage in range(4):
        target_layer, source_layer = f"{target}/stage_{stage}", f"{source}.encoder.layers.{stage}.blocks.{{}}"
        attention_prefix = f"{source_layer}.attention"
        key_maps += [
            map_norm(f"{target_layer}/attention/norm", f"{source_layer}.layernorm_before"),
            _map_fused_qkv(f"{target_layer}/attention/qkv", f"{attention_prefix}.self"),
            map_dense(f"{target_layer}/attention/out", f"{attention_prefix}.output.dense"),
            map_tensor(
                f"{target_layer}/attention/position_bias",
                f"{attention_prefix}.self.relative_position_bias_table",
            ),
            map_norm(f"{target_layer}/feed_forward/norm", f"{source_layer}.layernorm_after"),
            map_mlp(
                f"{target_layer}/feed_forward/mlp",
                f"{source_layer}.intermediate.dense",
                f"{source_layer}.output.dense",
            ),
        ]
    for stage in range(1, 4):
        downsample_prefix = f"{source}.encoder.layers.{stage - 1}.downsample"
        key_maps += [
            map_norm(f"{target}/merge_{stage}/norm", f"{downsample_prefix}.norm"),
            map_dense(f"{target}/merge_{stage}/reduce", f"{downsample_prefix}.reduction"),
            map_norm(f"{target}/norm_{stage}", f"{source}.hidden_states_norms.stage{stage + 1}"),
        ]
    return merge_key_maps(*key_maps)


def _map_fused_qkv(target: str, source: str) -> KeyMap:
    """Concatenates the query, key and value projections, which `WindowAttention` stores as one matrix."""
    return {
        f"{target}/{target_name}": TensorSource(
            tuple(f"{source}.{projection}.{source_name}" for projection in ("query", "key", "value")),
            lambda *tensors: np.concatenate(tensors).T,
        )
        for target_name, source_name in (("kernel", "weight"), ("bias", "bias"))
    }


def _map_pyramid(target: str, source: str) -> KeyMap:
    return merge_key_maps(
        *(map_patch_convolution(f"{target}/project_{level}", f"{source}.{level}.0") for level in range(3)),
        # "halve" is the stride-2 convolution that computes the coarsest feature map.
        map_convolution(f"{target}/halve", f"{source}.3.0"),
        *(map_norm(f"{target}/norm_{level}", f"{source}.{level}.1") for level in range(4)),
        # "level_codes" are the learned embeddings of the feature levels.
        map_tensor(f"{target}/level_codes", "model.level_embed"),
    )


def _map_encoder(target: str, source: str) -> KeyMap:
    fusion_prefix, text_prefix, image_prefix = (
        f"{source}.{name}_layer" for name in ("fusion", "text_enhancer", "deformable")
    )
    return merge_key_maps(
        map_norm(f"{target}/fusion/image_norm", f"{fusion_prefix}.layer_norm_vision"),
        map_norm(f"{target}/fusion/text_norm", f"{fusion_prefix}.layer_norm_text"),
        map_dense(f"{target}/fusion/image_query", f"{fusion_prefix}.attn.vision_proj"),
        map_dense(f"{target}/fusion/text_key", f"{fusion_prefix}.attn.text_proj"),
        map_dense(f"{target}/fusion/image_value", f"{fusion_prefix}.attn.values_vision_proj"),
        map_dense(f"{target}/fusion/text_value", f"{fusion_prefix}.attn.values_text_proj"),
        map_dense(f"{target}/fusion/image_out", f"{fusion_prefix}.attn.out_vision_proj"),
        map_dense(f"{target}/fusion/text_out", f"{fusion_prefix}.attn.out_text_proj"),
        # "image_gate" and "text_gate" are the LayerScale parameters.
        map_tensor(f"{target}/fusion/image_gate", f"{fusion_prefix}.vision_param"),
        map_tensor(f"{target}/fusion/text_gate", f"{fusion_prefix}.text_param"),
        _map_attention(f"{target}/text/attention", f"{text_prefix}.self_attn"),
        map_norm(f"{target}/text/attention_norm", f"{text_prefix}.layer_norm_before"),
        map_mlp(f"{target}/text/mlp", f"{text_prefix}.fc1", f"{text_prefix}.fc2"),
        map_norm(f"{target}/text/mlp_norm", f"{text_prefix}.layer_norm_after"),
        map_deformable_attention(
            f"{target}/image/attention", f"{target}/values", f"{image_prefix}.self_attn"
        ),
        map_norm(f"{target}/image/attention_norm", f"{image_prefix}.self_attn_layer_norm"),
        map_mlp(f"{target}/image/mlp", f"{image_prefix}.fc1", f"{image_prefix}.fc2"),
        map_norm(f"{target}/image/mlp_norm", f"{image_prefix}.final_layer_norm"),
    )


def _map_decoder(target: str, source: str) -> KeyMap:
    target_layer, source_layer = f"{target}/layers", f"{source}.layers.{{}}"
    return merge_key_maps(
        _map_attention(f"{target_layer}/self_attention", f"{source_layer}.self_attn"),
        map_norm(f"{target_layer}/self_norm", f"{source_layer}.self_attn_layer_norm"),
        _map_attention(f"{target_layer}/text_attention", f"{source_layer}.encoder_attn_text"),
        map_norm(f"{target_layer}/text_norm", f"{source_layer}.encoder_attn_text_layer_norm"),
        map_deformable_attention(
            f"{target_layer}/image_attention", f"{target_layer}/values", f"{source_layer}.encoder_attn"
        ),
        map_norm(f"{target_layer}/image_norm", f"{source_layer}.encoder_attn_layer_norm"),
        map_mlp(f"{target_layer}/mlp", f"{source_layer}.fc1", f"{source_layer}.fc2"),
        map_norm(f"{target_layer}/mlp_norm", f"{source_layer}.final_layer_norm"),
        map_norm(f"{target}/norm", f"{source}.layer_norm"),
        # "code_head" is the MLP that maps a reference box's sine encoding to a position embedding.
        map_numbered_mlp(f"{target}/code_head", f"{source}.reference_points_head", 2),
        map_numbered_mlp(f"{target}/box_head", "bbox_embed.0", 3),
    )


def _map_attention(target: str, source: str) -> KeyMap:
    return merge_key_maps(
        *(
            map_dense(f"{target}/{projection}", f"{source}.{projection}")
            for projection in ("query", "key", "value")
        ),
        map_dense(f"{target}/out", f"{source}.out_proj"),
    )
