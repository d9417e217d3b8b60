"""Grounding DINO's hyperparameters."""

import dataclasses
from typing import Annotated

from ovsgg_jax.models.serialization import SerializableConfig, serialize_as


@dataclasses.dataclass(frozen=True, repr=False)
class DetectorConfig(SerializableConfig):
    """The defaults are those of every published checkpoint."""

    embed_dim: Annotated[int, serialize_as("width")] = 256
    mlp_dim: Annotated[int, serialize_as("hidden")] = 2048
    num_heads: Annotated[int, serialize_as("heads")] = 8
    num_points: Annotated[int, serialize_as("points")] = 4  # sampled per head and feature level
    norm_groups: int = 32
    encoder_layers: int = 6
    decoder_layers: int = 6
    num_queries: Annotated[int, serialize_as("queries")] = 900
    relation_queries: int = 1
    fusion_drop_rate: float = 0.1
    logit_epsilon: float = 1e-3  # of the inverse sigmoid of box coordinates

    @property
    def num_text_heads(self) -> int:
        """The number of attention heads in the fusion and text layers."""
        return self.num_heads // 2

    @property
    def text_mlp_dim(self) -> int:
        """The hidden dimension of the fusion and text layers."""
        return self.mlp_dim // 2
