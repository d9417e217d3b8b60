"""A stored visual scorer, and its encoding of object and predicate names.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features. A
phrase (`Phrase`) is a predicate's canonical form: a verb and a preposition.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.inference.vocabulary import EmbedTexts
from ovsgg_jax.language.predicates import Phrase, parse_predicate
from ovsgg_jax.language.trigram_encoder import TRIGRAM_ENCODER, embed_trigrams
from ovsgg_jax.methods.layout.model import LayoutModel, LayoutVocabulary
from ovsgg_jax.methods.visual.finetuned_network import ClassifierMatch, get_finetuned_shapes
from ovsgg_jax.methods.visual.network import VisualConfig, get_visual_shapes
from ovsgg_jax.methods.visual.paraphrases import ParaphraseResolver, ResolvedPredicate
from ovsgg_jax.models.layers import Params
from ovsgg_jax.weights.dinov2 import Dinov2Encoder, load_dinov2
from ovsgg_jax.weights.dual_encoder import check_encoder_unchanged
from ovsgg_jax.weights.sentence_encoder import SentenceEncoder
from ovsgg_jax.weights.stored_model import NOT_STORED, StoredModel

# A novel predicate is a mixture of trained ones, so it could never outrank its best component. With this
# lower bound on its prior, it outranks the rare predicates that it resembles, but not the frequent ones.
_MIN_NOVEL_PRIOR = 0.07
_DETECTOR_PARAM_NAMES = "detection_calibration", "verifier"


@dataclasses.dataclass(frozen=True)
class VisualModel(StoredModel):
    """A relation scorer that reads the image features, the classes and the boxes of two objects.

    Attributes:
        layout_vocabulary: The names and the text encoder of its layout scorer (`methods.layout`).
        actions: The phrases that have a classifier, in the order of the classifiers.
        image_encoder: The name or directory of the DINOv2 that it was trained on.
        image_encoder_checksum: The checksum of that encoder's weights.
        sentence_encoder: The name or directory of the encoder of unknown predicates, or `TRIGRAM_ENCODER`.
        detector: The name or path of the default detector.
        finetuned_predicates: The predicates that have a classifier in the fine-tuned head, most frequent
            first. It is empty unless the model is fine-tuned.
        cache_features: Whether the outputs of the detector and the image encoder are cached on disk.
    """

    kind = "visual"
    description = "a visual scorer"

    config: VisualConfig
    layout_vocabulary: LayoutVocabulary
    actions: tuple[Phrase, ...]
    image_encoder: str
    image_encoder_checksum: str
    sentence_encoder: str
    detector: str
    finetuned_predicates: tuple[str, ...] = ()
    cache_features: bool = dataclasses.field(default=False, metadata=NOT_STORED)

    @property
    def is_fine_tuned(self) -> bool:
        """Whether the model has a fine-tuned head."""
        return bool(self.finetuned_predicates)

    @functools.cached_property
    def layout(self) -> LayoutModel:
        """The frozen layout scorer."""
        return LayoutModel(self.config.layout, self.params["layout"], **vars(self.layout_vocabulary))

    def get_param_shapes(self) -> Params:
        shapes, predicate_count = get_visual_shapes(self.config), len(self.finetuned_predicates)
        return shapes | get_finetuned_shapes(self.config, predicate_count) if predicate_count else shapes

    def get_untuned_model(self) -> Self | None:
        if not self.is_fine_tuned:
            return None
        params = {name: value for name, value in self.params.items() if not name.startswith("finetuned_")}
        return dataclasses.replace(self, params=params, finetuned_predicates=())

    def with_detector(self, detector: str) -> Self:
        """Returns this model with the default `detector`, and without parameters fitted for another one."""
        if detector == self.detector:
            return self
        params = {name: value for name, value in self.params.items() if name not in _DETECTOR_PARAM_NAMES}
        config = dataclasses.replace(self.config, calibration_dim=0, verified_classes=())
        return dataclasses.replace(self, config=config, params=params, detector=detector)

    def with_feature_cache(self) -> Self:
        return dataclasses.replace(self, cache_features=True)

    def validate_fields(self) -> None:
        # This runs before the parameters are loaded.
        LayoutModel(self.config.layout, {}, **vars(self.layout_vocabulary)).validate_fields()
        if not 0 < self.config.num_actions == len(self.actions):
            raise ValueError("config.num_actions must be the number of actions, and at least 1")

    def load_image_encoder(self) -> Dinov2Encoder:
        """Returns the frozen image encoder. Raises InputError if its weights have changed since training."""
        encoder = load_dinov2(self.image_encoder)
        check_encoder_unchanged(self.image_encoder, encoder.checksum, self.image_encoder_checksum)
        return encoder

    def encode_objects(
        self, names: Sequence[str], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "names name_dim"]:
        """Returns the layout scorer's embedding of each of `names`, using its text encoder `embed_texts`."""
        return self.layout.encode_objects(names, embed_texts)

    def encode_predicates(
        self, names: Sequence[str], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "names columns"]:
        """Returns the concatenated fields of `PredicateRows` for `names`.

        A fine-tuned model appends a `ClassifierMatch` to each row. `embed_texts`, the layout scorer's text
        encoder, runs only for actions that it was not trained on.
        """
        if not self.is_fine_tuned:
            return self._encode_frozen_predicates(names, embed_texts)
        matches = np.array(self.match_classifiers(names), np.float32).reshape(len(names), 2)
        unmatched_indices = np.flatnonzero(matches[:, 0] == 0).tolist()
        unmatched_rows = self._encode_frozen_predicates(
            [names[index] for index in unmatched_indices], embed_texts
        )
        rows = np.zeros((len(names), unmatched_rows.shape[1]), np.float32)
        rows[unmatched_indices] = unmatched_rows
        return np.hstack([rows, matches])

    def match_classifiers(self, names: Sequence[str]) -> list[ClassifierMatch]:
        """Returns the fine-tuned classifier of each of the predicates `names`.

        Each fine-tuned predicate has its own. Any other inflection, passive or built-in synonym gets that of
        the most frequent predicate with the same canonical form.
        """
        exact_matches, canonical_matches = {}, {}
        for one_based_index, name in reversed(list(enumerate(self.finetuned_predicates, start=1))):
            exact_matches[normalize_name(name)] = ClassifierMatch(one_based_index)
            canonical_matches[parse_predicate(name)] = ClassifierMatch(one_based_index)
        inverse_matches = {
            (phrase, not is_passive): match._replace(is_inverse=True)
            for (phrase, is_passive), match in canonical_matches.items()
        }
        inexact_matches = inverse_matches | canonical_matches
        return [
            exact_matches.get(normalize_name(name))
            or inexact_matches.get(parse_predicate(name), ClassifierMatch())
            for name in names
        ]

    def _encode_frozen_predicates(
        self, names: Sequence[str], embed_texts: EmbedTexts
    ) -> Float[np.ndarray, "names columns"]:
        resolved_predicates = self.resolver.resolve_predicates(names)
        return encode_resolved_predicates(resolved_predicates, self.layout, self.actions, embed_texts)

    @functools.cached_property
    def resolver(self) -> ParaphraseResolver:
        """The resolver that maps any predicate to a mixture of the trained phrases."""
        source = self.sentence_encoder
        embed_texts = embed_trigrams if source == TRIGRAM_ENCODER else SentenceEncoder(source).embed_texts
        return build_resolver(self.layout, self.actions, embed_texts)


def build_resolver(
    layout: LayoutModel, actions: tuple[Phrase, ...], embed_sentences: EmbedTexts
) -> ParaphraseResolver:
    """Returns a resolver that maps predicates to the phrases of `layout` and to `actions`.

    `embed_sentences` is the sentence encoder for predicates that are not in the paraphrase table.
    """
    phrases, annotated_count = layout.phrases, layout.config.num_softmax_classes
    return ParaphraseResolver(phrases[:annotated_count] + actions, phrases[annotated_count:], embed_sentences)


def encode_resolved_predicates(
    resolved_predicates: Sequence[ResolvedPredicate],
    layout: LayoutModel,
    actions: Sequence[Phrase],
    embed_texts: EmbedTexts,
) -> Float[np.ndarray, "predicates columns"]:
    """Returns the concatenated fields of `PredicateRows` for `resolved_predicates`.

    Args:
        resolved_predicates: Mixtures of the phrases of `layout` and of `actions`.
        layout: The layout scorer.
        actions: The phrases that have a classifier.
        embed_texts: The layout scorer's text encoder.
    """
    phrases = list(dict.fromkeys(phrase for resolved in resolved_predicates for phrase in resolved.weights))
    weights = np.array(
        [[resolved.weights.get(phrase, 0) for phrase in phrases] for resolved in resolved_predicates]
    )
    weights = weights.reshape(len(resolved_predicates), len(phrases))
    is_action = np.array([[phrase == action for action in actions] for phrase in phrases])
    layout_rows = weights @ layout.encode_phrases(phrases, embed_texts)
    is_novel = np.array([resolved.is_novel for resolved in resolved_predicates], bool)
    layout_rows[is_novel, -1] = np.maximum(layout_rows[is_novel, -1], np.log(_MIN_NOVEL_PRIOR))
    columns = [
        layout_rows,
        [resolved.is_inverse for resolved in resolved_predicates],
        weights @ is_action.reshape(len(phrases), len(actions)),
        [resolved.confidence for resolved in resolved_predicates],
    ]
    return np.column_stack(columns).astype(np.float32)
