"""Helpers that start training runs and read their outputs."""

import contextlib
import io
import json
import os
import re
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np

from ovsgg_jax.datasets import shapes
from ovsgg_jax.main import main
from ovsgg_jax.training.checkpoints import CheckpointStore

MAIN_COMMAND = [sys.executable, "-m", "ovsgg_jax.main"]


def build_arguments(config, workdir, *overrides):
    """Returns the trainer's command line. Each of `overrides` has the form KEY=VALUE."""
    return [f"--config={config}", f"--workdir={workdir}", *(f"--config.{override}" for override in overrides)]


def build_short_run_arguments(inputs, workdir, *overrides):
    """Returns the command line that trains OvSGTR for six steps.

    The directory `inputs` has the initial model in pretraining/, and synthetic data in shapes/.
    """
    # `start` is the config key of the initial checkpoint.
    paths = f"start={inputs / 'pretraining'}", f"data.train={inputs / 'shapes/train.jsonl'}"
    return build_arguments("ovdr:tiny", workdir, *paths, "steps=6", "log_every=1", *overrides)


def run_main(*arguments):
    """Runs the trainer in this process, asserts that it succeeds, and returns its stdout."""
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert main(list(map(str, arguments))) == 0
    return stdout.getvalue()


def run_main_subprocess(*arguments, **environment):
    """Runs the trainer with additional `environment` variables, asserts success, and returns its stdout."""
    command = [*MAIN_COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def start_two_processes(arguments):
    """Starts a distributed run on the loopback interface, and returns its two `Popen` objects."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster_options = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--processes=2"]
    return [
        subprocess.Popen(
            [*MAIN_COMMAND, *arguments, *cluster_options, f"--process-id={process_id}"],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for process_id in (0, 1)
    ]


def wait_for_processes(processes):
    """Returns the stdout of each of `processes`, and the exit status of each."""
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
        return outputs, [process.returncode for process in processes]
    finally:
        for process in processes:
            process.kill()


def stop_two_processes_and_resume(arguments):
    """Stops a two-process run after its first step, resumes it in one process, and returns all losses."""
    processes = start_two_processes([*arguments, "--config.fsdp=2", "--config.checkpoint_every=1"])
    first_loss_line = next(line for line in processes[0].stdout if "loss" in line)
    processes[1].terminate()
    (remaining_stdout, _), statuses = wait_for_processes(processes)
    assert statuses == [143, 143]
    resumed_losses = read_losses(run_main_subprocess(*arguments))
    assert resumed_losses
    return read_losses(first_loss_line + remaining_stdout) + resumed_losses


def interrupt_after_checkpoint():
    """Returns a context manager in which saving a checkpoint is followed by a KeyboardInterrupt."""
    original_save = CheckpointStore.save

    def save_and_interrupt(*arguments):
        original_save(*arguments)
        raise KeyboardInterrupt

    return mock.patch.object(CheckpointStore, "save", save_and_interrupt)


@contextlib.contextmanager
def disable_encoder_downloads():
    """Makes any download of an image or text encoder fail."""
    with (
        mock.patch("ovsgg_jax.weights.dual_encoder_loading.download_hub_file", None),
        mock.patch("ovsgg_jax.weights.conversion_cache.download_hub_file", None),
    ):
        yield


def write_shapes(directory, **scene_counts):
    """Generates the given number of synthetic scenes for each split, and returns the files by split name."""
    with mock.patch.dict(shapes.SPLIT_SIZES, scene_counts):
        return {split_name: shapes.shapes_file(directory, split_name) for split_name in scene_counts}


def read_metrics(workdir):
    return json.loads((workdir / "metrics.json").read_text())


def read_losses(stdout):
    return [float(loss) for loss in re.findall(r"loss (\S+)", stdout)]


def have_equal_weights(first_params, second_params):
    return jax.tree.all(jax.tree.map(np.array_equal, first_params, second_params))
