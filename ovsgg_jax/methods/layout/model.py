"""A stored layout scorer, and its encoding of object and predicate names.

A phrase is a predicate's canonical form: a verb and a preposition. `params["known"]` has the embedding and
the log prior of each trained phrase.
"""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np
from jaxtyping import Float

from ovsgg_jax.inference.vocabulary import EmbedTexts
from ovsgg_jax.language.predicates import Phrase, parse_predicate
from ovsgg_jax.language.trigram_encoder import TRIGRAM_ENCODER, embed_trigrams
from ovsgg_jax.methods.layout.network import (
    LayoutConfig,
    encode_phrases,
    get_layout_shapes,
    project_text_embeddings,
)
from ovsgg_jax.models.layers import Params
from ovsgg_jax.registry import PACKAGED_MODEL_DIRECTORIES
from ovsgg_jax.weights.hub import load_packaged_model
from ovsgg_jax.weights.owlvit import format_object_prompt, format_phrase_prompt
from ovsgg_jax.weights.stored_model import StoredModel

PRETRAINED_DIRECTORY = PACKAGED_MODEL_DIRECTORIES["layout"]
# Over this range of cosine similarity to a trained predicate, a novel predicate's log prior is interpolated
# from that of a rare predicate to that of the trained one.
_PRIOR_SIMILARITY_RANGE = 0.5, 0.9
# The offset of a novel predicate's log prior, since untrained embeddings give lower peak logits.
_NOVEL_LOG_PRIOR_OFFSET = 0.5


@dataclasses.dataclass(frozen=True)
class LayoutVocabulary:
    """The fields of a `LayoutModel` other than its config and parameters."""

    objects: tuple[str, ...]
    predicates: tuple[str, ...]
    phrases: tuple[Phrase, ...]
    text_encoder: str


@dataclasses.dataclass(frozen=True)
class LayoutModel(StoredModel):
    """A relation scorer that reads only the classes and boxes of two objects.

    Attributes:
        objects: The object classes in `data.train`. Any other name can be scored too.
        predicates: The predicates in `data.train`. Any other name can be scored too.
        text_encoder: The name or directory of the OWL-ViT that embeds names, or `TRIGRAM_ENCODER`.
        phrases: The trained phrases, one for each row of `params["known"]`.
    """

    kind = "layout"
    description = "a layout scorer"
    supports_bfloat16 = True

    config: LayoutConfig
    text_encoder: str
    phrases: tuple[Phrase, ...]

    @property
    def vocabulary(self) -> LayoutVocabulary:
        """The fields that a model which contains this one must store."""
        return LayoutVocabulary(self.objects, self.predicates, self.phrases, self.text_encoder)

    def get_param_shapes(self) -> Params:
        return get_layout_shapes(self.config)

    def validate_fields(self) -> None:
        if not 0 < self.config.num_softmax_classes <= self.config.num_trained_phrases == len(self.phrases):
            # The message uses the serialized names of `num_trained_phrases` and `num_softmax_classes`.
            raise ValueError(
                f"config.known must be the number of phrases ({len(self.phrases)}), and at least "
                f"config.rivals ({self.config.num_softmax_classes}); got {self.config.num_trained_phrases}"
            )

    def encode_objects(
        self, names: Sequence[str], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "names name_dim"]:
        """Returns an embedding for each of `names`, from one prompt that `embed_texts` embeds."""
        return self._embed_prompts("object_texts", list(map(format_object_prompt, names)), embed_texts)

    def encode_predicates(
        self, names: Sequence[str], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "names predicate_dim+2"]:
        """Returns a row for each of `names`: its embedding, its log prior, and 1 if it is passive.

        `embed_texts` runs only for an untrained predicate, on its verb and its preposition.
        """
        parsed_names = [parse_predicate(name) for name in names]
        rows = self.encode_phrases([phrase for phrase, _ in parsed_names], embed_texts)
        return np.column_stack([rows, [is_passive for _, is_passive in parsed_names]]).astype(np.float32)

    def encode_phrases(
        self, phrases: Sequence[Phrase], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "phrases predicate_dim+1"]:
        """Returns the embedding and the log prior of each of `phrases`. `embed_texts` embeds novel ones."""
        embeddings = dict(zip(self.phrases, np.asarray(self.params["known"]), strict=True))
        novel_phrases = list(dict.fromkeys(phrase for phrase in phrases if phrase not in embeddings))
        if novel_phrases:
            novel_embeddings = self._encode_novel_phrases(novel_phrases, embed_texts)
            embeddings |= zip(novel_phrases, novel_embeddings, strict=True)
        rows = [embeddings[phrase] for phrase in phrases]
        predicate_dim = self.config.predicate_dim
        return np.array(rows, np.float32).reshape(len(phrases), predicate_dim + 1)

    def _encode_novel_phrases(
        self, phrases: list[Phrase], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "phrases predicate_dim+1"]:
        """Composes each phrase's embedding from its verb and preposition, and appends its log prior."""
        terms = list(dict.fromkeys(term for phrase in phrases for term in phrase if term))
        rows = self._embed_prompts("predicate_texts", list(map(format_phrase_prompt, terms)), embed_texts)
        row_by_term = dict(zip(terms, rows, strict=True)) | {"": np.zeros_like(rows[0])}
        inputs = [np.append(row_by_term[verb], row_by_term[preposition]) for verb, preposition in phrases]
        encoder_params = {name: np.asarray(value) for name, value in self.params["phrases"].items()}
        embeddings = encode_phrases(encoder_params, np.array(inputs))
        return np.column_stack([embeddings, self._estimate_log_priors(embeddings)])

    def _estimate_log_priors(
        self, embeddings: Float[np.ndarray, "phrases predicate_dim"]
    ) -> Float[np.ndarray, "phrases"]:
        """Returns a low log prior for each of `embeddings`, unless it resembles a frequent predicate's."""
        softmax_classes = np.asarray(self.params["known"])[: self.config.num_softmax_classes]
        class_embeddings, class_log_priors = softmax_classes[:, :-1], softmax_classes[:, -1]
        center = class_embeddings.mean(axis=0)
        novel_directions, class_directions = (
            centered / (np.linalg.norm(centered, axis=1, keepdims=True) + 1e-9)
            for centered in (embeddings - center, class_embeddings - center)
        )
        rare_log_prior = np.median(class_log_priors) + _NOVEL_LOG_PRIOR_OFFSET
        weights = np.interp(novel_directions @ class_directions.T, _PRIOR_SIMILARITY_RANGE, (0, 1))
        return rare_log_prior + (weights * np.maximum(class_log_priors - rare_log_prior, 0)).max(axis=1)

    def _embed_prompts(
        self, projection_name: str, prompts: list[str], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "prompts name_dim"]:
        if not prompts:
            return np.zeros((0, self.config.name_width), np.float32)
        embeddings = (embed_trigrams if self.text_encoder == TRIGRAM_ENCODER else embed_texts)(prompts)
        projection = {name: np.asarray(value) for name, value in self.params[projection_name].items()}
        return project_text_embeddings(projection, np.asarray(embeddings, np.float32))


def load_pretrained_layout() -> LayoutModel:
    """Returns the packaged layout scorer."""
    return cast(LayoutModel, load_packaged_model("layout"))
