"""A stored edge head that was trained on a frozen OWL-ViT, and its class name embeddings.

The edge head is OvSGTR's relation classifier.
The layout scorer predicts relations from class names and boxes, without pixels.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from ovsgg_jax.detectors.base import DetectorOptions
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.inference.vocabulary import EmbedTexts
from ovsgg_jax.language.predicates import parse_predicate
from ovsgg_jax.methods.ovsgtr_owlvit.network import EdgeScorerConfig, get_edge_scorer_shapes
from ovsgg_jax.models.layers import Params
from ovsgg_jax.weights.dual_encoder import check_encoder_unchanged
from ovsgg_jax.weights.owlvit import format_object_prompt, format_phrase_prompt
from ovsgg_jax.weights.stored_model import NOT_STORED, StoredModel, store_as


def format_predicate_prompt(name: str) -> str:
    """Returns the prompt for `name`, unlemmatized: a dataset may distinguish "rides" from "riding on"."""
    return format_phrase_prompt(normalize_name(name).replace("_", " "))


def project_text_embeddings(
    projection: Params, embeddings: Float[np.ndarray, "texts text_dim"]
) -> Float[np.ndarray, "texts name_dim"]:
    """Projects `embeddings` onto the principal components in `projection`.

    Unlike the layout scorer's, the result is not rescaled, so a text unlike all training texts keeps a
    small norm.
    """
    return (embeddings - projection["mean"]) @ projection["basis"]


@dataclasses.dataclass(frozen=True)
class EdgeHeadModel(StoredModel):
    """An edge head on a frozen OWL-ViT.

    Attributes:
        objects: The training object classes, or the most frequent of them. It also scores novel classes.
        predicates: The training predicates, or the most frequent of them. It also scores novel predicates.
        detector: The OWL-ViT's name or directory.
        detector_checksum: The checksum of its image encoder during training.
        trained_predicates: The predicates of this and earlier training stages, most frequent first.
        cache_features: Whether the detector's outputs are cached on disk. It is not stored, because
            predicting on a video would fill the disk.
    """

    kind = "finetuned"  # the model type in ovsgg.json
    description = "an edge head for OWL-ViT"

    config: EdgeScorerConfig
    detector: str
    detector_checksum: str
    trained_predicates: tuple[str, ...] = dataclasses.field(default=(), metadata=store_as("repertoire"))
    cache_features: bool = dataclasses.field(default=False, metadata=NOT_STORED)

    def get_param_shapes(self) -> Params:
        return get_edge_scorer_shapes(self.config)

    def with_feature_cache(self) -> Self:
        return dataclasses.replace(self, cache_features=True)

    def load_detector(self, dtype: DTypeLike) -> OwlViTDetector:
        """Returns the frozen OWL-ViT, computing in `dtype`. Raises InputError if its weights have changed."""
        # Training batches have one shape, so very wide images (panoramas) are not split into tiles.
        options = DetectorOptions(
            tile_panoramas=False, float16_features=True, cache_features=self.cache_features
        )
        detector = OwlViTDetector(self.detector, dtype, options)
        check_encoder_unchanged(self.detector, detector.checksum, self.detector_checksum)
        return detector

    def encode_objects(
        self, names: Sequence[str], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "names name_dim"]:
        """Returns an embedding for each of `names`, from one prompt that `embed_texts` embeds."""
        projection = jax.device_get(self.params["object_texts"])
        return project_text_embeddings(projection, embed_texts(list(map(format_object_prompt, names))))

    def encode_predicates(
        self, names: Sequence[str], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "names name_dim"]:
        """Returns an embedding for each of `names`, from one prompt that `embed_texts` embeds.

        An inflection or a built-in synonym of a trained predicate gets that predicate's embedding.
        """
        seen_class_names = self.trained_predicates[::-1] + self.predicates  # Later entries take precedence.
        trained_keys = set(map(normalize_name, seen_class_names))
        name_by_canonical_form = {parse_predicate(name): name for name in seen_class_names}
        canonical_names = [
            name
            if normalize_name(name) in trained_keys
            else name_by_canonical_form.get(parse_predicate(name), name)
            for name in names
        ]
        projection = jax.device_get(self.params["predicate_texts"])
        prompts = list(map(format_predicate_prompt, canonical_names))
        return project_text_embeddings(projection, embed_texts(prompts))
