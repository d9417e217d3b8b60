"""Samples batches of related and unrelated box pairs. A batch depends only on the seed and the step.

A phrase is a predicate's canonical form (`language.predicates.Phrase`). Relatedness is whether a pair has any
relation.
"""

import dataclasses

import flax.struct
import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from ml_collections import ConfigDict

from ovsgg_jax.language.predicates import mirror_phrase
from ovsgg_jax.methods.layout.data import LayoutTrainingData

UNRELATED = -1
_NO_MIRROR = -1
_DUPLICATE_JITTER = 0.08
# The weight in the relatedness loss of partially annotated datasets, which do not list all related pairs.
_PARTIAL_ANNOTATION_WEIGHT = 0.25


@flax.struct.dataclass
class PairBatch:
    """Subject-object pairs. An axis of size 2 holds the subject and then the object.

    Attributes:
        name_indices: Indices into `LayoutTrainingData.object_names`.
        boxes_xyxy: Boxes, normalized by the image size.
        aspect_ratios: Each image's width divided by its height.
        labels: Indices into `LayoutTrainingData.phrases`, or `UNRELATED`.
        dataset_indices: Indices into `LayoutTrainingData.datasets`.
        relatedness_weights: Each pair's weight in the binary relatedness loss.
    """

    name_indices: Int[np.ndarray, "pairs 2"]
    boxes_xyxy: Float[np.ndarray, "pairs 2 4"]
    aspect_ratios: Float[np.ndarray, "pairs"]
    labels: Int[np.ndarray, "pairs"]
    dataset_indices: Int[np.ndarray, "pairs"]
    relatedness_weights: Float[np.ndarray, "pairs"]


class PairSampler:
    """Maps a step to its batch: `sampler[step]`.

    Args:
        data: The tables to sample from.
        config: The run's config, for `seed`, `batch_size`, `mix` and `noise`.
    """

    def __init__(self, data: LayoutTrainingData, config: ConfigDict) -> None:
        self._data, self._config = data, config
        self._train = train = data.datasets["train"]
        self._pair_counts = {
            key: int(fraction * config.batch_size)
            for key, fraction in config.mix.items()
            # Two datasets are optional: "extra" (additional graphs) and "wording" (text-only triplets).
            if key in data.datasets or key not in ("extra", "wording")
        }
        self._pair_counts["train"] = config.batch_size - sum(self._pair_counts.values())

        # A pair labeled "on the left of" can be flipped only if "on the right of" is also a phrase.
        phrase_index = {phrase: index for index, phrase in enumerate(data.phrases)}
        self._mirrored_labels = np.array(
            [phrase_index.get(mirror_phrase(phrase), _NO_MIRROR) for phrase in data.phrases]
        )

        self._box_counts = np.bincount(train.image_indices)
        self._box_offsets = np.cumsum(self._box_counts) - self._box_counts
        self._cumulative_pair_counts = np.cumsum(self._box_counts * (self._box_counts - 1))
        edge_pair_ids = self._compute_pair_ids(train.edges[:, ::2])
        self._related_pair_ids, edges_per_pair = np.unique(edge_pair_ids, return_counts=True)

        # Importance weights make a batch an unbiased sample of all pairs, which calibrates P(related).
        self._edge_weights = 1 / edges_per_pair[np.searchsorted(self._related_pair_ids, edge_pair_ids)]
        edges_per_sample = len(train.edges) / self._pair_counts["train"]
        pairs_per_sample = self._cumulative_pair_counts[-1] / max(self._pair_counts["unrelated"], 1)
        self._unrelated_weight = pairs_per_sample / edges_per_sample

    def __getitem__(self, step: int) -> PairBatch:
        rng = np.random.default_rng([self._config.seed, step])
        groups = [self.sample_relations(dataset_name, rng) for dataset_name in self._data.datasets]
        groups.append(self.sample_unrelated_pairs(rng))
        groups.append(self.sample_cross_image_negatives(rng))
        groups.append(self.sample_duplicate_negatives(rng))
        return self.augment_pairs(jax.tree.map(lambda *arrays: np.concatenate(arrays), *groups), rng)

    def sample_relations(self, dataset_name: str, rng: np.random.Generator) -> PairBatch:
        """Samples annotated edges of the dataset `dataset_name` with `rng`."""
        table, pair_count = self._data.datasets[dataset_name], self._pair_counts[dataset_name]
        edge_indices = rng.integers(len(table.edges), size=pair_count)
        box_indices = table.edges[edge_indices, ::2]
        if dataset_name == "train":
            weights = self._edge_weights[edge_indices]
        else:
            weights = np.full(pair_count, _PARTIAL_ANNOTATION_WEIGHT)
        return PairBatch(
            name_indices=table.name_indices[box_indices],
            boxes_xyxy=table.boxes_xyxy[box_indices],
            aspect_ratios=table.aspect_ratios[box_indices[:, 0]],
            labels=table.edges[edge_indices, 1],
            dataset_indices=np.full(pair_count, list(self._data.datasets).index(dataset_name)),
            relatedness_weights=weights,
        )

    def sample_unrelated_pairs(self, rng: np.random.Generator) -> PairBatch:
        """Samples pairs within an image uniformly with `rng`. Pairs that have a relation get weight 0."""
        cumulative_counts = self._cumulative_pair_counts
        pair_indices = rng.integers(cumulative_counts[-1], size=self._pair_counts["unrelated"])
        image_indices = np.searchsorted(cumulative_counts, pair_indices, side="right")
        box_counts = self._box_counts[image_indices]
        subjects = rng.integers(box_counts)
        objects = (subjects + rng.integers(1, box_counts)) % box_counts
        box_indices = self._box_offsets[image_indices, None] + np.column_stack([subjects, objects])
        return self._build_negatives(box_indices, ~self._is_related(box_indices) * self._unrelated_weight)

    def sample_cross_image_negatives(self, rng: np.random.Generator) -> PairBatch:
        """Samples boxes of two different images with `rng`, to simulate false-positive detections."""
        # `mix.strangers` is the config key for the fraction of cross-image negatives.
        pair_count = self._pair_counts["strangers"]
        box_indices = rng.integers(len(self._train.name_indices), size=(pair_count, 2))
        image_indices = self._train.image_indices[box_indices]
        pairs = self._build_negatives(box_indices, image_indices[:, 0] != image_indices[:, 1])
        # The other datasets have no negatives, so their names would always be predicted as related.
        # Half of these pairs therefore take the names of an edge in the last dataset.
        table = list(self._data.datasets.values())[-1]
        other_names = table.name_indices[table.edges[rng.integers(len(table.edges), size=pair_count), ::2]]
        name_indices = np.where(rng.random((pair_count, 1)) < 0.5, other_names, pairs.name_indices)
        return dataclasses.replace(pairs, name_indices=name_indices)

    def sample_duplicate_negatives(self, rng: np.random.Generator) -> PairBatch:
        """Samples two jittered copies of a box with `rng`, to simulate duplicate detections."""
        pair_count = self._pair_counts["duplicates"]
        box_indices = rng.integers(len(self._train.name_indices), size=(pair_count, 1)).repeat(2, axis=1)
        pairs = self._build_negatives(box_indices, np.ones(pair_count))
        return dataclasses.replace(pairs, boxes_xyxy=jitter_boxes(pairs.boxes_xyxy, _DUPLICATE_JITTER, rng))

    def augment_pairs(self, pairs: PairBatch, rng: np.random.Generator) -> PairBatch:
        """Applies box jitter, horizontal flips and synonyms to `pairs` with `rng`, and casts to 32 bits."""
        noise, labels = self._config.noise, pairs.labels
        # The jitter varies by pair, from the precision of an annotation to that of a detector.
        boxes = jitter_boxes(pairs.boxes_xyxy, 2 * noise.boxes * rng.random((len(labels), 1, 1)), rng)
        is_unrelated = labels == UNRELATED
        mirrored_labels = np.where(is_unrelated, UNRELATED, self._mirrored_labels[labels])
        flip_mask = (rng.random(len(labels)) < 0.5) & (is_unrelated | (mirrored_labels != _NO_MIRROR))
        name_indices = self._data.object_names.sample_synonyms(pairs.name_indices, noise.synonyms, rng)
        return PairBatch(
            name_indices=name_indices.astype(np.int32),
            boxes_xyxy=np.where(flip_mask[:, None, None], flip_boxes(boxes), boxes).astype(np.float32),
            aspect_ratios=pairs.aspect_ratios.astype(np.float32),
            labels=np.where(flip_mask, mirrored_labels, labels).astype(np.int32),
            dataset_indices=pairs.dataset_indices.astype(np.int32),
            relatedness_weights=pairs.relatedness_weights.astype(np.float32),
        )

    def _build_negatives(self, box_indices: Int[np.ndarray, "pairs 2"], weights: np.ndarray) -> PairBatch:
        return PairBatch(
            name_indices=self._train.name_indices[box_indices],
            boxes_xyxy=self._train.boxes_xyxy[box_indices],
            aspect_ratios=self._train.aspect_ratios[box_indices[:, 0]],
            labels=np.full(len(box_indices), UNRELATED),
            dataset_indices=np.zeros(len(box_indices), int),
            relatedness_weights=weights,
        )

    def _is_related(self, box_indices: Int[np.ndarray, "pairs 2"]) -> Bool[np.ndarray, "pairs"]:
        pair_ids, related_ids = self._compute_pair_ids(box_indices), self._related_pair_ids
        return related_ids[np.searchsorted(related_ids, pair_ids) % len(related_ids)] == pair_ids

    def _compute_pair_ids(self, box_indices: Int[np.ndarray, "pairs 2"]) -> Int[np.ndarray, "pairs"]:
        return box_indices[:, 0] * len(self._train.name_indices) + box_indices[:, 1]


def flip_boxes(boxes_xyxy: Float[np.ndarray, "*boxes 4"]) -> Float[np.ndarray, "*boxes 4"]:
    """Mirrors the normalized `boxes_xyxy` horizontally."""
    return boxes_xyxy[..., [2, 1, 0, 3]] * [-1, 1, -1, 1] + [1, 0, 1, 0]


def jitter_boxes(
    boxes_xyxy: Float[np.ndarray, "*boxes 4"], stddev: np.ndarray | float, rng: np.random.Generator
) -> Float[np.ndarray, "*boxes 4"]:
    """Adds Gaussian noise from `rng` to the normalized `boxes_xyxy`. `stddev` is relative to the box size."""
    sizes = np.tile(boxes_xyxy[..., 2:] - boxes_xyxy[..., :2], 2)
    return np.clip(boxes_xyxy + stddev * sizes * rng.standard_normal(boxes_xyxy.shape), 0, 1)
