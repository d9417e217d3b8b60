"""The device mesh. Batches are sharded over all devices, and large parameters over the "fsdp" axis."""

import math
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ovsgg_jax.errors import InputError

MESH_AXES = ("data", "fsdp")
BATCH_SPEC = PartitionSpec(MESH_AXES)
_MIN_SHARDED_SIZE = 2**12


def make_mesh(fsdp: int = 1) -> Mesh:
    """Returns a mesh of all devices, in which each group of `fsdp` devices shards one copy of the parameters.

    Raises:
        InputError: If `fsdp` does not divide the number of devices.
    """
    device_count = jax.device_count()
    if fsdp < 1 or device_count % fsdp:
        raise InputError(f"fsdp is {fsdp}, which does not divide the number of devices, {device_count}")
    # Sorted by process, so that the shards of an array are on one host where possible.
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.reshape(devices, (-1, fsdp)), MESH_AXES, axis_types=(AxisType.Auto,) * 2)


def infer_shardings(tree: Any, mesh: Mesh) -> Any:
    """Returns a sharding on `mesh` for each leaf of `tree`.

    A large array is sharded along its longest axis that "fsdp" divides. Any other is replicated.
    """
    shard_count = mesh.shape["fsdp"]

    def infer_sharding(leaf: Any) -> NamedSharding:
        shape = np.shape(leaf)
        divisible_axes = [axis for axis, size in enumerate(shape) if size % shard_count == 0]
        if shard_count == 1 or not divisible_axes or math.prod(shape) < _MIN_SHARDED_SIZE:
            return NamedSharding(mesh, PartitionSpec())
        sharded_axis = max(divisible_axes, key=shape.__getitem__)
        return NamedSharding(mesh, PartitionSpec(*[None] * sharded_axis, "fsdp"))

    return jax.tree.map(infer_sharding, tree)


def shard_tree(tree: Any, mesh: Mesh) -> Any:
    """Transfers `tree` to `mesh` with `infer_shardings`. Every process must pass the same values."""

    def shard_leaf(leaf: Any, sharding: NamedSharding) -> jax.Array:
        if sharding.is_fully_addressable or not _is_fully_addressable(leaf):
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(shard_leaf, tree, infer_shardings(tree, mesh))


def gather_tree(tree: Any) -> Any:
    """Returns `tree` with every array fully addressable on this host. Every process must call it."""

    def gather_leaf(leaf: Any) -> Any:
        return leaf if _is_fully_addressable(leaf) else multihost_utils.process_allgather(leaf, tiled=True)

    return jax.tree.map(gather_leaf, tree)


def get_local_batch_rows(batch_size: int, mesh: Mesh) -> range:
    """Returns the rows of a global batch of `batch_size` that are on this process's devices in `mesh`."""
    local_indices = [
        index for index, device in enumerate(mesh.devices.flat) if device.process_index == jax.process_index()
    ]
    return range(
        local_indices[0] * batch_size // mesh.size, (local_indices[-1] + 1) * batch_size // mesh.size
    )


def shard_batch(batch: Any, mesh: Mesh, is_global: bool) -> Any:
    """Transfers a batch to the devices, sharded along its first axis.

    Args:
        batch: A pytree of NumPy arrays.
        mesh: The devices.
        is_global: Whether `batch` has all rows, or only those of `get_local_batch_rows`.
    """

    def shard_array(array: np.ndarray) -> jax.Array:
        global_shape = array.shape if is_global else None
        return jax.make_array_from_process_local_data(NamedSharding(mesh, BATCH_SPEC), array, global_shape)

    return jax.tree.map(shard_array, batch)


def _is_fully_addressable(leaf: Any) -> bool:
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable
