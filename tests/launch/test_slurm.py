import os
import signal

import pytest

from launch.slurm import parse_time_limit
from tests.launch.fake_tools import EXPECTED_DISTRIBUTED_ARGUMENTS, SPECIAL_ARGUMENTS

JOB_OPTIONS = ("--nodes=2", "--gpus-per-node=4", "--time=1:00:00", "--python=python")


@pytest.fixture(autouse=True)
def slurm_tools(cluster):
    cluster.add_program(
        "sbatch", 'cd "$CLUSTER_ROOT"; cat >job; echo $$ >shell_pid; SLURM_JOB_ID=7 exec bash job'
    )
    cluster.add_program("srun", 'while [[ $1 == --* ]]; do shift; done; echo $$ >step_pid; exec "$@"')
    cluster.add_program("scancel", 'kill -s "${1#--signal=}" "$(cat step_pid)"')
    cluster.add_program("scontrol")


def start_training(cluster, **env):
    launcher = cluster.start_launcher(
        "slurm", *JOB_OPTIONS, "--", *SPECIAL_ARGUMENTS, FAKE_TRAINER_MODES="train", **env
    )
    cluster.wait_for_trainer()
    return launcher, int((cluster.directory / "shell_pid").read_text())


@pytest.mark.parametrize("via_dry_run", [False, True])
def test_launcher_passes_arguments_verbatim(cluster, via_dry_run):
    cluster.launch_job(
        "slurm",
        *JOB_OPTIONS,
        "--partition",
        "a b",
        "--gpu-type=h100",
        "--",
        *SPECIAL_ARGUMENTS,
        via_dry_run=via_dry_run,
    )
    assert cluster.wait_for_trainer()["arguments"] == EXPECTED_DISTRIBUTED_ARGUMENTS
    [sbatch] = cluster.get_calls("sbatch")
    assert {"--nodes=2", "--ntasks-per-node=4", "--gres=gpu:h100:4", "--signal=B:USR1@300"} < set(sbatch)
    assert sbatch[-2:] == ["--partition", "a b"]
    assert not cluster.get_calls("scontrol")


@pytest.mark.parametrize(("restart_count", "expected_calls"), [("49", [["requeue", "7"]]), ("50", [])])
def test_job_checkpoints_and_requeues_at_time_limit(cluster, restart_count, expected_calls):
    cluster.add_program("scontrol", "test -e checkpoint0 || touch too_early")
    launcher, shell_pid = start_training(cluster, SLURM_RESTART_COUNT=restart_count)
    os.kill(shell_pid, signal.SIGUSR1)
    launcher.communicate(timeout=20)
    assert launcher.returncode == 143
    assert cluster.has_checkpoint() and not (cluster.directory / "too_early").exists()
    assert cluster.get_calls("scontrol") == expected_calls


def test_canceled_job_checkpoints_without_requeue(cluster):
    launcher, shell_pid = start_training(cluster)
    os.kill(shell_pid, signal.SIGTERM)
    os.kill(shell_pid, signal.SIGUSR1)
    launcher.communicate(timeout=20)
    assert cluster.has_checkpoint() and not cluster.get_calls("scontrol")


@pytest.mark.parametrize("status", [1, 143])
def test_failed_job_is_not_requeued(cluster, status):
    assert (
        cluster.run_launcher(
            "slurm", *JOB_OPTIONS, "--", *SPECIAL_ARGUMENTS, FAKE_TRAINER_MODES=str(status)
        ).returncode
        == status
    )
    assert not cluster.get_calls("scontrol")


def test_parse_time_limit_accepts_all_formats():
    expected_seconds = {
        "2": 120,
        "2:03": 123,
        "1:02:03": 3723,
        "1-2": 93600,
        "0-2:03": 7380,
        "1-0:0:5": 86405,
    }
    assert {limit: parse_time_limit(limit) for limit in expected_seconds} == expected_seconds
