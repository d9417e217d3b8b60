"""Samples batches of box pairs for fine-tuning. A batch depends only on the seed and the step."""

import flax.struct
import numpy as np
from jaxtyping import Bool, Float
from ml_collections import ConfigDict

from ovsgg_jax.methods.layout.batches import jitter_boxes
from ovsgg_jax.methods.visual.batches import PairFeatureBatch
from ovsgg_jax.methods.visual.data import PairTable
from ovsgg_jax.training.batch_iterator import get_epoch_indices

_RNG_STREAM = 1  # Stream 0 shuffles the epochs.


@flax.struct.dataclass
class FineTuneBatch(PairFeatureBatch):
    """Subject-object pairs with their fine-tuning targets.

    Attributes:
        labels: The targets of the classifiers.
        weights: Each pair's weight in the loss.
    """

    labels: Bool[np.ndarray, "pairs predicates"]
    weights: Float[np.ndarray, "pairs"]


class FineTuneSampler:
    """Maps a step to its batch: `sampler[step]`.

    Related and unrelated pairs of an image are sampled equally often. Importance weights correct for that, so
    the classifiers estimate the probability that a pair is annotated with their predicate.

    Args:
        table: The training pairs.
        name_embeddings: One row for each object class of `table`.
        config: The run's config, for `seed`, `batch_size`, `loss.pairs_per_image` and `noise.boxes`.
    """

    def __init__(
        self, table: PairTable, name_embeddings: Float[np.ndarray, "names name_dim"], config: ConfigDict
    ) -> None:
        self._table, self._name_embeddings, self._config = table, name_embeddings, config
        _, image_indices = np.unique(table.image_indices, return_inverse=True)  # Skips unreadable images.
        self._image_count = int(image_indices.max()) + 1
        is_related = table.labels.sum(axis=1) > 0
        group_indices = 2 * image_indices + is_related
        probabilities = 1 / np.bincount(group_indices)[group_indices]
        probabilities /= np.bincount(image_indices, probabilities)[image_indices]
        # For inverse CDF sampling, the rows of image i partition [i, i + 1) in proportion to `probabilities`.
        self._interval_ends = np.cumsum(probabilities)[:-1]
        # The weights are scaled so that the expected value of `weight * is_related` in a batch is 1.
        self._weights = table.weights / probabilities * self._image_count / is_related.sum()

    def __getitem__(self, step: int) -> FineTuneBatch:
        table, config = self._table, self._config
        rng = np.random.default_rng([config.seed, _RNG_STREAM, step])
        positions = range(step * config.batch_size, (step + 1) * config.batch_size)
        image_indices = get_epoch_indices(config.seed, self._image_count, positions)
        offsets = rng.random(config.batch_size * config.loss.pairs_per_image)
        cdf_values = np.repeat(image_indices, config.loss.pairs_per_image) + offsets
        rows = np.searchsorted(self._interval_ends, cdf_values, side="right")
        stddevs = 2 * config.noise.boxes * rng.random((len(rows), 1, 1))
        return FineTuneBatch(
            name_embeddings=self._name_embeddings[table.name_indices[rows]],
            boxes_xyxy=jitter_boxes(table.boxes_xyxy[rows], stddevs, rng).astype(np.float32),
            aspect_ratios=table.aspect_ratios[rows].astype(np.float32),
            features=np.asarray(table.features[table.feature_indices[rows]]),
            labels=table.labels[rows].toarray(),
            weights=self._weights[rows].astype(np.float32),
        )
