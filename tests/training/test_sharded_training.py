"""With a fixed global batch size, results are the same on any number of devices and processes.

`tiny_workdir` is the directory of a finished run of a small OvSGTR. `model.recompute` is gradient
checkpointing.
"""

import numpy as np
import pytest

from tests.training.runs import (
    build_short_run_arguments,
    read_losses,
    read_metrics,
    run_main_subprocess,
    start_two_processes,
    stop_two_processes_and_resume,
    wait_for_processes,
)

pytestmark = pytest.mark.slow


def build_run_arguments(tiny_workdir, workdir, *overrides):
    # 49 test scenes cannot be divided equally among 2 or 8 devices.
    lines = (tiny_workdir / "shapes/test.jsonl").read_text().splitlines(keepends=True)
    test_file = tiny_workdir / "shapes/test_49.jsonl"
    test_file.write_text("".join(lines[:49]))
    splits = f"data.test={test_file}", f"data.validation={test_file}"
    return build_short_run_arguments(tiny_workdir, workdir, *splits, "evaluation.tasks=sgdet", *overrides)


@pytest.fixture(scope="module")
def single_device_results(tiny_workdir, tmp_path_factory):
    """The losses and the test metrics of the run on one device."""
    workdir = tmp_path_factory.mktemp("single_device")
    return read_losses(run_main_subprocess(*build_run_arguments(tiny_workdir, workdir))), read_metrics(
        workdir
    )


def assert_results_match(losses, workdir, expected_results):
    expected_losses, expected_metrics = expected_results
    np.testing.assert_allclose(losses, expected_losses, rtol=2e-4)
    assert read_metrics(workdir) == pytest.approx(expected_metrics, abs=1e-3)


@pytest.mark.parametrize(
    "overrides", [(), ("fsdp=4", "microbatches=2", "model.recompute=True")], ids=["data", "data x fsdp"]
)
def test_eight_devices_match_single_device(tiny_workdir, single_device_results, tmp_path, overrides):
    arguments = build_run_arguments(tiny_workdir, tmp_path, *overrides)
    losses = read_losses(run_main_subprocess(*arguments, JAX_NUM_CPU_DEVICES="8"))
    assert_results_match(losses, tmp_path, single_device_results)


def test_two_processes_match_single_device(tiny_workdir, single_device_results, tmp_path):
    processes = start_two_processes(build_run_arguments(tiny_workdir, tmp_path, "fsdp=2"))
    (primary_stdout, secondary_stdout), statuses = wait_for_processes(processes)
    assert statuses == [0, 0]
    assert not read_losses(secondary_stdout)
    assert_results_match(read_losses(primary_stdout), tmp_path, single_device_results)


def test_two_processes_stop_together_and_resume_as_one(tiny_workdir, single_device_results, tmp_path):
    losses = stop_two_processes_and_resume(build_run_arguments(tiny_workdir, tmp_path))
    assert_results_match(losses, tmp_path, single_device_results)
