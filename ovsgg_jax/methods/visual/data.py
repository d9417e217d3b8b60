"""The training data of the visual scorer: a table of box pairs with their pooled image features.

The visual scorer predicts relations from image features, class names and boxes. `PairRegions` in regions.py
defines the five regions of a pair, including the contact region.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.graphs import SceneGraph, normalize_name
from ovsgg_jax.language.predicates import Phrase, parse_predicate
from ovsgg_jax.methods.layout.box_tables import build_box_table
from ovsgg_jax.methods.visual.regions import compute_union_and_contact, pool_patches
from ovsgg_jax.methods.visual.token_cache import CachedDinov2Features
from ovsgg_jax.storage.cache import concatenate_on_disk
from ovsgg_jax.training.progress import report_feature_progress
from ovsgg_jax.weights.dinov2 import Dinov2Encoder

# An image with more unrelated pairs contributes a random sample of them, which bounds its feature rows.
_MAX_UNRELATED_PAIRS = 256


class PredicateLabel(NamedTuple):
    """A predicate's column in `PairTable.labels`, and whether its subject and object are exchanged there."""

    column: int
    is_inverse: bool = False


@dataclasses.dataclass(frozen=True)
class PairTable:
    """Ordered pairs of boxes. An axis of size 2 holds the subject and then the object.

    Attributes:
        name_indices: Indices into the object names.
        boxes_xyxy: Boxes, normalized by the image size.
        aspect_ratios: Each image's width divided by its height.
        image_indices: Each pair's index into the graphs.
        labels: A boolean matrix of shape [pairs, columns], with a column for each predicate.
        weights: Importance weights: how many of its image's pairs each row represents, given the subsampling.
        feature_indices: The row of `features` for each field of `PairRegions`.
        features: The pooled tokens of each distinct region.
    """

    name_indices: Int[np.ndarray, "pairs 2"]
    boxes_xyxy: Float[np.ndarray, "pairs 2 4"]
    aspect_ratios: Float[np.ndarray, "pairs"]
    image_indices: Int[np.ndarray, "pairs"]
    labels: scipy.sparse.csr_array
    weights: Float[np.ndarray, "pairs"]
    feature_indices: Int[np.ndarray, "pairs 5"]
    features: Float[np.ndarray, "regions image_dim"]


def iterate_image_tokens(
    graphs: Sequence[SceneGraph], encoder: Dinov2Encoder, skipped_inputs: SkippedInputLog
) -> Iterator[Float[np.ndarray, "1+patches image_dim"] | None]:
    """Yields the encoder's float16 output for each image, from the disk cache if possible.

    Args:
        graphs: Graphs that have images.
        encoder: The frozen image encoder.
        skipped_inputs: Records each unreadable image, for which None is yielded.
    """
    features = CachedDinov2Features(lambda: encoder)
    for graph in report_feature_progress(iter(graphs), len(graphs)):
        try:
            pixels = features.preprocess_image(load_graph_image(graph))
        except InputError as error:
            skipped_inputs.record(error)
            yield None
            continue
        yield features.encode_image(pixels)


def label_predicates_by_canonical_form(
    graphs: Sequence[SceneGraph], phrases: Sequence[Phrase]
) -> dict[str, PredicateLabel]:
    """Maps each normalized predicate of `graphs` to the index of its canonical form in `phrases`."""
    names = {normalize_name(relation.predicate) for graph in graphs for relation in graph.relations}
    parsed_names = {name: parse_predicate(name) for name in names}
    return {
        name: PredicateLabel(phrases.index(phrase), is_passive)
        for name, (phrase, is_passive) in parsed_names.items()
    }


def build_pair_table(
    graphs: Sequence[SceneGraph],
    image_tokens: Iterator[np.ndarray | None],
    names: Sequence[str],
    predicate_labels: Mapping[str, PredicateLabel],
    rng: np.random.Generator,
) -> PairTable:
    """Lists the pairs of each image, and pools the tokens over their regions.

    Args:
        graphs: The annotations, each with at least one relation.
        image_tokens: The result of `iterate_image_tokens`. An image without tokens is left out.
        names: The normalized object names that `name_indices` refers to.
        predicate_labels: The label of each predicate, by normalized name.
        rng: Samples the unrelated pairs of images that have too many.

    Raises:
        InputError: If no image can be read.
    """
    boxes = build_box_table([dataclasses.replace(graph, relations=()) for graph in graphs], names, ())
    column_count = 1 + max(label.column for label in predicate_labels.values())
    box_offsets = np.searchsorted(boxes.image_indices, np.arange(len(graphs) + 1))
    rows: list[tuple[np.ndarray, ...]] = []
    label_blocks = []

    def iterate_features() -> Iterator[np.ndarray]:
        """Yields each image's feature rows, and appends its other columns to `rows` and `label_blocks`."""
        feature_count = 0
        for index, tokens in enumerate(image_tokens):
            if tokens is None:
                continue
            offset, box_count = box_offsets[index], box_offsets[index + 1] - box_offsets[index]
            labels = np.zeros((box_count, box_count, column_count), bool)
            for relation in graphs[index].relations:
                column, is_inverse = predicate_labels[normalize_name(relation.predicate)]
                pair = relation.subject, relation.object
                labels[*(pair[::-1] if is_inverse else pair), column] = relation.subject != relation.object
            pairs, weights = _select_pairs(labels.any(axis=-1), rng)
            features, feature_indices = _pool_distinct_regions(tokens, boxes.boxes_xyxy[offset + pairs])
            rows.append((offset + pairs, weights, feature_count + feature_indices))
            label_blocks.append(scipy.sparse.csr_array(labels[*pairs.T]))
            feature_count += len(features)
            yield features

    features = concatenate_on_disk(iterate_features())
    if not rows:
        raise InputError("no training image can be read")
    box_indices, weights, feature_indices = map(np.concatenate, zip(*rows, strict=True))
    return PairTable(
        name_indices=boxes.name_indices[box_indices],
        boxes_xyxy=boxes.boxes_xyxy[box_indices],
        aspect_ratios=boxes.aspect_ratios[box_indices[:, 0]],
        image_indices=boxes.image_indices[box_indices[:, 0]],
        labels=scipy.sparse.vstack(label_blocks, format="csr"),
        weights=weights,
        feature_indices=feature_indices,
        features=features,
    )


def _select_pairs(is_related: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the box indices and the weights of all related pairs, and of a sample of the others."""
    related_pairs = np.argwhere(is_related)
    unrelated_pairs = np.argwhere(~is_related & ~np.eye(len(is_related), dtype=bool))
    sample = rng.permutation(unrelated_pairs)[:_MAX_UNRELATED_PAIRS]
    weights = np.repeat([1, len(unrelated_pairs) / max(len(sample), 1)], [len(related_pairs), len(sample)])
    return np.concatenate([related_pairs, sample]), weights


def _pool_distinct_regions(
    tokens: Float[np.ndarray, "1+patches image_dim"], pair_boxes: Float[np.ndarray, "pairs 2 4"]
) -> tuple[Float[np.ndarray, "regions image_dim"], Int[np.ndarray, "pairs 5"]]:
    """Returns the features of the distinct regions and then the class token, and each pair's indices."""
    subject_boxes, object_boxes = pair_boxes.astype(np.float32).swapaxes(0, 1)
    regions = np.stack(
        [subject_boxes, object_boxes, *compute_union_and_contact(subject_boxes, object_boxes)], 1
    )
    distinct_regions, indices = np.unique(regions.reshape(-1, 4), axis=0, return_inverse=True)
    features = np.concatenate([pool_patches(tokens[1:].astype(np.float32), distinct_regions), tokens[:1]])
    feature_indices = np.pad(indices.reshape(-1, 4), ((0, 0), (0, 1)), constant_values=len(distinct_regions))
    return features.astype(np.float16), feature_indices
