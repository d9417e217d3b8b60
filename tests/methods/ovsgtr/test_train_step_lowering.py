"""The full-size train step, lowered for accelerators that need not be present."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_scale_benchmark(options):
    command = [sys.executable, "-m", "benchmarks.scale", *options.split()]
    return subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("size", ["swint", "swinb"])
def test_train_step_lowers_for_64_devices_without_host_callback(size, platform):
    custom_calls = run_scale_benchmark(f"--size={size} --devices=64 --fsdp=8 --lower-for {platform}")
    assert custom_calls.startswith(f"{platform}:")
    assert "callback" not in custom_calls


def test_bfloat16_dtype_covers_over_95_percent_of_matmul_flops():
    # `--products` reports the matmul FLOPs by dtype, and `--recompute` enables gradient checkpointing.
    stdout = run_scale_benchmark("--products --dtype=bfloat16 --recompute --devices=1")
    percentages = re.findall(r"([\d.]+)% in bfloat16", stdout)
    assert [float(percentage) > 95 for percentage in percentages] == [True, True]
