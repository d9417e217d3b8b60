"""The variants of OvSGTR and Grounding DINO: their display names and their parameter shapes.

A text head scores predicates against their text embeddings, and so has an open vocabulary.
"""

from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import OvSGTRConfig, get_ovsgtr_shapes
from ovsgg_jax.models.swin import SWIN_B, SWIN_T, SwinConfig

BACKBONES = {SWIN_T: "Swin-T", SWIN_B: "Swin-B"}


def get_backbone_name(config: SwinConfig) -> str:
    """Returns the display name of the backbone with `config`."""
    return BACKBONES.get(config, f"a Swin of width {config.embed_dim}")


def describe_variant(config: OvSGTRConfig) -> str:
    """Returns a summary of `config`, such as "Swin-T, text head, 1 relation query"."""
    query_count = config.detector.relation_queries
    queries = f"{query_count} relation {'query' if query_count == 1 else 'queries'}"
    return f"{get_backbone_name(config.swin)}, {config.edges.kind} head, {queries}"


def get_grounding_dino_shapes(config: OvSGTRConfig, has_label_embedding: bool = False) -> Params:
    """Returns the parameter shapes of Grounding DINO: OvSGTR's, without those for predicting relations.

    Args:
        config: A config without relation queries.
        has_label_embedding: Whether to include the denoising label embedding, which some checkpoints omit.
    """
    excluded_names = {"edge_head", "predicate_projection"} | (
        set() if has_label_embedding else {"label_embedding"}
    )
    return {name: shapes for name, shapes in get_ovsgtr_shapes(config).items() if name not in excluded_names}
