"""Times prediction, training and the data tools against their baselines on JAX's default device, offline.

A workload's roofline time is its matmul FLOPs divided by the device's throughput on a large matmul.
"""

import argparse
import contextlib
import re
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks.speed import operations, prediction, tools, training
from benchmarks.speed.runner import BASELINE_MODES, BenchmarkRunner
from benchmarks.speed.table import HEADER, format_rows


def main() -> int:
    """Prints the selected benchmarks as a Markdown table, and returns 1 if any of them failed."""
    parser = _build_parser()
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        scratch_directory = arguments.scratch or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        runner = BenchmarkRunner(
            scratch_directory.resolve(), arguments.dtype, arguments.batch_size, arguments.baseline_modes
        )
        benchmarks = {
            name: run_benchmark
            for module in (prediction, training, operations, tools)
            for name, run_benchmark in module.list_benchmarks(runner)
            if any(re.search(pattern, name, re.IGNORECASE) for pattern in arguments.patterns or [""])
        }
        if not benchmarks:
            parser.error(f"no benchmark matches {arguments.patterns}; --list prints their names")
        if arguments.list:
            print(*benchmarks, sep="\n")
            return 0

        print(f"{runner.describe_device()}\n\n{HEADER}", flush=True)
        failure_count = 0
        for name, run_benchmark in benchmarks.items():
            try:
                print(*format_rows(name, run_benchmark()), sep="\n", flush=True)
            except Exception:  # If one benchmark runs out of memory, the others still run.
                print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
                failure_count += 1
        return int(failure_count > 0)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="PATTERN",
        help="run only the benchmarks that match one of these regexes",
    )
    parser.add_argument("--list", action="store_true", help="print the benchmark names and exit")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="compute dtype of ovsgg_jax (default: float32 on a CPU, bfloat16 on an accelerator)",
    )
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help="training batch size (default: 1 on a CPU, otherwise 4)"
    )
    parser.add_argument(
        "--peers",
        dest="baseline_modes",
        nargs="*",
        choices=BASELINE_MODES,
        help="execution modes of the PyTorch baselines (default: eager on a CPU, all on a GPU)",
    )
    parser.add_argument(
        "--scratch", type=Path, metavar="DIR", help="directory that caches the generated models between runs"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
