"""Tests the launcher for XPK, Google's tool that runs TPU workloads on Kubernetes."""

import pytest

from tests.launch.fake_tools import EXPECTED_DISTRIBUTED_ARGUMENTS, SPECIAL_ARGUMENTS

JOB_OPTIONS = ("--cluster=pods", "--workload=run-1", "--tpu-type=v6e-64")
FAKE_XPK = """
last=${*: -1}
eval "(${last#--command=}) &"
echo $! >"$CLUSTER_ROOT/subshell"
wait $!
"""


@pytest.fixture(autouse=True)
def fake_programs(cluster):
    cluster.add_program("docker")
    cluster.add_program("xpk", FAKE_XPK)


@pytest.mark.parametrize("via_dry_run", [False, True])
def test_launcher_passes_arguments_verbatim(cluster, via_dry_run):
    cluster.launch_job(
        "xpk",
        *JOB_OPTIONS,
        "--repository=registry.invalid/ovsgg",
        "--num-slices=2",
        "--",
        *SPECIAL_ARGUMENTS,
        via_dry_run=via_dry_run,
    )
    assert cluster.wait_for_trainer()["arguments"] == EXPECTED_DISTRIBUTED_ARGUMENTS
    # The trainer must have the PID of the subshell, to which XPK sends SIGTERM.
    assert cluster.wait_for_trainer()["pids"] == [int((cluster.directory / "subshell").read_text())]
    [build_call, (_, image)], [create_call] = cluster.get_calls("docker"), cluster.get_calls("xpk")
    assert f"--tag={image}" in build_call
    assert {f"--docker-image={image}", "--max-restarts=50", "--num-slices=2"} < set(create_call)
    command = create_call[-1]  # YAML parsing and Kubernetes variable expansion must not alter it.
    assert command.isascii() and command.isprintable() and "$(" not in command and "$$" not in command


def test_image_option_skips_build(cluster):
    cluster.launch_job("xpk", *JOB_OPTIONS, "--image=ready:1", "--", *SPECIAL_ARGUMENTS)
    assert not cluster.get_calls("docker")
    assert "--docker-image=ready:1" in cluster.get_calls("xpk")[0]


def test_failed_build_creates_no_workload(cluster):
    cluster.add_program("docker", "exit 4")
    assert (
        cluster.run_launcher("xpk", *JOB_OPTIONS, "--repository=ovsgg", "--", *SPECIAL_ARGUMENTS).returncode
        == 4
    )
    assert not cluster.get_calls("xpk")
