"""Samples batches of box pairs with image features. A batch depends only on the seed and the step."""

from collections.abc import Sequence

import flax.struct
import numpy as np
from jaxtyping import Bool, Float, Int
from ml_collections import ConfigDict

from ovsgg_jax.language.predicates import Phrase, mirror_phrase
from ovsgg_jax.language.synonyms import OBJECT_SYNONYMS
from ovsgg_jax.methods.layout.batches import flip_boxes, jitter_boxes
from ovsgg_jax.methods.visual.data import PairTable

# Actions are the predicates that have a binary classifier. data.actions annotates only those.
# data.train annotates few of the actions that occur, so its pairs get this weight in the action loss.
_INCOMPLETE_LABEL_WEIGHT = 0.3
# A corrupted pair (mix.wrong_names) is a related pair with one class replaced at random. If the cosine
# similarity of the two classes exceeds this, the new one may be correct too, so the pair's loss weight is 0.
_MAX_REPLACEMENT_SIMILARITY = 0.4
# In data.actions, most classes are never a subject. Their pairs are easy negatives, so 1 in 10 is used.
_NON_SUBJECT_STRIDE = 10


@flax.struct.dataclass
class PairFeatureBatch:
    """Subject-object pairs. An axis of size 2 holds the subject and then the object.

    Attributes:
        name_embeddings: The class embeddings of the layout scorer (`methods.layout`).
        boxes_xyxy: Boxes, normalized by the image size.
        aspect_ratios: Each image's width divided by its height.
        features: The pooled tokens for each field of `PairRegions`.
    """

    name_embeddings: Float[np.ndarray, "pairs 2 name_dim"]
    boxes_xyxy: Float[np.ndarray, "pairs 2 4"]
    aspect_ratios: Float[np.ndarray, "pairs"]
    features: Float[np.ndarray, "pairs 5 image_dim"]


@flax.struct.dataclass
class VisualBatch(PairFeatureBatch):
    """Subject-object pairs with their targets. Actions are the predicates that have a binary classifier.

    Attributes:
        is_related: Whether a pair has any relation. It is the target of the relatedness loss.
        relatedness_weights: Each pair's weight in that loss.
        action_labels: The targets of the action classifiers.
        action_weights: Each pair's weight in their loss.
    """

    is_related: Bool[np.ndarray, "pairs"]
    relatedness_weights: Float[np.ndarray, "pairs"]
    action_labels: Bool[np.ndarray, "pairs actions"]
    action_weights: Float[np.ndarray, "pairs"]


class VisualSampler:
    """Maps a step to its batch: `sampler[step]`.

    Args:
        table: The pairs of `data.train`, followed by those of `data.actions`.
        train_pair_count: The number of pairs of `data.train`.
        names: The object classes of `table`, and their synonyms.
        name_embeddings: One row for each of `names`.
        actions: The canonical predicates of the first columns of `table.labels`.
        config: The run's config, for `seed`, `batch_size`, `data.actions`, `mix` and `noise`.
    """

    def __init__(
        self,
        table: PairTable,
        train_pair_count: int,
        names: Sequence[str],
        name_embeddings: Float[np.ndarray, "names name_dim"],
        actions: Sequence[Phrase],
        config: ConfigDict,
    ) -> None:
        self._table, self._name_embeddings, self._config = table, name_embeddings, config
        self._unit_embeddings = name_embeddings / np.linalg.norm(name_embeddings, axis=1, keepdims=True)
        self._action_count = len(actions)
        # A horizontal flip invalidates "left of". Without data.actions, the classifiers are for arbitrary
        # predicates, which may depend on direction in ways that `mirror_phrase` misses, as "east of" does.
        self._allows_flips = bool(config.data.actions) and all(
            mirror_phrase(action) == action for action in actions
        )
        name_to_index = {name: index for index, name in enumerate(names)}
        self._synonym_indices = [
            [name_to_index[word] for word in OBJECT_SYNONYMS.get(name, ()) if word in name_to_index]
            or [index]
            for index, name in enumerate(names)
        ]

        is_related, is_train = table.labels.sum(axis=1) > 0, np.arange(len(table.weights)) < train_pair_count
        subject_classes = table.name_indices[:, 0]
        has_action_subject_class = np.isin(subject_classes, subject_classes[is_related & ~is_train])
        action_rows = np.concatenate(
            [
                np.flatnonzero(~is_train & has_action_subject_class),
                np.flatnonzero(~is_train & ~has_action_subject_class)[::_NON_SUBJECT_STRIDE],
            ]
        )
        related_rows, unrelated_rows = (
            np.flatnonzero(is_train & is_related),
            np.flatnonzero(is_train & ~is_related),
        )
        self._row_groups = related_rows, unrelated_rows, action_rows, np.flatnonzero(is_related)

        action_pair_count = int(config.mix.actions * config.batch_size) if len(action_rows) else 0
        corrupted_count = int(config.mix.wrong_names * config.batch_size)
        train_count = config.batch_size - action_pair_count - corrupted_count
        unrelated_count = train_count // 2 if len(unrelated_rows) else 0
        self._group_sizes = train_count - unrelated_count, unrelated_count, action_pair_count, corrupted_count
        # Importance weights make a batch an unbiased sample of the pairs of data.train.
        unrelated_weight = len(unrelated_rows) / len(related_rows)
        self._relatedness_weights = np.repeat([1, unrelated_weight, 0, 1], self._group_sizes)
        self._action_weights = self._relatedness_weights
        if action_pair_count:
            self._action_weights = np.repeat([_INCOMPLETE_LABEL_WEIGHT] * 2 + [1, 1], self._group_sizes)

    def __getitem__(self, step: int) -> VisualBatch:
        table, noise, rng = self._table, self._config.noise, np.random.default_rng([self._config.seed, step])
        groups = zip(self._row_groups, self._group_sizes, strict=True)
        rows = np.concatenate([rng.choice(group, size) for group, size in groups])
        name_indices, labels, weights = (
            table.name_indices[rows],
            table.labels[rows].toarray(),
            table.weights[rows],
        )

        corrupted_rows = np.arange(len(rows) - self._group_sizes[-1], len(rows))
        weights[corrupted_rows] = self._replace_names(name_indices, corrupted_rows, rng)
        labels[corrupted_rows] = False
        for index in zip(*np.nonzero(rng.random(name_indices.shape) < noise.synonyms), strict=True):
            synonym_indices = self._synonym_indices[name_indices[index]]
            name_indices[index] = synonym_indices[rng.integers(len(synonym_indices))]

        action_labels = labels[:, : self._action_count]
        boxes = jitter_boxes(table.boxes_xyxy[rows], 2 * noise.boxes * rng.random((len(rows), 1, 1)), rng)
        # Pooled features are nearly invariant to a flip, so only the boxes are flipped.
        flip_mask = (rng.random(len(rows)) < 0.5) & self._allows_flips
        return VisualBatch(
            name_embeddings=self._name_embeddings[name_indices],
            boxes_xyxy=np.where(flip_mask[:, None, None], flip_boxes(boxes), boxes).astype(np.float32),
            aspect_ratios=table.aspect_ratios[rows].astype(np.float32),
            features=np.asarray(table.features[table.feature_indices[rows]]),
            is_related=labels.any(axis=1),
            relatedness_weights=(weights * self._relatedness_weights).astype(np.float32),
            action_labels=action_labels,
            action_weights=(weights * self._action_weights).astype(np.float32),
        )

    def _replace_names(
        self,
        name_indices: Int[np.ndarray, "pairs 2"],
        rows: Int[np.ndarray, "rows"],
        rng: np.random.Generator,
    ) -> Bool[np.ndarray, "rows"]:
        """Replaces one class in each of `rows`, in place, and returns whether the new class is dissimilar."""
        columns = rng.integers(2, size=len(rows))
        # Half of the new classes are sampled by frequency, so that a rare class does not imply a negative.
        frequency_sampled_names = self._table.name_indices[
            rng.choice(self._row_groups[-1], len(rows)), columns
        ]
        uniform_names = rng.integers(len(self._name_embeddings), size=len(rows))
        new_names = np.where(rng.random(len(rows)) < 0.5, frequency_sampled_names, uniform_names)
        similarities = np.vecdot(
            self._unit_embeddings[new_names], self._unit_embeddings[name_indices[rows, columns]]
        )
        name_indices[rows, columns] = new_names
        return similarities < _MAX_REPLACEMENT_SIMILARITY
