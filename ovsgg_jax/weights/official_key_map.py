"""The key map for the checkpoints of the official OvSGTR and Grounding DINO implementations.

A key map gives the PyTorch tensors of each Flax parameter (see `weights.conversion`). In the checkpoints,
"rln" abbreviates "relation". The edge head is OvSGTR's relation classifier.
"""

from ovsgg_jax.weights.conversion import (
    KeyMap,
    map_convolution,
    map_dense,
    map_mlp,
    map_norm,
    map_numbered_mlp,
    map_packed_attention,
    map_patch_convolution,
    map_tensor,
    merge_key_maps,
)

# Buffers, BERT's unused pooler, and aliases of shared tensors.
IGNORED_KEYS = (
    r".*\.(position_ids|relative_position_index)|bert\.pooler\..*"
    r"|bbox_embed\.[1-9]\..*|transformer\.decoder\.(bbox_embed|rln_embed)\..*"
)


def build_key_map() -> KeyMap:
    """Returns the key map for the parameters of every variant."""
    return merge_key_maps(
        _map_swin("swin", "backbone.0"),
        map_bert("bert", "bert"),
        map_dense("object_projection", "feat_map"),
        map_dense("predicate_projection", "rln_text_proj"),
        map_tensor("label_embedding/embedding", "label_enc.weight"),
        _map_pyramid("detector/pyramid"),
        _map_encoder("detector/encoder", "transformer.encoder"),
        map_dense("detector/selection/project", "transformer.enc_output"),
        map_norm("detector/selection/norm", "transformer.enc_output_norm"),
        map_numbered_mlp("detector/selection/box_head", "transformer.enc_out_bbox_embed", 3),
        map_tensor("detector/query_contents", "transformer.tgt_embed.weight"),
        _map_decoder("detector/decoder", "transformer.decoder"),
        map_numbered_mlp("edge_head", "rln_proj", 2),
        map_dense("edge_head/classifier", "rln_classifier"),
        map_tensor("edge_head/frequency_bias/embedding", "rln_freq_bias.obj_baseline.weight"),
    )


def map_bert(target: str, source: str) -> KeyMap:
    """Maps the `BertModel` `source` of the transformers library to `target`."""
    target_layer, source_layer = f"{target}/layers", f"{source}.encoder.layer.{{}}"
    return merge_key_maps(
        # "words" and "segments" are the token and token type embeddings.
        map_tensor(f"{target}/words/embedding", f"{source}.embeddings.word_embeddings.weight"),
        map_tensor(f"{target}/positions/embedding", f"{source}.embeddings.position_embeddings.weight"),
        map_tensor(f"{target}/segments/embedding", f"{source}.embeddings.token_type_embeddings.weight"),
        map_norm(f"{target}/norm", f"{source}.embeddings.LayerNorm"),
        *(
            map_dense(f"{target_layer}/attention/{projection}", f"{source_layer}.attention.self.{projection}")
            for projection in ("query", "key", "value")
        ),
        map_dense(f"{target_layer}/attention/out", f"{source_layer}.attention.output.dense"),
        map_norm(f"{target_layer}/attention_norm", f"{source_layer}.attention.output.LayerNorm"),
        map_mlp(f"{target_layer}/mlp", f"{source_layer}.intermediate.dense", f"{source_layer}.output.dense"),
        map_norm(f"{target_layer}/mlp_norm", f"{source_layer}.output.LayerNorm"),
    )


def _map_swin(target: str, source: str) -> KeyMap:
    key_maps = [
        map_patch_convolution(f"{target}/patch_embed", f"{source}.patch_embed.proj"),
        map_norm(f"{target}/patch_norm", f"{source}.patch_embed.norm"),
    ]
    for stage in range(4):
        target_layer, source_layer = f"{target}/stage_{stage}", f"{source}.layers.{stage}.blocks.{{}}"
        key_maps += [
            map_norm(f"{target_layer}/attention/norm", f"{source_layer}.norm1"),
            map_dense(f"{target_layer}/attention/qkv", f"{source_layer}.attn.qkv"),
            map_dense(f"{target_layer}/attention/out", f"{source_layer}.attn.proj"),
            map_tensor(
                f"{target_layer}/attention/position_bias", f"{source_layer}.attn.relative_position_bias_table"
            ),
            map_norm(f"{target_layer}/feed_forward/norm", f"{source_layer}.norm2"),
            map_mlp(f"{target_layer}/feed_forward/mlp", f"{source_layer}.mlp.fc1", f"{source_layer}.mlp.fc2"),
        ]
    for stage in range(1, 4):
        key_maps += [
            map_norm(f"{target}/merge_{stage}/norm", f"{source}.layers.{stage - 1}.downsample.norm"),
            map_dense(f"{target}/merge_{stage}/reduce", f"{source}.layers.{stage - 1}.downsample.reduction"),
            map_norm(f"{target}/norm_{stage}", f"{source}.norm{stage}"),
        ]
    return merge_key_maps(*key_maps)


def _map_pyramid(target: str) -> KeyMap:
    return merge_key_maps(
        *(map_patch_convolution(f"{target}/project_{level}", f"input_proj.{level}.0") for level in range(3)),
        # "halve" is the stride-2 convolution that computes the coarsest feature map.
        map_convolution(f"{target}/halve", "input_proj.3.0"),
        *(map_norm(f"{target}/norm_{level}", f"input_proj.{level}.1") for level in range(4)),
        # "level_codes" are the learned embeddings of the feature levels.
        map_tensor(f"{target}/level_codes", "transformer.level_embed"),
    )


def _map_encoder(target: str, source: str) -> KeyMap:
    fusion, text, image = (f"{source}.{name}.{{}}" for name in ("fusion_layers", "text_layers", "layers"))
    return merge_key_maps(
        map_norm(f"{target}/fusion/image_norm", f"{fusion}.layer_norm_v"),
        map_norm(f"{target}/fusion/text_norm", f"{fusion}.layer_norm_l"),
        map_dense(f"{target}/fusion/image_query", f"{fusion}.attn.v_proj"),
        map_dense(f"{target}/fusion/text_key", f"{fusion}.attn.l_proj"),
        map_dense(f"{target}/fusion/image_value", f"{fusion}.attn.values_v_proj"),
        map_dense(f"{target}/fusion/text_value", f"{fusion}.attn.values_l_proj"),
        map_dense(f"{target}/fusion/image_out", f"{fusion}.attn.out_v_proj"),
        map_dense(f"{target}/fusion/text_out", f"{fusion}.attn.out_l_proj"),
        # "image_gate" and "text_gate" are the LayerScale parameters.
        map_tensor(f"{target}/fusion/image_gate", f"{fusion}.gamma_v"),
        map_tensor(f"{target}/fusion/text_gate", f"{fusion}.gamma_l"),
        map_packed_attention(f"{target}/text/attention", f"{text}.self_attn"),
        _map_norms_and_mlp(f"{target}/text", text),
        map_deformable_attention(f"{target}/image/attention", f"{target}/values", f"{image}.self_attn"),
        _map_norms_and_mlp(f"{target}/image", image),
    )


def _map_decoder(target: str, source: str) -> KeyMap:
    target_layer, source_layer = f"{target}/layers", f"{source}.layers.{{}}"
    return merge_key_maps(
        map_packed_attention(f"{target_layer}/self_attention", f"{source_layer}.self_attn"),
        map_norm(f"{target_layer}/self_norm", f"{source_layer}.norm2"),
        map_packed_attention(f"{target_layer}/text_attention", f"{source_layer}.ca_text"),
        map_norm(f"{target_layer}/text_norm", f"{source_layer}.catext_norm"),
        map_deformable_attention(
            f"{target_layer}/image_attention", f"{target_layer}/values", f"{source_layer}.cross_attn"
        ),
        map_norm(f"{target_layer}/image_norm", f"{source_layer}.norm1"),
        map_packed_attention(f"{target_layer}/relation_attention", f"{source_layer}.relation_cross_attn"),
        map_norm(f"{target_layer}/relation_norm", f"{source_layer}.norm12"),
        map_mlp(f"{target_layer}/mlp", f"{source_layer}.linear1", f"{source_layer}.linear2"),
        map_norm(f"{target_layer}/mlp_norm", f"{source_layer}.norm3"),
        map_norm(f"{target}/norm", f"{source}.norm"),
        # "code_head" is the MLP that maps a reference box's sine encoding to a position embedding.
        map_numbered_mlp(f"{target}/code_head", f"{source}.ref_point_head", 2),
        map_numbered_mlp(f"{target}/box_head", "bbox_embed.0", 3),
        map_tensor(f"{target}/relation_queries", "rln_embed.weight"),
    )


def _map_norms_and_mlp(target: str, source: str) -> KeyMap:
    return merge_key_maps(
        map_norm(f"{target}/attention_norm", f"{source}.norm1"),
        map_mlp(f"{target}/mlp", f"{source}.linear1", f"{source}.linear2"),
        map_norm(f"{target}/mlp_norm", f"{source}.norm2"),
    )


def map_deformable_attention(target: str, value_target: str, source: str) -> KeyMap:
    """Maps the deformable attention `source` to `target`, and its value projection to `value_target`."""
    return merge_key_maps(
        map_dense(f"{value_target}/project", f"{source}.value_proj"),
        map_dense(f"{target}/offsets", f"{source}.sampling_offsets"),
        map_dense(f"{target}/weights", f"{source}.attention_weights"),
        map_dense(f"{target}/out", f"{source}.output_proj"),
    )
