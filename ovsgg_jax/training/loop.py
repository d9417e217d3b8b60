"""The training loop of every method.

The agreement is the fraction of a distillation teacher's top unannotated relations that the student also
ranks highly.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from clu.metrics import Average
from jax.sharding import Mesh

from ovsgg_jax.errors import InputError, TerminationRequested
from ovsgg_jax.evaluation import Report
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.checkpoints import CheckpointStore
from ovsgg_jax.training.metric_writer import MetricWriter, open_metric_writer
from ovsgg_jax.training.multihost import run_on_primary_host, watch_preemption
from ovsgg_jax.training.profiling import open_step_profiler
from ovsgg_jax.training.sharding import gather_tree, shard_batch, shard_tree
from ovsgg_jax.training.step import Metrics, TrainState
from ovsgg_jax.training.workdir import Workdir
from ovsgg_jax.weights.stored_model import StoredModel


@dataclasses.dataclass(frozen=True)
class LoopSchedule:
    """When the loop logs, saves and validates. Steps count from 1, and the last step does all three.

    Attributes:
        last_step: The step at which training ends.
        log_every: The number of steps between logged losses.
        checkpoint_every: The number of steps between checkpoints.
        validate_every: The number of steps between validations.
        extra_validation_steps: Steps at which to validate, in addition to multiples of `validate_every`.
        profile_steps: The steps to trace with the JAX profiler.
    """

    last_step: int
    log_every: int
    checkpoint_every: int
    validate_every: int
    extra_validation_steps: tuple[int, ...] = ()
    profile_steps: range = range(0)

    def is_validation_step(self, step: int) -> bool:
        """Returns whether the model is validated after `step`."""
        is_listed = step in (*self.extra_validation_steps, self.last_step)
        return step > 0 and (step % self.validate_every == 0 or is_listed)


@dataclasses.dataclass(frozen=True)
class TrainingTask:
    """The functions and arrays that a method provides to the loop.

    Attributes:
        train_step: Maps the state, `constants` and a batch to the next state and the step's metrics.
        constants: Arrays that every step reads and none changes, such as frozen parameters.
        make_batches: Maps the number of completed steps to the batches of the remaining steps.
        build_model: Maps the trainable parameters to a complete model.
        validate: Evaluates a model on the validation split. None if there is no such split.
        batches_are_global: If false, a batch has only the rows for this process's devices.
        measure_agreement: Maps a model to its agreement with the teacher. None if there is no teacher.
        agreement_interval: The number of steps between calls of `measure_agreement`. 0 disables them.
    """

    train_step: Callable[[TrainState, Any, Any], tuple[TrainState, Metrics]]
    constants: Any
    make_batches: Callable[[int], Iterable[Any]]
    build_model: Callable[[Params], StoredModel]
    validate: Callable[[StoredModel], Report] | None
    batches_are_global: bool = True
    measure_agreement: Callable[[StoredModel], float | None] | None = None
    agreement_interval: int = 0


def run_training_loop(
    task: TrainingTask,
    state: TrainState,
    schedule: LoopSchedule,
    checkpoints: CheckpointStore,
    workdir: Workdir,
    mesh: Mesh,
) -> None:
    """Trains until the last step, and leaves the best model in the workdir.

    Args:
        task: The method's train step, batches and callbacks.
        state: The initial or restored state. The first step donates its buffers.
        schedule: When to log, save and validate.
        checkpoints: Where to save the state.
        workdir: Where to write the events and the best model.
        mesh: The devices to train on.

    Raises:
        InputError: If the loss or its gradient is not finite.
        TerminationRequested: After SIGTERM, once a checkpoint is saved.
    """
    initial_step, constants = int(state.step), shard_tree(task.constants, mesh)
    remaining_steps = range(initial_step + 1, schedule.last_step + 1)
    # Reading metrics blocks until the device finishes, so they stay there until they are logged.
    pending_metrics: list[Metrics] = []
    with (
        open_metric_writer(workdir, initial_step, schedule.last_step) as writer,
        watch_preemption() as is_preempted,
        open_step_profiler(schedule.profile_steps, remaining_steps, pending_metrics, workdir) as profile_step,
    ):
        writer.write_parameter_overview(state.params)
        if schedule.is_validation_step(initial_step) and _read_last_validated_step(workdir) < initial_step:
            # The run was interrupted between this step's checkpoint and its validation.
            _validate_and_save_best(task, state, initial_step, workdir, writer)

        for step, host_batch in enumerate(task.make_batches(initial_step), start=remaining_steps.start):
            # The transfer overlaps with the previous step, which the devices are still computing.
            batch = shard_batch(host_batch, mesh, task.batches_are_global)
            with profile_step(step):
                with _disallow_transfers():
                    state, metrics = task.train_step(state, constants, batch)
                pending_metrics.append(metrics)
            jax.block_until_ready(pending_metrics[-2:-1])  # The host stays at most one step ahead.
            writer.advance_progress_bar()

            should_stop, should_validate = is_preempted(step), schedule.is_validation_step(step)
            should_save = step % schedule.checkpoint_every == 0 or should_validate or should_stop
            if step % schedule.log_every == 0 or should_save:
                history = jax.device_get(pending_metrics)
                _check_finite(history, step)
                writer.write_training_metrics(step, _average_metrics(history))
                pending_metrics.clear()
            if should_save:
                checkpoints.save(step, state)
                writer.upload_events()
            if should_stop:
                checkpoints.wait_until_finished()
                raise TerminationRequested(f"stopped and saved at step {step}; the same command resumes")
            if (
                task.measure_agreement
                and task.agreement_interval
                and (step % task.agreement_interval == 0 or step == schedule.last_step)
            ):
                writer.write_agreement(step, task.measure_agreement(_gather_model(task, state)))
            if should_validate:
                checkpoints.wait_until_finished()  # The saved model must not be newer than the checkpoint.
                _validate_and_save_best(task, state, step, workdir, writer)


@contextlib.contextmanager
def _disallow_transfers() -> Iterator[None]:
    """Device-to-host transfers are only logged, because compilation may read a constant back."""
    with jax.transfer_guard("disallow"), jax.transfer_guard_device_to_host("log"):
        yield


def _check_finite(history: Sequence[Metrics], last_step: int) -> None:
    """Raises InputError at the first diverged step of `history`, which ends at `last_step`."""
    for step, metrics in enumerate(history, start=last_step + 1 - len(history)):
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(metrics[name]):
                raise InputError(
                    f"{name}={float(metrics[name])} is not finite at step {step}; earlier checkpoints are "
                    "retained. Try lower learning rates"
                )


def _average_metrics(history: Sequence[Metrics]) -> dict[str, float]:
    """Returns the mean of each metric over the steps of `history`."""
    # With NumPy fields, `Average` computes on the host. `from_model_output` would compile device programs.
    averages: dict[str, Average] = {}
    for metrics in history:
        for name, value in metrics.items():
            update = Average(total=np.float64(value), count=np.int32(1))
            averages[name] = averages[name].merge(update) if name in averages else update
    return {name: float(average.compute()) for name, average in averages.items()}


def _read_last_validated_step(workdir: Workdir) -> int:
    # "considered" is the key of the last validated step in best.json.
    return (run_on_primary_host(workdir.read_best_record) or {}).get("considered", 0)


def _gather_model(task: TrainingTask, state: TrainState) -> StoredModel:
    """Returns the current model, with its trainable and frozen parameters fully on this host."""
    model = task.build_model(gather_tree(state.params))
    return dataclasses.replace(model, params=gather_tree(model.params))


def _validate_and_save_best(
    task: TrainingTask, state: TrainState, step: int, workdir: Workdir, writer: MetricWriter
) -> None:
    model, recall = _gather_model(task, state), None
    if task.validate is not None:
        report = task.validate(model)
        writer.write_validation_metrics(step, report)
        writer.upload_events()
        recall = float(report["R@50"] or 0)
    run_on_primary_host(workdir.save_model_if_best, model, step, recall)
