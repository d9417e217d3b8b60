"""Copy this package to every worker of a TPU VM, install it, and train there in the background."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from .commands import Command, LauncherArgumentParser
from .sources import PYTHON_VERSION, find_source_tree

_ARCHIVE_NAME = "ovsgg-source.tar.gz"
# A training run holds the lock until it exits. gcloud may retry a command after a dropped connection,
# so each script is idempotent.
_SCRIPT_PREAMBLE = """\
set -e
mkdir -p ~/ovsgg-launch
cd ~/ovsgg-launch
exec 9>lock
"""
_INSTALL_SCRIPT = f"""\
flock -n 9 || {{ echo "$(hostname) is busy with a training run: see --status and --stop" >&2; exit 1; }}
rm -rf code pid
mkdir code
tar -xzf ~/{_ARCHIVE_NAME} -C code
test -x tools/bin/uv || python3 -m pip install --quiet --target tools uv
test -x venv/bin/python{PYTHON_VERSION} || tools/bin/uv venv --clear --python={PYTHON_VERSION} venv
tools/bin/uv pip install --quiet --python=venv/bin/python --torch-backend=cpu \\
  --editable './code[cloud,convert,tpu]'
"""
_START_SCRIPT = """\
flock -n 9 || {{ echo "$(hostname): already running"; exit 0; }}
cd code
setsid nohup sh -c '
  PYTHONUNBUFFERED=1 "$@" 9>&- &
  echo $! >../pid
  wait $!
  echo "The trainer exited with status $?"
  rm ../pid
' sh {trainer_command} >>../log 2>&1 </dev/null &
echo "$(hostname): started"
"""
_STATUS_SCRIPT = """\
if flock -n 9; then state="not running"; else state=running; fi
exec 9>&-
printf '%s: %s\\n%s\\n' "$(hostname)" "$state" "$(tail -n 20 log 2>/dev/null)"
"""
_STOP_SCRIPT = """\
if flock -n 9; then echo "$(hostname): not running"; exit 0; fi
if test -s pid; then kill -s TERM "$(cat pid)" || true; fi
flock -w 600 9 || { echo "$(hostname): still running after 10 minutes" >&2; exit 1; }
echo "$(hostname): stopped"
"""


def build_commands(options: argparse.Namespace, temporary_directory: Path) -> list[Command]:
    """Builds the commands for the parsed `options`. They archive the sources in `temporary_directory`."""

    def build_gcloud_command(*arguments: str) -> Command:
        flags = [f"--zone={options.zone}", "--worker=all", *options.tool_arguments]
        return Command(["gcloud", "compute", "tpus", "tpu-vm", *arguments, *flags])

    def build_ssh_command(script: str) -> Command:
        return build_gcloud_command("ssh", options.tpu, f"--command={_SCRIPT_PREAMBLE}{script}")

    if options.status or options.stop:
        return [build_ssh_command(_STOP_SCRIPT if options.stop else _STATUS_SCRIPT)]
    archive, source_directory = str(temporary_directory / _ARCHIVE_NAME), temporary_directory / "source"
    trainer_command = ["../venv/bin/python", *options.program, *options.program_arguments, "--distributed"]
    return [
        *find_source_tree(options.config).build_copy_commands(source_directory),
        Command(["tar", "-czf", archive, "--exclude=__pycache__", "-C", str(source_directory), "."]),
        build_gcloud_command("scp", archive, f"{options.tpu}:{_ARCHIVE_NAME}"),
        # Separate commands, so that no worker starts training before all have installed.
        build_ssh_command(_INSTALL_SCRIPT),
        build_ssh_command(_START_SCRIPT.format(trainer_command=shlex.join(trainer_command))),
    ]


def _build_parser() -> LauncherArgumentParser:
    parser = LauncherArgumentParser("tpu_vm", __doc__, tool="gcloud")
    parser.add_argument("--tpu", required=True, metavar="[USER@]NAME", help="an existing TPU VM or pod slice")
    parser.add_argument("--zone", required=True, help="the TPU's zone, such as us-east5-b")
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument(
        "--status", action="store_true", help="only print each worker's state and the end of its log"
    )
    actions.add_argument(
        "--stop", action="store_true", help="only make the run save a checkpoint, and wait for it to exit"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the launcher with the arguments `argv` (default: `sys.argv[1:]`), and returns the exit status."""
    parser = _build_parser()
    options = parser.parse_options(argv)
    if not (options.status or options.stop):
        parser.validate_program_arguments(options, remote=True)
    return parser.build_and_run_commands(build_commands, options)


if __name__ == "__main__":
    sys.exit(main())
