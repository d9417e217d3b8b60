import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from benchmarks.speed import training
from benchmarks.speed.table import BenchmarkResult, format_rows
from benchmarks.speed.timing import Timing, resolve_function
from benchmarks.speed.workloads.roofline import count_flops, count_ovsgtr_flops

REPOSITORY_ROOT = Path(__file__).parents[2]


def run_benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True).stdout


def test_count_flops_includes_every_loop_iteration():
    def apply_layers(layers, x, image, kernel):
        x, _ = jax.lax.scan(lambda x, layer: (jax.jit(jnp.matmul)(x, layer), None), x, layers)
        return x, jax.lax.conv(image, kernel, (1, 1), "VALID")

    shapes = [(3, 5, 5), (7, 5), (1, 2, 6, 6), (4, 2, 3, 3)]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    assert count_flops(apply_layers, *arrays) == 3 * 2 * 7 * 5 * 5 + 2 * (4 * 4 * 4) * (2 * 3 * 3)


@pytest.mark.slow
def test_count_ovsgtr_flops_matches_swin_paper():
    backbone_flops, _, _ = count_ovsgtr_flops("swint", (448, 448), (5, 0))
    # The paper counts multiply-adds at 224x224.
    assert backbone_flops / 4 / 2e9 == pytest.approx(4.5, abs=0.05)


def test_format_rows_returns_one_row_per_baseline():
    baselines = {"eager": Timing(10, 0, 2), "compiled": Timing(0.125, 0, 3)}
    assert format_rows("workload", BenchmarkResult(Timing(0.5, 0, 1), baselines, 0.0123)) == [
        "| workload | 500 ms | 1.00 | 12.3 ms | eager | 10.0 s | 2.00 | 20.0 |",
        "|  |  |  |  | compiled | 125 ms | 3.00 | 0.25 |",
    ]


def test_training_benchmarks_cover_every_config():
    config_names = {path.stem for path in (REPOSITORY_ROOT / "configs").glob("[a-z]*.py")}
    benchmark_names = "\n".join(name for name, _ in training.list_benchmarks(SimpleNamespace(batch_size=1)))
    assert set(re.findall(r"^Step of (\w+)", benchmark_names, re.MULTILINE)) == config_names


@pytest.mark.slow
def test_resolve_function_finds_every_referenced_workload():
    source = "".join(path.read_text() for path in (REPOSITORY_ROOT / "benchmarks/speed").glob("*.py"))
    references = set(re.findall(r'"(\w+:[a-z]+_\w+)"', source))
    assert references
    assert all(callable(resolve_function(reference)) for reference in references)


@pytest.mark.slow
def test_command_lists_benchmarks_matching_documented_patterns():
    patterns = "Swin-T, Python, 600x1000, 150", "Step of ovdr", "Default model, Python, 480x640, 150"
    patterns += ("Layout scorer, Python, 480x640, 150",)
    stdout = run_benchmarks("--list", *patterns)
    assert all(pattern in stdout for pattern in patterns)


@pytest.mark.slow
def test_command_times_matching_benchmark():
    *_, header, _, row = run_benchmarks("30 x 900, uniform").splitlines()
    cells = dict(zip(header.split(" | "), row.split(" | "), strict=True))
    assert cells["Baseline"] == "SciPy"
    assert float(cells["Speedup |"].strip(" |")) > 0
