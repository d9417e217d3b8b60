"""DPA-SGG's training data: embeddings of images and boxes, or of the text scenes that substitute for them.

Stage 1 trains on images, and stage 2 on text scenes. A text scene is a generated description of an image, and
of the subject and object of each of its triplets (`datasets.scenes`).
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from ovsgg_jax.datasets.scenes import Scenes, TextTriplet
from ovsgg_jax.datasets.targets import build_name_index
from ovsgg_jax.detectors.feature_cache import get_feature_cache_directory
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import deduplicate_names, normalize_name
from ovsgg_jax.methods.dpa.image_encoding import EncodedImage
from ovsgg_jax.storage.cache import ArrayCache, concatenate_on_disk
from ovsgg_jax.storage.hashing import hash_repr
from ovsgg_jax.training.vocabulary import Vocabulary
from ovsgg_jax.weights.dual_encoder import DualEncoder

# The columns of a triplet array: the subject's and the object's rows in `EmbeddedDataset.embeddings`,
# their class indices, and the predicate index.
EMBEDDING_COLUMNS, CLASS_COLUMNS, PREDICATE_COLUMN = slice(0, 2), slice(2, 4), 4


@dataclasses.dataclass(frozen=True)
class EmbeddedDataset:
    """Training examples as embeddings of the frozen encoder. An example is an image or a text scene.

    Attributes:
        embeddings: The embeddings of all examples and of their subjects and objects.
        global_rows: For each example, the row that embeds its full image or scene text.
        triplets: For each example, its triplets. The `*_COLUMN(S)` constants name the columns.
    """

    embeddings: Float[np.ndarray, "rows embed_dim"]
    global_rows: Sequence[int]
    triplets: Sequence[Int[np.ndarray, "triplets 5"]]


def build_image_dataset(images: Iterable[EncodedImage], vocabulary: Vocabulary) -> EmbeddedDataset:
    """Builds the examples of stage 1. The embeddings are memory-mapped, since they may exceed the RAM.

    Args:
        images: The encoded training images. Unreadable ones are skipped.
        vocabulary: The object and predicate classes that the triplets index.

    Raises:
        InputError: No image is readable.
    """
    object_index, predicate_index = map(build_name_index, vocabulary)
    global_rows: list[int] = []
    triplets: list[np.ndarray] = []

    def iterate_embeddings() -> Iterator[np.ndarray]:
        """Yields each image's embeddings, and appends to `global_rows` and `triplets`."""
        row_offset = 0
        for image in images:
            if image.embeddings is None:
                continue
            nodes, relations = image.graph.objects, image.graph.relations
            class_indices = np.array([object_index[normalize_name(node.name)] for node in nodes])
            node_pairs = np.array([(relation.subject, relation.object) for relation in relations])
            labels = [predicate_index[normalize_name(relation.predicate)] for relation in relations]
            global_rows.append(row_offset)
            triplets.append(np.column_stack([row_offset + 1 + node_pairs, class_indices[node_pairs], labels]))
            row_offset += len(image.embeddings)
            yield image.embeddings

    embeddings = concatenate_on_disk(iterate_embeddings())
    if not global_rows:
        raise InputError("no image in data.train can be read")
    return EmbeddedDataset(embeddings, global_rows, triplets)


def compute_mean_box_embedding(dataset: EmbeddedDataset) -> Float[np.ndarray, "embed_dim"]:
    """Returns the mean embedding of the boxes in `dataset`, without those of the full images."""
    is_box = np.ones((len(dataset.embeddings), 1), bool)
    is_box[dataset.global_rows] = False
    return np.array(np.mean(dataset.embeddings, axis=0, dtype=np.float64, where=is_box), np.float32)


def build_text_dataset(scenes: Scenes, encoder: DualEncoder, vocabulary: Vocabulary) -> EmbeddedDataset:
    """Builds the examples of stage 2, by embedding each description without a learned prefix.

    Args:
        scenes: The text scenes. They are tokenized again if their tokenizer is not that of `encoder`.
        encoder: The frozen encoder.
        vocabulary: The object and predicate classes that the triplets index.
    """
    tokens_by_text = {scene.text: scene.tokens for scene in scenes.scenes}
    for triplet in _iterate_triplets(scenes):
        tokens_by_text[triplet.subject_text] = triplet.subject_tokens
        tokens_by_text[triplet.object_text] = triplet.object_tokens
    token_ids = list(tokens_by_text.values())
    if scenes.tokenizer != encoder.tokenizer_checksum:
        token_ids = encoder.tokenize_descriptions(list(tokens_by_text))
    embeddings = ArrayCache(get_feature_cache_directory()).get_or_compute(
        f"texts-{encoder.text_checksum}/{hash_repr(token_ids)}", lambda: encoder.embed_tokens(token_ids)
    )

    text_rows = {text: row for row, text in enumerate(tokens_by_text)}
    object_index, predicate_index = map(build_name_index, vocabulary)

    def encode_triplet(triplet: TextTriplet) -> tuple[int, ...]:
        return (
            text_rows[triplet.subject_text],
            text_rows[triplet.object_text],
            object_index[normalize_name(triplet.subject)],
            object_index[normalize_name(triplet.object)],
            predicate_index[normalize_name(triplet.predicate)],
        )

    return EmbeddedDataset(
        embeddings,
        global_rows=[text_rows[scene.text] for scene in scenes.scenes],
        triplets=[np.array(list(map(encode_triplet, scene.triplets))) for scene in scenes.scenes],
    )


def extend_vocabulary(vocabulary: Vocabulary, scenes: Scenes | None) -> Vocabulary:
    """Appends to `vocabulary` the object and predicate classes that only `scenes` contains."""
    objects, predicates = vocabulary
    triplets = list(_iterate_triplets(scenes)) if scenes else []
    text_objects = [name for triplet in triplets for name in (triplet.subject, triplet.object)]
    text_predicates = [triplet.predicate for triplet in triplets]
    return deduplicate_names([*objects, *text_objects]), deduplicate_names([*predicates, *text_predicates])


def _iterate_triplets(scenes: Scenes) -> Iterator[TextTriplet]:
    return (triplet for scene in scenes.scenes for triplet in scene.triplets)
