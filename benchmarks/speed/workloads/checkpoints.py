"""Saving and restoring the train state of OvSGTR with Swin-T."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
from etils import epath

from ovsgg_jax.models.ovsgtr import OvSGTRConfig, get_ovsgtr_shapes
from ovsgg_jax.training.checkpoints import CheckpointStore
from ovsgg_jax.training.sharding import make_mesh, shard_tree
from ovsgg_jax.training.step import TrainState, build_abstract_train_state, build_abstract_tree

_RAW_FILE_NAME = "state.bin"


def build_save_workload(directory: Path, is_raw: bool) -> Callable[[], None]:
    """Returns a workload that saves the state in `directory`: as one file if `is_raw`, or else with Orbax."""
    if is_raw:
        return _build_raw_save_workload(directory / _RAW_FILE_NAME)
    store = CheckpointStore(epath.Path(directory))
    state, steps = shard_tree(_build_random_state(), make_mesh()), itertools.count()

    def run_workload() -> None:
        store.save(next(steps), state)
        store.wait_until_finished()

    return run_workload


def build_restore_workload(directory: Path, is_raw: bool) -> Callable[[], int]:
    """Returns a workload that reads what `build_save_workload(directory, is_raw)` writes."""
    build_save_workload(directory, is_raw)()
    if is_raw:
        return lambda: len((directory / _RAW_FILE_NAME).read_bytes())
    store = CheckpointStore(epath.Path(directory))
    abstract_state = build_abstract_tree(_build_random_state(), make_mesh())
    return lambda: int(store.restore(abstract_state).step)


def _build_raw_save_workload(path: Path) -> Callable[[], None]:
    arrays = jax.tree.leaves(_build_random_state())

    def run_workload() -> None:
        with path.open("wb") as file:
            file.writelines(arrays)
            os.fsync(file)

    return run_workload


def _build_random_state() -> TrainState:
    """Fills the optimizer state with random values too, because zeros would compress."""
    shapes, rng = get_ovsgtr_shapes(OvSGTRConfig()), np.random.default_rng(0)
    trainable_shapes = {name: shapes[name] for name in shapes.keys() - {"swin", "bert"}}
    abstract_state = build_abstract_train_state(trainable_shapes, optax.adamw(1e-4), make_mesh())
    return jax.tree.map(
        lambda leaf: np.asarray(rng.standard_normal(leaf.shape, np.float32), leaf.dtype), abstract_state
    )
