"""The training data of the layout scorer, as NumPy tables. Each text is embedded once.

The layout scorer predicts relations from class names and boxes, without pixels. A phrase is a predicate's
canonical form: a verb and a preposition. The config keys of the datasets are "train" (fully annotated
graphs), "extra" (partially annotated graphs) and "wording" (text-only triplets).
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from ovsgg_jax.datasets.triplet_counts import TripletCounts
from ovsgg_jax.graphs import ClassSplit, SceneGraph, normalize_name
from ovsgg_jax.inference.vocabulary import EmbedTexts
from ovsgg_jax.language.predicates import Phrase, parse_predicate
from ovsgg_jax.language.synonyms import OBJECT_SYNONYMS, PREPOSITION_SYNONYMS, VERB_SYNONYMS
from ovsgg_jax.methods.layout.box_tables import (
    BoxTable,
    build_box_table,
    collect_phrases,
    count_frequent_triplets,
    sample_boxes_for_triplets,
)
from ovsgg_jax.methods.layout.network import project_text_embeddings
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.text_projection import fit_projection
from ovsgg_jax.weights.owlvit import format_object_prompt, format_phrase_prompt

_PHRASE_WORD_SYNONYMS = VERB_SYNONYMS | PREPOSITION_SYNONYMS
_SMOOTHING_COUNT = 0.3  # additive, so that a phrase absent from a dataset has a finite log frequency


@dataclasses.dataclass(frozen=True)
class WordTable:
    """Object names, or the verbs and prepositions of predicates, with their projected text embeddings.

    Attributes:
        texts: The sorted words, followed by the empty string.
        embeddings: One row per text. The row of the empty string is zero.
        projection: The PCA projection that produced `embeddings`.
        synonym_indices: Each word's synonyms, repeated to a common length. A word with none lists itself.
        synonym_counts: The number of synonyms in each row of `synonym_indices` before repetition.
    """

    texts: tuple[str, ...]
    embeddings: Float[np.ndarray, "words name_dim"]
    projection: Params
    synonym_indices: Int[np.ndarray, "words max_synonyms"]
    synonym_counts: Int[np.ndarray, "words"]

    def sample_synonyms(
        self, word_indices: Int[np.ndarray, "*shape"], probability: float, rng: np.random.Generator
    ) -> Int[np.ndarray, "*shape"]:
        """Replaces each of `word_indices`, with `probability`, by a synonym sampled with `rng`."""
        synonyms = self.synonym_indices[word_indices, rng.integers(self.synonym_counts[word_indices])]
        return np.where(rng.random(word_indices.shape) < probability, synonyms, word_indices)


@dataclasses.dataclass(frozen=True)
class LayoutTrainingData:
    """The annotations of all datasets, indexed by one vocabulary.

    Attributes:
        datasets: The boxes and edges by config key: "train", then "extra" and "wording" if not empty.
        object_names: The object names of all datasets, and their synonyms.
        phrase_words: The verbs and prepositions of `phrases`, and their synonyms.
        phrases: The predicates in canonical form. Those of "train" come first.
        phrase_word_indices: Each phrase's verb and preposition, as indices into `phrase_words`.
        num_softmax_classes: The number of phrases in "train". Scores are normalized over these.
    """

    datasets: dict[str, BoxTable]
    object_names: WordTable
    phrase_words: WordTable
    phrases: tuple[Phrase, ...]
    phrase_word_indices: Int[np.ndarray, "phrases 2"]
    num_softmax_classes: int

    @property
    def phrase_frequencies(self) -> Float[np.ndarray, "datasets phrases"]:
        """The smoothed relative frequency of each phrase in each dataset."""
        counts = np.array(
            [np.bincount(table.edges[:, 1], minlength=len(self.phrases)) for table in self.datasets.values()]
        )
        return (counts + _SMOOTHING_COUNT) / counts.sum(axis=1, keepdims=True)

    def compute_log_priors(
        self, added_frequency: float, max_prior_ratio: float
    ) -> Float[np.ndarray, "phrases"]:
        """Computes the log prior of each phrase for inference, which favors rare predicates.

        Args:
            added_frequency: The amount added to each phrase's frequency in "train".
            max_prior_ratio: The maximum ratio of a phrase's prior to its frequency.
        """
        frequencies = self.phrase_frequencies[0]
        log_priors = np.log(np.minimum(frequencies + added_frequency, frequencies * max_prior_ratio))
        # A phrase that only the other datasets contain has no measured frequency in "train".
        log_priors[self.num_softmax_classes :] = np.log(added_frequency + frequencies.min())
        return log_priors


def build_training_data(
    train_graphs: Sequence[SceneGraph],
    extra_graphs: Sequence[SceneGraph],
    text_triplets: TripletCounts,
    class_split: ClassSplit,
    embed_texts: EmbedTexts,
    config: ConfigDict,
) -> LayoutTrainingData:
    """Builds the tables of a layout run.

    Args:
        train_graphs: Fully annotated graphs, from `data.train`.
        extra_graphs: Partially annotated graphs, from `data.extra`.
        text_triplets: Counts of triplets without boxes, from `data.wording`.
        class_split: Its novel classes, and their synonyms and inflections, are removed from every dataset.
        embed_texts: The text encoder.
        config: The run's config, for `seed`, `model.name_width` and `model.whitening`.
    """
    novel_names = find_novel_names(class_split, train_graphs, extra_graphs, text_triplets)
    novel_phrases = {parse_predicate(name)[0] for name in class_split.novel_predicates}
    train_graphs = remove_novel_classes(train_graphs, novel_names, novel_phrases)
    extra_graphs = remove_novel_classes(extra_graphs, novel_names, novel_phrases)
    novel_classes = novel_names | novel_phrases
    triplets = Counter(
        {
            triplet: count
            for triplet, count in count_frequent_triplets(text_triplets).items()
            if novel_classes.isdisjoint(triplet)
        }
    )

    train_phrases = collect_phrases(train_graphs)
    other_phrases = {*collect_phrases(extra_graphs), *(phrase for _, phrase, _ in triplets)}
    phrases = (*train_phrases, *sorted(other_phrases - set(train_phrases)))
    names = _collect_object_names([*train_graphs, *extra_graphs])
    names |= {name for subject, _, object_ in triplets for name in (subject, object_)}

    name_synonyms = {
        name: [synonym for synonym in OBJECT_SYNONYMS.get(name, ()) if synonym not in novel_names]
        for name in names
    }
    word_synonyms = {
        word: _PHRASE_WORD_SYNONYMS.get(word, ()) for phrase in phrases for word in phrase if word
    }
    object_names = build_word_table(name_synonyms, format_object_prompt, embed_texts, config.model)
    phrase_words = build_word_table(word_synonyms, format_phrase_prompt, embed_texts, config.model)

    datasets = {"train": build_box_table(train_graphs, object_names.texts, phrases)}
    if extra_graphs:
        datasets["extra"] = build_box_table(extra_graphs, object_names.texts, phrases)
    if triplets:
        annotated_boxes = build_box_table([*train_graphs, *extra_graphs], object_names.texts, phrases)
        rng = np.random.default_rng(config.seed)
        datasets["wording"] = sample_boxes_for_triplets(
            triplets, annotated_boxes, object_names.texts, phrases, object_names.embeddings, rng
        )
    word_indices = np.array([[phrase_words.texts.index(word) for word in phrase] for phrase in phrases])
    return LayoutTrainingData(datasets, object_names, phrase_words, phrases, word_indices, len(train_phrases))


def find_novel_names(
    class_split: ClassSplit,
    train_graphs: Sequence[SceneGraph],
    extra_graphs: Sequence[SceneGraph],
    text_triplets: TripletCounts,
) -> set[str]:
    """Returns the normalized object names that would leak a novel class into training.

    Args:
        class_split: Its novel objects are always in the result.
        train_graphs: Their names are base classes, even if they resemble a novel one.
        extra_graphs: Searched for synonyms, singulars, plurals and compounds of the novel objects.
        text_triplets: Searched likewise, as is the synonym table.
    """
    novel_names = set(map(normalize_name, class_split.novel_objects))
    if not novel_names:
        return novel_names
    candidates = _collect_object_names(extra_graphs).union(*OBJECT_SYNONYMS.values())
    candidates |= {
        normalize_name(name) for subject, _, object_ in text_triplets for name in (subject, object_)
    }
    synonyms = novel_names.union(*(OBJECT_SYNONYMS.get(name, ()) for name in novel_names))
    stems = "|".join(re.escape(synonym.removesuffix("s")) for synonym in synonyms)
    variants = {name for name in candidates if re.search(rf"\b({stems})(s|es|ses)?\b", name)}
    return novel_names | (variants - _collect_object_names(train_graphs))


def remove_novel_classes(
    graphs: Sequence[SceneGraph], novel_names: Collection[str], novel_phrases: Collection[Phrase]
) -> list[SceneGraph]:
    """Removes `novel_names` and all inflections of `novel_phrases`, then `graphs` without a relation."""
    predicates = {relation.predicate for graph in graphs for relation in graph.relations}
    novel_predicates = [name for name in predicates if parse_predicate(name)[0] in novel_phrases]
    # `without` removes classes.
    base_graphs = (graph.without(novel_names, novel_predicates) for graph in graphs)
    return [graph for graph in base_graphs if graph.relations]


def build_word_table(
    synonyms: Mapping[str, Sequence[str]],
    format_prompt: Callable[[str], str],
    embed_texts: EmbedTexts,
    model_config: ConfigDict,
) -> WordTable:
    """Embeds words and their synonyms, and fits a PCA projection to the embeddings.

    Args:
        synonyms: Each word's synonyms, which may be empty.
        format_prompt: Converts a word to the text encoder's input.
        embed_texts: The text encoder.
        model_config: `config.model`, for `name_width` (the number of principal components) and `whitening`.
    """
    words = sorted(set(synonyms).union(*synonyms.values()))
    text_embeddings = embed_texts([format_prompt(word) for word in words])
    projection = fit_projection(text_embeddings, model_config.name_width, model_config.whitening)
    embeddings = np.pad(project_text_embeddings(projection, text_embeddings), ((0, 1), (0, 0)))
    word_index = {word: index for index, word in enumerate([*words, ""])}
    synonym_rows = [[word_index[synonym] for synonym in synonyms.get(word) or [word]] for word in word_index]
    synonym_counts = np.array([len(row) for row in synonym_rows])
    synonym_indices = np.array([np.resize(row, synonym_counts.max()) for row in synonym_rows])
    return WordTable(tuple(word_index), embeddings, projection, synonym_indices, synonym_counts)


def _collect_object_names(graphs: Sequence[SceneGraph]) -> set[str]:
    return {normalize_name(node.name) for graph in graphs for node in graph.objects}
