"""Reads the .pth checkpoints of the official OvSGTR and Grounding DINO implementations.

In their keys, "rln" abbreviates "relation". `EdgeConfig` configures OvSGTR's relation classifier.
"""

from pathlib import Path

from ovsgg_jax.errors import InputError
from ovsgg_jax.models.edge_head import EdgeConfig
from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.ovsgtr import OvSGTRConfig, get_ovsgtr_shapes
from ovsgg_jax.weights.conversion import StateDict, convert_state_dict
from ovsgg_jax.weights.official_key_map import IGNORED_KEYS, build_key_map
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel
from ovsgg_jax.weights.torch_checkpoint import read_state_dict
from ovsgg_jax.weights.variants import BACKBONES, get_grounding_dino_shapes


def read_official_checkpoint(path: Path) -> OvSGTRModel:
    """Converts the checkpoint at `path`. For Grounding DINO, the result has no relation parameters.

    Raises:
        InputError: If the file is unreadable, or its tensors match no supported variant.
    """
    state_dict = read_state_dict(path)
    config = infer_config(state_dict, str(path))
    if any(key.startswith("rln_") for key in state_dict):
        shapes = get_ovsgtr_shapes(config)
    else:
        shapes = get_grounding_dino_shapes(config, has_label_embedding="label_enc.weight" in state_dict)
    return OvSGTRModel(
        config, convert_state_dict(state_dict, build_key_map(), shapes, IGNORED_KEYS, str(path))
    )


def infer_config(state_dict: StateDict, source_name: str) -> OvSGTRConfig:
    """Infers the variant from selected tensors. Conversion then checks all the others against it.

    Args:
        state_dict: The tensors of an official checkpoint.
        source_name: Identifies the checkpoint in error messages.

    Raises:
        InputError: If the backbone is neither Swin-T nor Swin-B.
    """
    patch_kernel = state_dict.get("backbone.0.patch_embed.proj.weight")
    if patch_kernel is None:
        raise InputError(
            f"{source_name} is not a checkpoint of OvSGTR or Grounding DINO: it has no Swin backbone"
        )
    swin = next((swin for swin in BACKBONES if patch_kernel.shape[:1] == (swin.embed_dim,)), None)
    if swin is None:
        raise InputError(
            f"{source_name} has a backbone other than {' and '.join(BACKBONES.values())}: "
            f"its patch embedding has shape {list(patch_kernel.shape)}"
        )
    queries = state_dict.get("rln_embed.weight")
    detector = DetectorConfig(relation_queries=len(queries) if queries is not None and queries.ndim else 0)
    return OvSGTRConfig(swin=swin, detector=detector, edges=_infer_edge_config(state_dict))


def _infer_edge_config(state_dict: StateDict) -> EdgeConfig:
    module_names = {key.partition(".")[0] for key in state_dict}
    if "rln_freq_bias" in module_names:
        return EdgeConfig("frequency")
    return EdgeConfig("classifier" if "rln_classifier" in module_names else "text")
