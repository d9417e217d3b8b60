import os
import shutil
import signal
from contextlib import suppress

import pytest

from launch.sources import SOURCE_PATHS
from tests.launch.fake_tools import EXPECTED_DISTRIBUTED_ARGUMENTS, SPECIAL_ARGUMENTS

pytestmark = pytest.mark.skipif(not shutil.which("setsid"), reason="the worker's scripts are for Linux")

TPU_OPTIONS = ("--tpu=pod", "--zone=zone-a")
FAKE_GCLOUD = """
cd "$HOME"
if [[ $4 == scp ]]; then cp "$5" "${6#pod:}"; else bash -c "${6#--command=}"; fi
"""


@pytest.fixture(autouse=True)
def fake_programs(cluster):
    add_fake_tpu_programs(cluster)


def add_fake_tpu_programs(cluster):
    cluster.add_program("gcloud", FAKE_GCLOUD)
    cluster.add_program("python3", 'mkdir -p tools/bin; cp "$CLUSTER_ROOT/bin/uv" tools/bin')
    cluster.add_program(
        "uv", 'if [[ $1 == venv ]]; then mkdir -p venv/bin; cp "$CLUSTER_ROOT/bin/python" venv/bin; fi'
    )


@pytest.mark.parametrize("via_dry_run", [False, True])
def test_launcher_installs_sources_and_passes_arguments_verbatim(cluster, via_dry_run):
    cluster.launch_job(
        "tpu_vm", *TPU_OPTIONS, "--project=mine", "--", *SPECIAL_ARGUMENTS, via_dry_run=via_dry_run
    )
    assert cluster.wait_for_trainer()["arguments"] == EXPECTED_DISTRIBUTED_ARGUMENTS
    assert {path.name for path in (cluster.directory / "ovsgg-launch/code").iterdir()} == set(SOURCE_PATHS)
    venv_call, install_call = cluster.get_calls("uv")
    assert "--python=3.14" in venv_call and "./code[cloud,convert,tpu]" in install_call
    for call in cluster.get_calls("gcloud"):
        assert call[-3:] == ["--zone=zone-a", "--worker=all", "--project=mine"]


def test_run_continues_after_disconnect_starts_once_and_stops_on_request(cluster):
    launcher = cluster.start_launcher(
        "tpu_vm", *TPU_OPTIONS, "--", *SPECIAL_ARGUMENTS, FAKE_TRAINER_MODES="train"
    )
    launcher.communicate(timeout=20)
    cluster.wait_for_trainer()
    with suppress(ProcessLookupError):
        os.killpg(launcher.pid, signal.SIGKILL)  # Simulates a closed SSH connection.
    assert ": running" in cluster.run_launcher("tpu_vm", *TPU_OPTIONS, "--status").stdout

    second_launch = cluster.run_launcher("tpu_vm", *TPU_OPTIONS, "--", *SPECIAL_ARGUMENTS)
    assert second_launch.returncode == 1 and "busy" in second_launch.stderr
    assert len(cluster.get_calls("python")) == 1

    assert "stopped" in cluster.run_launcher("tpu_vm", *TPU_OPTIONS, "--stop").stdout
    assert cluster.has_checkpoint()
    status = cluster.run_launcher("tpu_vm", *TPU_OPTIONS, "--status").stdout
    assert "not running" in status and "status 143" in status


def test_failed_installation_does_not_start_trainer(cluster):
    cluster.add_program("uv", "exit 2")
    assert cluster.run_launcher("tpu_vm", *TPU_OPTIONS, "--", *SPECIAL_ARGUMENTS).returncode == 2
    assert [call[3] for call in cluster.get_calls("gcloud")] == ["scp", "ssh"]
