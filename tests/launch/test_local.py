import os
import signal
import sys
from pathlib import Path

import pytest

from launch.commands import Command
from launch.local import plan as build_process_commands
from launch.local import run_together as run_concurrently
from tests.launch.fake_tools import SPECIAL_ARGUMENTS, wait_until

TWO_PROCESS_OPTIONS = ("--processes=2", "--python=python")
TRAINER_ARGUMENTS = ("--", "--config=ovdr:tiny")


def is_running(pid):
    try:
        os.kill(pid, 0)
        return not Path("/proc").exists() or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False


def wait_for_all_exits(cluster):
    wait_until(
        lambda: not any(is_running(pid) for rank in (0, 1) for pid in cluster.wait_for_trainer(rank)["pids"])
    )


def start_training(cluster, *options, trainer_modes="train train"):
    launcher = cluster.start_launcher(
        "local",
        *TWO_PROCESS_OPTIONS,
        *options,
        *TRAINER_ARGUMENTS,
        FAKE_TRAINER_MODES=trainer_modes,
        START_DATA_WORKER="1",
    )
    for rank in (0, 1):
        cluster.wait_for_trainer(rank)
    return launcher


@pytest.mark.parametrize("via_dry_run", [False, True])
def test_launcher_passes_arguments_and_process_id(cluster, via_dry_run):
    cluster.launch_job(
        "local", *TWO_PROCESS_OPTIONS, "--cpu-devices=3", "--", *SPECIAL_ARGUMENTS, via_dry_run=via_dry_run
    )
    address = cluster.wait_for_trainer()["arguments"][-5]
    assert address.startswith("127.0.0.1:")
    for rank in (0, 1):
        distributed_flags = ["--coordinator", address, "--processes", "2", "--process-id", str(rank)]
        assert cluster.wait_for_trainer(rank)["arguments"] == [
            "-m",
            "ovsgg_jax.main",
            *SPECIAL_ARGUMENTS,
            *distributed_flags,
        ]
        assert cluster.wait_for_trainer(rank)["env"]["JAX_NUM_CPU_DEVICES"] == "3"


def test_build_process_commands_assigns_visible_gpus(monkeypatch):
    def get_assigned_gpus():
        commands = build_process_commands([], 2, gpus=True)
        return [command.environment["CUDA_VISIBLE_DEVICES"] for command in commands]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert get_assigned_gpus() == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3,7")
    assert get_assigned_gpus() == ["5", "3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    with pytest.raises(ValueError, match="a GPU each"):
        get_assigned_gpus()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_stop_signal_checkpoints_all_processes(cluster, signal_number):
    if signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN:
        pytest.skip("running under nohup")
    launcher = start_training(cluster)
    os.killpg(launcher.pid, signal_number)  # A terminal signals the process group.
    launcher.communicate(timeout=20)
    assert launcher.returncode == 143
    assert cluster.has_checkpoint(0) and cluster.has_checkpoint(1)
    wait_for_all_exits(cluster)


def test_second_sigint_kills_processes(cluster):
    launcher = start_training(cluster, trainer_modes="hang hang")
    launcher.send_signal(signal.SIGINT)
    assert "again" in launcher.stderr.readline()
    launcher.send_signal(signal.SIGINT)
    launcher.communicate(timeout=20)
    assert launcher.returncode == 137
    wait_for_all_exits(cluster)


def test_grace_timeout_returns_137(cluster):
    launcher = start_training(cluster, "--grace=1", trainer_modes="train hang")
    launcher.terminate()
    launcher.communicate(timeout=20)
    assert launcher.returncode == 137
    wait_for_all_exits(cluster)


def test_failed_process_stops_others_and_sets_exit_status(cluster):
    result = cluster.run_launcher(
        "local",
        *TWO_PROCESS_OPTIONS,
        "--grace=1",
        *TRAINER_ARGUMENTS,
        FAKE_TRAINER_MODES="hang 3",
        START_DATA_WORKER="1",
    )
    assert result.returncode == 3
    assert "process 1 failed with status 3" in result.stderr


def test_killed_process_stops_others(cluster):
    launcher = start_training(cluster)
    os.kill(cluster.wait_for_trainer(1)["pids"][0], signal.SIGKILL)
    launcher.communicate(timeout=20)
    assert launcher.returncode == 137
    wait_for_all_exits(cluster)


def test_killed_launcher_leaves_no_orphans(cluster):
    launcher = start_training(cluster, trainer_modes="hang hang")
    launcher.kill()
    launcher.communicate(timeout=20)
    wait_for_all_exits(cluster)


def test_run_concurrently_accepts_env_output_and_timeout(tmp_path):
    program = (
        sys.executable,
        "-Sc",
        "import os, sys; os.write(1, (os.environ['A'] + sys.argv[-1]).encode())",
    )
    original_handler = signal.getsignal(signal.SIGINT)
    with (tmp_path / "log").open("a") as log:
        assert (
            run_concurrently(build_process_commands([], 2, program=program), env={"A": "p"}, output=log) == 0
        )
    assert (tmp_path / "log").read_text() in ("p0p1", "p1p0")
    assert signal.getsignal(signal.SIGINT) is original_handler
    with pytest.raises(TimeoutError):
        run_concurrently([Command(["sleep", "30"])], timeout=0.1)
