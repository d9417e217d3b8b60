"""After an interruption, rerunning the command gives the result of an uninterrupted run.

The default tests train the layout scorer, which compiles fastest. The slow ones train OvSGTR.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from ovsgg_jax.main import main
from ovsgg_jax.weights.hub import resolve_model
from tests.training.runs import (
    MAIN_COMMAND,
    build_arguments,
    build_short_run_arguments,
    have_equal_weights,
    read_losses,
    run_main,
    run_main_subprocess,
)


class ReferenceRun(NamedTuple):
    """An uninterrupted run of six steps, with checkpoints at steps 3 and 6."""

    workdir: Path
    arguments: list[str]
    losses: list[float]

    def build_arguments(self, workdir, *overrides):
        """Returns the run's command line for another `workdir`. The last value of an option applies."""
        return [*self.arguments, f"--workdir={workdir}", *(f"--config.{override}" for override in overrides)]

    def copy_checkpoints(self, workdir):
        """Copies the run to `workdir` as it was just after saving its last checkpoint."""
        shutil.copytree(
            self.workdir, workdir, ignore=shutil.ignore_patterns("model", "best.json"), dirs_exist_ok=True
        )


@pytest.fixture(scope="module")
def layout_run(small_train_file, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("layout_run")
    overrides = (
        f"data.train={small_train_file}",
        "steps=6",
        "batch_size=16",
        "log_every=1",
        "checkpoint_every=3",
    )
    arguments = build_arguments("layout:tiny", workdir, *overrides)
    return ReferenceRun(workdir, arguments, read_losses(run_main(*arguments)))


@pytest.fixture(scope="module")
def ovsgtr_run(tiny_workdir, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("ovsgtr_run")
    arguments = build_short_run_arguments(tiny_workdir, workdir, "checkpoint_every=3")
    return ReferenceRun(workdir, arguments, read_losses(run_main_subprocess(*arguments)))


def assert_equal_models(actual_workdir, expected_workdir):
    assert have_equal_weights(resolve_model(actual_workdir).params, resolve_model(expected_workdir).params)


def test_resume_saves_missing_model_without_training(layout_run, tmp_path):
    layout_run.copy_checkpoints(tmp_path)
    assert not read_losses(run_main(*layout_run.build_arguments(tmp_path)))
    assert_equal_models(tmp_path, layout_run.workdir)


@pytest.mark.parametrize("corruption", ["flipped bit", "truncation"])
def test_resume_falls_back_from_corrupt_checkpoint(layout_run, tmp_path, corruption):
    layout_run.copy_checkpoints(tmp_path)
    files = (path for path in (tmp_path / "checkpoints/steps/6").rglob("*") if path.is_file())
    largest_file = max(files, key=lambda path: path.stat().st_size)
    content = bytearray(largest_file.read_bytes())
    content[len(content) // 2] ^= 1
    largest_file.write_bytes(content[:100] if corruption == "truncation" else content)
    stdout = run_main(*layout_run.build_arguments(tmp_path))
    assert "step 6 is corrupt" in stdout
    assert read_losses(stdout) == layout_run.losses[3:]
    assert (tmp_path / "checkpoints/damaged-6-1").is_dir()  # the corrupt checkpoint of step 6
    assert_equal_models(tmp_path, layout_run.workdir)


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [("seed=1", "seed was 0 and is now 1"), ("steps=4", "already at step 6")],
)
def test_resume_rejects_changed_config(layout_run, tmp_path, capsys, override, expected_message):
    layout_run.copy_checkpoints(tmp_path)
    assert main(layout_run.build_arguments(tmp_path, override)) == 2
    assert expected_message in capsys.readouterr().err
    assert (tmp_path / "config.json").read_text() == (layout_run.workdir / "config.json").read_text()


def test_resume_does_not_overwrite_model_without_checkpoints(layout_run, tmp_path, capsys):
    workdir = shutil.copytree(
        layout_run.workdir, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints")
    )
    assert main(layout_run.build_arguments(workdir)) == 2
    assert "no checkpoints to resume from" in capsys.readouterr().err


@pytest.mark.slow
def test_resume_succeeds_after_failed_checkpoint_write(ovsgtr_run, tmp_path, capsys):
    ovsgtr_run.copy_checkpoints(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints/steps/6")
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, original_limits[1]))  # Simulates a full disk.
    try:
        status = main(ovsgtr_run.build_arguments(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert status == 2
    assert "cannot write a checkpoint" in capsys.readouterr().err
    run_main(*ovsgtr_run.build_arguments(tmp_path))
    assert_equal_models(tmp_path, ovsgtr_run.workdir)


@pytest.mark.slow
def test_sigterm_saves_checkpoint_and_exits(ovsgtr_run, tmp_path):
    arguments = ovsgtr_run.build_arguments(tmp_path, "checkpoint_every=1")
    with subprocess.Popen([*MAIN_COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        first_loss_line = next(line for line in process.stdout if "loss" in line)
        process.terminate()
        losses_before_signal = read_losses(first_loss_line + process.stdout.read())
    assert process.returncode == 143
    assert losses_before_signal + read_losses(run_main_subprocess(*arguments)) == ovsgtr_run.losses
    assert_equal_models(tmp_path, ovsgtr_run.workdir)


@pytest.mark.slow
def test_resume_after_twenty_sigkills_matches_uninterrupted_run(tiny_workdir, tmp_path):
    splits = [f"data.{name}={tiny_workdir / 'shapes/validation.jsonl'}" for name in ("validation", "test")]
    overrides = *splits, "steps=120", "checkpoint_every=2", "validate_every=10"
    reference_workdir, killed_workdir, rng = tmp_path / "reference", tmp_path / "killed", random.Random(0)
    run_main_subprocess(*build_short_run_arguments(tiny_workdir, reference_workdir, *overrides))
    arguments = build_short_run_arguments(tiny_workdir, killed_workdir, *overrides)

    def is_saving():
        return any(killed_workdir.glob("checkpoints/steps/*orbax-checkpoint-tmp*"))

    interrupted_save_count = 0
    for attempt in range(20):
        with subprocess.Popen([*MAIN_COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
            # The first three signals arrive during setup, and the others during training and saving.
            next(line for line in process.stdout if ("Training on" if attempt < 3 else "loss") in line)
            if attempt % 3 == 2:  # On a slow machine, a random delay would rarely end during a save.
                while not is_saving() and process.poll() is None:
                    time.sleep(0.001)
            else:
                time.sleep(rng.uniform(0, 0.5))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        interrupted_save_count += is_saving()
    run_main_subprocess(*arguments)

    assert interrupted_save_count >= 3
    assert_equal_models(killed_workdir, reference_workdir)
    for name in ("metrics.json", "best.json", "checkpoints/steps/120/checks/metadata"):
        assert (killed_workdir / name).read_text() == (reference_workdir / name).read_text()
