"""Data-parallel inference on this process's devices: parameters are replicated, and batches are sharded."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float

_ACCELERATOR_BATCH_SIZE = 8  # per device


def replicate_on_devices(tree: Any) -> Any:
    """Copies the arrays of `tree` to every local device."""
    return jax.device_put(tree, NamedSharding(_get_local_mesh(), PartitionSpec()))


def shard_batch(batch: Any) -> Any:
    """Shards the arrays of `batch` on their first axis, or replicates them if it is not divisible."""
    mesh = _get_local_mesh()
    is_divisible = all(len(leaf) % mesh.size == 0 for leaf in jax.tree.leaves(batch))
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec("batch" if is_divisible else None)))


def copy_rows_to_host(batch: Any) -> Callable[[int], Any]:
    """Starts copying `batch` to the host, and returns a function that waits for the row at an index."""
    jax.copy_to_host_async(batch)
    return lambda index: jax.tree.map(lambda leaf: np.asarray(leaf)[index], batch)


def get_default_batch_size() -> int:
    """Returns the inference batch size for all local devices. Batching does not speed up a CPU."""
    return jax.local_device_count() * (1 if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH_SIZE)


def pad_rows(rows: Float[np.ndarray, "rows dim"], multiple: int) -> tuple[Any, Any]:
    """Zero-pads `rows` to a length divisible by `multiple`, on the host, where it needs no compilation.

    Returns:
        The padded rows and their validity mask. They are NumPy arrays, to be passed as JAX arrays.
    """
    padded_rows = np.pad(rows, [(0, -len(rows) % multiple), (0, 0)])
    return padded_rows, np.arange(len(padded_rows)) < len(rows)


@functools.cache
def _get_local_mesh() -> Mesh:
    return Mesh(jax.local_devices(), ("batch",), axis_types=(AxisType.Auto,))
