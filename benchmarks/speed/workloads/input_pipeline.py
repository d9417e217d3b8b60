"""OvSGTR's input pipeline: reading, decoding, augmenting and padding training batches at full resolution."""

from collections.abc import Callable
from pathlib import Path

from ovsgg_jax.graphs import read_graphs
from ovsgg_jax.methods.ovsgtr.data.augmentation import AugmentationConfig
from ovsgg_jax.methods.ovsgtr.data.batches import OvSGTRBatchSource
from ovsgg_jax.training.vocabulary import collect_vocabulary

_BATCH_SIZE = 4


def build_read_workload(graph_path: Path, image_count: int, thread_count: int) -> Callable[[], int]:
    """Returns a workload that loads `image_count` images of `graph_path` with `thread_count` threads."""
    graphs = list(read_graphs(graph_path))
    batch_source = OvSGTRBatchSource(
        graphs,
        *collect_vocabulary(graphs),
        AugmentationConfig(),
        query_count=900,
        batch_size=_BATCH_SIZE,
        step_count=image_count // _BATCH_SIZE,
        seed=0,
    )
    return lambda: sum(1 for _ in batch_source.iterate_from(0, thread_count))
