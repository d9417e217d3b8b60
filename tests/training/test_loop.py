"""The training loop, with a step that only increments a counter."""

import contextlib
import dataclasses

import jax
import numpy as np
import optax
import pytest

from ovsgg_jax import InputError
from ovsgg_jax.training.checkpoints import CheckpointStore
from ovsgg_jax.training.loop import LoopSchedule, TrainingTask, run_training_loop
from ovsgg_jax.training.sharding import make_mesh
from ovsgg_jax.training.step import init_train_state
from ovsgg_jax.training.workdir import Workdir
from ovsgg_jax.weights.hub import resolve_model
from tests.tiny_model import build_random_model
from tests.training.runs import read_losses


def run_loop(directory, losses, recalls, interval=1, compile_step=jax.jit):
    """Logs, saves and validates every `interval` steps. A model's `long_side` is 100 plus its step."""

    def train_step(state, _, batch):
        state = state.replace(step=state.step + 1, params={"count": state.params["count"] + 1})
        return state, {"loss": batch[0], "gradient_norm": 0.0}

    def build_model(params):
        return dataclasses.replace(build_random_model(), long_side=100 + int(params["count"]))

    task = TrainingTask(
        train_step=compile_step(train_step),
        constants=None,
        make_batches=lambda first_step: np.array(losses)[first_step:, None],
        build_model=build_model,
        validate=lambda model: {"R@50": recalls[model.long_side - 101]},
    )
    schedule = LoopSchedule(
        len(losses), log_every=interval, checkpoint_every=interval, validate_every=interval
    )
    workdir, mesh = Workdir(directory), make_mesh()
    state = init_train_state({"count": np.zeros(())}, optax.identity(), mesh)
    with contextlib.closing(CheckpointStore(workdir.checkpoint_directory)) as checkpoints:
        run_training_loop(task, state, schedule, checkpoints, workdir, mesh)


def test_loop_saves_model_with_best_validation_recall(tmp_path):
    run_loop(tmp_path, losses=[1.0] * 4, recalls=[0.1, 0.5, 0.2, 0.4])
    assert resolve_model(tmp_path).long_side == 102
    # "considered" is the last validated step.
    assert Workdir(tmp_path).read_best_record() == {"step": 2, "R@50": 0.5, "considered": 4}


def test_loop_logs_mean_loss_of_each_interval(tmp_path, capsys):
    run_loop(tmp_path, losses=[1.0, 2.0, 6.0, 4.0, 5.0], recalls=[0.1] * 5, interval=3)
    assert read_losses(capsys.readouterr().out) == [3.0, 4.5]


def test_loop_does_not_save_diverged_step(tmp_path):
    with pytest.raises(InputError, match="not finite at step 3"):
        run_loop(tmp_path, losses=[1.0, 1.0, np.nan, 1.0], recalls=[0.1, 0.2, 0.9, 0.9])
    assert resolve_model(tmp_path).long_side == 102
    assert CheckpointStore(Workdir(tmp_path).checkpoint_directory).latest_step == 2


def test_loop_disallows_host_to_device_transfer_in_step(tmp_path):
    def compile_with_host_batch(train_step):
        return lambda state, constants, _: jax.jit(train_step)(state, constants, np.ones(1))

    with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed host-to-device transfer"):
        run_loop(tmp_path, losses=[1.0], recalls=[0.1], compile_step=compile_with_host_batch)
