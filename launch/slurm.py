"""Submit a Slurm job with one task per GPU. At its time limit, it saves a checkpoint and requeues itself."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence

from .commands import Command, LauncherArgumentParser, parse_positive_int, run_sequentially

# Status 143 alone does not trigger a requeue: Slurm also terminates tasks after another task fails.
_BATCH_SCRIPT = """\
#!/bin/bash
time_limit_reached=
cancelled=
trap 'time_limit_reached=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'cancelled=1' TERM
{srun} &
step_pid=$!
# Poll, because wait can leave a trap pending when two signals arrive together.
while kill -0 "$step_pid" 2>/dev/null; do sleep 0.5; done
wait "$step_pid"
status=$?
if [[ $status != 0 && $time_limit_reached && ! $cancelled ]]; then
  if (( ${{SLURM_RESTART_COUNT:-0}} < {max_restarts} )); then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Not requeued: the job reached --max-restarts={max_restarts}. Submit it again to resume." >&2
  fi
fi
exit "$status"
"""
_MAX_GRACE_SECONDS = 65535  # the limit of `sbatch --signal`
_SIGNAL_TOLERANCE_SECONDS = 60  # Slurm may send the signal this much earlier than requested.


def build_command(options: argparse.Namespace) -> Command:
    """Builds the sbatch command for the parsed `options`. The batch script is its standard input."""
    cpus_flag = f"--cpus-per-task={options.cpus_per_task}"  # Some versions of srun do not inherit it.
    # When one task exits, the others may still be saving, so srun waits for the grace period.
    srun = ["srun", cpus_flag, "--kill-on-bad-exit=0", f"--wait={options.grace}"]
    srun += [options.python, *options.program, *options.program_arguments, "--distributed"]
    sbatch = [
        "sbatch",
        "--job-name=ovsgg",
        f"--nodes={options.nodes}",
        f"--ntasks-per-node={options.gpus_per_node}",
        # JAX selects the GPU with index SLURM_LOCALID, so all GPUs of a node must be visible to each task.
        f"--gres=gpu:{options.gpu_type + ':' if options.gpu_type else ''}{options.gpus_per_node}",
        cpus_flag,
        f"--time={options.time}",
        f"--signal=B:USR1@{options.grace}",
        "--requeue",
        "--open-mode=append",
        *options.tool_arguments,
    ]
    script = _BATCH_SCRIPT.format(srun=shlex.join(srun), max_restarts=options.max_restarts)
    return Command(sbatch, stdin=script)


def parse_time_limit(time_limit: str) -> int:
    """Converts `time_limit`, in any of Slurm's six formats, to seconds. Raises ValueError for other text."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time_limit)
    if not match:
        raise ValueError(f"--time={time_limit} is not MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS")
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(field * unit for field, unit in zip(fields, units, strict=False))


def _build_parser() -> LauncherArgumentParser:
    parser = LauncherArgumentParser("slurm", __doc__, tool="sbatch")
    parser.add_argument(
        "--nodes", type=parse_positive_int, default=1, metavar="N", help="number of nodes (default: 1)"
    )
    parser.add_argument(
        "--gpus-per-node",
        type=parse_positive_int,
        required=True,
        metavar="N",
        help="GPUs per node; each runs one process",
    )
    parser.add_argument("--gpu-type", metavar="NAME", help="GPU type, such as a100 (default: any)")
    parser.add_argument(
        "--cpus-per-task", type=parse_positive_int, default=8, metavar="N", help="CPUs per GPU (default: 8)"
    )
    parser.add_argument(
        "--time", required=True, metavar="LIMIT", help="time limit per allocation, such as 12:00:00"
    )
    parser.add_grace_argument()
    parser.add_argument(
        "--max-restarts", type=int, default=50, metavar="N", help="maximum number of requeues (default: 50)"
    )
    parser.add_argument(
        "--python",
        default=sys.executable,
        metavar="PATH",
        help="interpreter on the nodes (default: the launcher's)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the launcher with the arguments `argv` (default: `sys.argv[1:]`), and returns the exit status."""
    parser = _build_parser()
    options = parser.parse_options(argv)
    parser.validate_program_arguments(options)
    try:
        limit_seconds = parse_time_limit(options.time)
    except ValueError as error:
        parser.error(str(error))
    if options.grace > _MAX_GRACE_SECONDS:
        parser.error(f"--grace={options.grace} exceeds Slurm's maximum of {_MAX_GRACE_SECONDS} seconds")
    if 0 < limit_seconds <= options.grace + _SIGNAL_TOLERANCE_SECONDS:  # 0 means no limit.
        parser.error(
            f"--time={options.time} is {limit_seconds} s, which leaves no training time before "
            f"--grace={options.grace}"
        )
    for argument in options.tool_arguments:
        if argument.partition("=")[0] in ("--gpus-per-task", "--gpu-bind"):
            parser.error(f"{argument} would hide GPUs that JAX must see: use only --gpus-per-node")
    return run_sequentially([build_command(options)], dry_run=options.dry_run)


if __name__ == "__main__":
    sys.exit(main())
