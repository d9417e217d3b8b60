"""The input pipeline of every method.

A batch is a function of the seed and the step alone. A resumed run therefore sees the same batches as an
uninterrupted one, and a checkpoint needs no iterator state.
"""

import functools
from collections.abc import Callable, Iterable

import grain
import numpy as np

_PREFETCHED_BATCHES_PER_THREAD = 2


def make_batch_iterator[Batch](
    build_batch: Callable[[int], Batch], steps: range, thread_count: int = 0
) -> Iterable[Batch]:
    """Returns a grain dataset that yields the batch of each step, in order.

    Args:
        build_batch: Maps a zero-based step to its batch. Must be thread-safe if `thread_count` is over 1.
        steps: The steps to iterate over.
        thread_count: The number of threads that prefetch batches. 0 builds each in the calling thread.
    """
    options = grain.ReadOptions(
        num_threads=thread_count, prefetch_buffer_size=_PREFETCHED_BATCHES_PER_THREAD * thread_count
    )
    return grain.MapDataset.source(steps).map(build_batch).to_iter_dataset(options)


def get_epoch_indices(seed: int, example_count: int, sample_range: range) -> list[int]:
    """Returns the example indices at some positions of an endless sequence of shuffled epochs.

    Args:
        seed: Determines the permutation of each epoch.
        example_count: The size of the dataset. Each epoch has every example once.
        sample_range: Positions in the sequence, counted from the start of the run.
    """
    positions = (divmod(position, example_count) for position in sample_range)
    return [_compute_permutation(seed, example_count, epoch)[offset] for epoch, offset in positions]


@functools.lru_cache(maxsize=4)
def _compute_permutation(seed: int, example_count: int, epoch: int) -> list[int]:
    # grain's shuffle gives another order, which would change the batches of runs resumed from release 0.1.0.
    return np.random.default_rng([seed, 0, epoch]).permutation(example_count).tolist()
