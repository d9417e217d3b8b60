"""Orbax checkpoints. The train state is saved periodically, and the static state once."""

import contextlib
import dataclasses
import gc
import itertools
import logging
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, UInt32

from ovsgg_jax.errors import InputError
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.multihost import all_gather_objects, run_on_primary_host
from ovsgg_jax.training.sharding import gather_tree
from ovsgg_jax.training.step import TrainState

_MAX_CHECKPOINT_COUNT = 2
_CHECKSUM_MISMATCH = "checksum mismatch"


@dataclasses.dataclass(frozen=True)
class StaticState:
    """The values that stay constant during a run.

    Attributes:
        arrays: A pytree of arrays, such as the frozen parameters and the teacher.
        metadata: JSON-serializable values, such as the vocabulary. Stored as the Orbax item "facts".
    """

    arrays: Params
    metadata: dict[str, Any]


class CheckpointStore:
    """Saves and restores the checkpoints of a run. Every process must make the same calls."""

    def __init__(self, directory: epath.Path) -> None:
        """Opens `directory`, which has the train states in steps/ and the static state in fixed/."""
        self._directory = directory
        self._static_directory = directory / "fixed"
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_MAX_CHECKPOINT_COUNT,
            cleanup_tmp_directories=True,
            # On a CPU, an asynchronous save would only compete with the next step for cores and memory.
            enable_async_checkpointing=jax.default_backend() != "cpu",
        )
        self._manager = ocp.CheckpointManager(directory / "steps", options=options)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState) -> None:
        """Starts saving `state` as the checkpoint of `step`."""
        checks = ocp.args.JsonSave({"checksum": int(_compute_tree_checksum(state))})
        with self._translate_write_errors():
            items = ocp.args.Composite(state=ocp.args.StandardSave(state), checks=checks)
            self._manager.save(step, args=items, force=True)

    def wait_until_finished(self) -> None:
        """Blocks until the last save is complete."""
        with self._translate_write_errors():
            self._manager.wait_until_finished()

    def restore(self, abstract_state: TrainState) -> TrainState:
        """Returns the latest valid checkpoint. Later, corrupt ones are moved aside and not deleted.

        Args:
            abstract_state: The shapes, dtypes and shardings to restore.

        Raises:
            InputError: If no checkpoint is valid.
        """
        errors_by_step: dict[int, str] = {}
        for step in sorted(self._manager.all_steps(), reverse=True):
            state_or_error = self._try_restore(step, abstract_state)
            if isinstance(state_or_error, str):
                errors_by_step[step] = state_or_error
                continue
            for corrupt_step, error in errors_by_step.items():
                new_path = run_on_primary_host(self._move_corrupt_checkpoint, corrupt_step)
                print(f"The checkpoint of step {corrupt_step} is corrupt ({error}); it is now in {new_path}")
            self._manager.reload()
            return state_or_error
        details = "; ".join(f"step {step}: {error}" for step, error in errors_by_step.items())
        raise InputError(f"no checkpoint in {self._directory} can be read, and none was changed ({details})")

    def save_static_state(self, static_state: StaticState) -> None:
        """Saves `static_state`, and blocks until it is stored."""
        arrays = jax.device_get(gather_tree(static_state.arrays))
        metadata = ocp.args.JsonSave(
            static_state.metadata | {"checksum": int(_compute_tree_checksum(arrays))}
        )
        with (
            self._translate_write_errors(),
            ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer,
        ):
            items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), facts=metadata)
            checkpointer.save(self._static_directory, items, force=True)

    def restore_static_state(self) -> StaticState:
        """Returns the static state, or raises InputError if it is missing or corrupt."""
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(), facts=ocp.args.JsonRestore())
        try:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                restored_items = checkpointer.restore(self._static_directory, items)
            static_state = StaticState(arrays=restored_items["arrays"], metadata=restored_items["facts"])
            if static_state.metadata.pop("checksum") != int(_compute_tree_checksum(static_state.arrays)):
                raise ValueError(_CHECKSUM_MISMATCH)
        except Exception as error:  # The errors of Orbax and TensorStore have no common base class.
            raise InputError(
                f"{self._static_directory} is corrupt ({_summarize_error(error)}). Copy it from a new run "
                "of the same config, which writes the same files before its first step"
            ) from error
        return static_state

    def close(self) -> None:
        """Waits for the last save, and releases the checkpoint manager."""
        with self._translate_write_errors():
            self._manager.close()

    def _try_restore(self, step: int, abstract_state: TrainState) -> TrainState | str:
        """Returns the checkpoint of `step`, or on every process an error message if it fails on any."""
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(abstract_state), checks=ocp.args.JsonRestore()
        )
        local_error = None
        with _suppress_async_tracebacks():
            try:
                restored_items = self._manager.restore(step, args=items)
            except Exception as error:  # The errors of Orbax and TensorStore have no common base class.
                local_error = _summarize_error(error)
        if first_error := next(filter(None, all_gather_objects(local_error)), None):
            return first_error
        if int(_compute_tree_checksum(restored_items.state)) != restored_items.checks["checksum"]:
            return _CHECKSUM_MISMATCH
        return restored_items.state

    def _move_corrupt_checkpoint(self, step: int) -> str:
        # "damaged-" is the documented prefix of a corrupt checkpoint's directory.
        candidates = (self._directory / f"damaged-{step}-{number}" for number in itertools.count(1))
        new_path = next(path for path in candidates if not path.exists())
        (self._directory / "steps" / str(step)).rename(new_path)
        return str(new_path)

    @contextlib.contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise InputError(
                f"cannot write a checkpoint in {self._directory} ({_summarize_error(error)}). Is the disk "
                "full? Earlier checkpoints are retained, and the same command resumes from them"
            ) from error


@jax.jit
def _compute_tree_checksum(tree: Any) -> UInt32[Array, ""]:
    """Sums the bit patterns of all values. Integer addition is associative, so sharding has no effect."""
    leaf_sums = [
        jax.lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.uint32).sum()
        for leaf in jax.tree.leaves(tree)
    ]
    return jnp.stack(leaf_sums).sum()


@contextlib.contextmanager
def _suppress_async_tracebacks() -> Iterator[None]:
    """When one read fails, Orbax abandons hundreds of others, each of which would print a traceback."""
    previous_hook, asyncio_logger = sys.unraisablehook, logging.getLogger("asyncio")
    sys.unraisablehook, asyncio_logger.disabled = lambda _: None, True
    try:
        yield
    finally:
        gc.collect()
        sys.unraisablehook, asyncio_logger.disabled = previous_hook, False


def _summarize_error(error: Exception) -> str:
    """Returns the first line of the message of `error`, without TensorStore's appended details."""
    return str(error).partition("\n")[0].partition(" [")[0].partition("<")[0][:300] or type(error).__name__
