"""A stored DPA-SGG model.

Two optional branches are additions to the paper: the name branch compares each box with the predicate's name
alone, and the layout branch predicts relations from class names and boxes, without pixels.
DPA-SGG's local branch scores crops of the boxes, and its global branch the full image.
"""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float

from ovsgg_jax.methods.dpa.network import DualPromptConfig, FusionConfig, get_dpa_shapes
from ovsgg_jax.methods.layout.model import LayoutModel, LayoutVocabulary
from ovsgg_jax.models.layers import Params
from ovsgg_jax.weights.dual_encoder import DualEncoder, check_encoder_unchanged
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from ovsgg_jax.weights.stored_model import NOT_STORED, StoredModel, store_as

_DEFAULT_NAME_WEIGHT = 0.2  # for runs without validation data


@dataclasses.dataclass(frozen=True)
class DpaModel(StoredModel):
    """Learned prompt prefixes for a frozen dual encoder, with optional name and layout branches.

    Attributes:
        objects: The training object classes. Any other name can be scored too.
        predicates: The training predicates. Any other name can be scored too.
        encoder_source: The dual encoder's name or directory.
        encoder_checksum: Its checksum during training.
        fusion: The weights and temperatures that combine the branches.
        novel_names_known: Whether the training text was also generated for the novel predicates.
        layout_names: The vocabulary of the layout branch, if there is one.
        cache_features: Whether image embeddings are cached on disk. It is not stored.
    """

    kind = "dpa"
    description = "a DPA-SGG model"

    config: DualPromptConfig
    # The stored keys call the dual encoder "towers", as does the config key `model.towers`.
    encoder_source: str = dataclasses.field(metadata=store_as("towers"))
    encoder_checksum: str = dataclasses.field(metadata=store_as("towers_checksum"))
    fusion: FusionConfig
    novel_names_known: bool = False
    layout_names: LayoutVocabulary | None = None
    cache_features: bool = dataclasses.field(default=False, metadata=NOT_STORED)

    @property
    def layout(self) -> LayoutModel | None:
        """The layout branch, if there is one."""
        if self.config.layout is None or self.layout_names is None:
            return None
        return LayoutModel(self.config.layout, self.params["layout"], **vars(self.layout_names))

    def with_layout(self, layout: LayoutModel) -> Self:
        """Returns this model with `layout` as its layout branch."""
        return dataclasses.replace(
            self,
            config=dataclasses.replace(self.config, layout=layout.config),
            params=self.params | {"layout": layout.params},
            layout_names=layout.vocabulary,
        )

    def with_name_branch(self, mean_embedding: Float[np.ndarray, "embed_dim"]) -> Self:
        """Returns this model with a name branch, which subtracts `mean_embedding` from each box embedding."""
        return dataclasses.replace(
            self,
            config=dataclasses.replace(self.config, mean_embedding_dim=len(mean_embedding)),
            params=self.params | {"mean_embedding": mean_embedding},
            fusion=dataclasses.replace(self.fusion, name_weight=_DEFAULT_NAME_WEIGHT),
        )

    def load_encoder(self) -> DualEncoder:
        """Returns the frozen dual encoder. Raises InputError if its weights have changed since training."""
        encoder = load_dual_encoder(self.encoder_source)
        check_encoder_unchanged(self.encoder_source, encoder.full_checksum, self.encoder_checksum)
        return encoder

    def get_param_shapes(self) -> Params:
        return get_dpa_shapes(self.config)

    def validate_fields(self) -> None:
        if not self.objects or not self.predicates:
            raise ValueError("objects and predicates must not be empty")
        if (self.config.layout is None) != (self.layout_names is None):
            raise ValueError("layout_names and config.layout must both be set, or both be null")
        fusion = self.fusion
        if fusion.name_weight and not self.config.mean_embedding_dim:
            raise ValueError("fusion.name_weight is set, but config.mean_embedding_dim is 0")
        weights = fusion.local_weight, fusion.layout_weight, fusion.name_weight or 0
        has_valid_weights = all(0 <= weight <= 1 for weight in weights)
        if not has_valid_weights or min(fusion.temperature, fusion.global_temperature) <= 0:
            raise ValueError(
                f"fusion's weights must be from 0 to 1, and its temperatures above 0; got {fusion}"
            )

    def get_split_display_name(self, split_name: str) -> str | None:
        return f"{split_name}, novel names known" if self.novel_names_known else None

    def with_feature_cache(self) -> Self:
        return dataclasses.replace(self, cache_features=True)
