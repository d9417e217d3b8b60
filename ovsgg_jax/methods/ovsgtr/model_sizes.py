"""The architecture of each value of `model.size`."""

import dataclasses

from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError
from ovsgg_jax.models.bert import BertConfig
from ovsgg_jax.models.edge_head import EdgeConfig
from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.ovsgtr import OvSGTRConfig
from ovsgg_jax.models.swin import SWIN_B, SwinConfig
from ovsgg_jax.training.vocabulary import Vocabulary

MODEL_SIZES = {
    "swint": OvSGTRConfig(),
    "swinb": OvSGTRConfig(swin=SWIN_B),
    "tiny": OvSGTRConfig(
        SwinConfig(embed_dim=32, depths=(1, 1), num_heads=(1, 2), window_size=4),
        BertConfig(max_length=128, embed_dim=32, mlp_dim=64, num_heads=2, num_layers=1),
        DetectorConfig(
            embed_dim=48,
            mlp_dim=96,
            num_heads=2,
            num_points=2,
            norm_groups=2,
            encoder_layers=1,
            decoder_layers=2,
            num_queries=16,
        ),
        EdgeConfig(mlp_dim=128),
    ),
}
_MAX_FREQUENCY_TABLE_SIZE = 100_000_000


def build_model_config(model_config: ConfigDict, vocabulary: Vocabulary) -> OvSGTRConfig:
    """Returns the architecture that a training config describes.

    Args:
        model_config: The `model` section of the config.
        vocabulary: The classes, which determine the size of a closed-set head.

    Raises:
        InputError: If the frequency bias would be too large.
    """
    base_config = MODEL_SIZES[model_config.size]
    object_count, predicate_count = map(len, vocabulary)
    edges = dataclasses.replace(base_config.edges, kind=model_config.head)
    if model_config.head != "text":
        edges = dataclasses.replace(edges, num_objects=object_count, num_predicates=predicate_count)
    if model_config.head == "frequency" and object_count**2 * predicate_count > _MAX_FREQUENCY_TABLE_SIZE:
        raise InputError(
            f"a frequency table for {object_count} objects and {predicate_count} predicates would exceed the "
            f"limit of {_MAX_FREQUENCY_TABLE_SIZE:,} entries; use --config.model.head=text"
        )
    detector = dataclasses.replace(base_config.detector, relation_queries=model_config.relation_queries)
    return dataclasses.replace(base_config, detector=detector, edges=edges)
