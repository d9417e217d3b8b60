"""Code shared by the launchers: the argument parser, and commands that can be printed or executed."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

TRAINER_PROGRAM = ("-m", "ovsgg_jax.main")
_TABLES_PROGRAM = ("-m", "ovsgg_jax.tables")  # runs the experiments of a paper's results table
_DISTRIBUTED_FLAGS = ("--distributed", "--coordinator", "--processes", "--process-id")


@dataclass(frozen=True)
class Command:
    """A program invocation. `str(command)` is the equivalent shell text.

    Attributes:
        arguments: The executable, followed by its arguments.
        environment: Variables to add to the launcher's environment.
        stdin: Text for the standard input, ending in a newline.
    """

    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    stdin: str | None = None

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        line = " ".join([*assignments, shlex.join(self.arguments)])
        if self.stdin is None:
            return line
        delimiter = "END"
        while delimiter in self.stdin.splitlines():
            delimiter += "_"
        return f"{line} <<'{delimiter}'\n{self.stdin}{delimiter}"


class LauncherArgumentParser(argparse.ArgumentParser):
    """Parses `[OPTIONS] -- TRAINER_ARGUMENTS`.

    Args:
        name: The launcher's module name within `launch`.
        description: The text for `--help`.
        tool: The cluster command that receives unrecognized options. If None, they are errors.
    """

    def __init__(self, name: str, description: str | None, tool: str | None = None) -> None:
        super().__init__(
            prog=f"python -m {__package__}.{name}",
            usage="%(prog)s [OPTIONS] -- --config=FILE[:PRESET] [TRAINER_ARGUMENTS]\n"
            "       %(prog)s [OPTIONS] -- tables TABLE [TABLE_ARGUMENTS]",
            description=description,
            epilog=(f"Other options before -- are passed to {tool}. " if tool else "")
            + "See docs/guides/launching.md.",
            allow_abbrev=False,
        )
        self.tool = tool
        self.add_argument("--dry-run", action="store_true", help="print the commands without running them")

    def add_grace_argument(self) -> None:
        """Adds `--grace`, the time between the stop signal and SIGKILL."""
        self.add_argument(
            "--grace",
            type=parse_positive_int,
            default=300,
            metavar="SECONDS",
            help="time to save a checkpoint after a stop signal (default: 300)",
        )

    def parse_options(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """Parses the command line.

        Args:
            argv: The arguments, or None for `sys.argv[1:]`.

        Returns:
            The launcher's options, and four more attributes: `program` (the interpreter arguments that
            select `ovsgg_jax.main` or `ovsgg_jax.tables`), `program_arguments`, `tool_arguments`, and
            `config` (the trainer's `--config`, or "").
        """
        arguments = list(sys.argv[1:] if argv is None else argv)
        separator_index = arguments.index("--") if "--" in arguments else len(arguments)
        options, tool_arguments = self.parse_known_args(arguments[:separator_index])
        for argument in tool_arguments:
            if argument.partition("=")[0].partition(".")[0] in ("--config", "--workdir", "--mode"):
                self.error(f"{argument} is a trainer argument: put it after --")
        if tool_arguments and not self.tool:
            self.error(f"unrecognized arguments: {shlex.join(tool_arguments)}")
        options.tool_arguments = tool_arguments
        options.program, options.program_arguments = TRAINER_PROGRAM, arguments[separator_index + 1 :]
        if options.program_arguments[:1] == ["tables"]:
            options.program, options.program_arguments = _TABLES_PROGRAM, options.program_arguments[1:]
        options.config = _get_flag_value(options.program_arguments, "--config")
        return options

    def validate_program_arguments(self, options: argparse.Namespace, *, remote: bool = False) -> None:
        """Exits on errors that would otherwise be reported only after the machines are allocated.

        Args:
            options: The result of `parse_options`.
            remote: Whether the hosts are ephemeral, and therefore need a shared, persistent `--workdir`.
        """
        arguments = options.program_arguments
        if options.program == _TABLES_PROGRAM and (not arguments or arguments[0].startswith("-")):
            self.error("TABLE must be the first argument after `tables`, as in: -- tables ovsgtr-4")
        if options.program == TRAINER_PROGRAM and not options.config:
            self.error("--config is missing: pass trainer arguments after --, as in: -- --config=ovdr:tiny")
        for argument in arguments:
            if (flag := argument.partition("=")[0]) in _DISTRIBUTED_FLAGS:
                self.error(f"the launcher sets the multi-process flags: remove {flag} after --")
        workdir = _get_flag_value(arguments, "--workdir")
        if remote and not workdir.startswith(("gs://", "/")):
            self.error(
                f"--workdir={workdir} must be persistent and shared by all hosts: "
                "pass gs://BUCKET/RUN or an absolute path on a shared file system"
            )

    def build_and_run_commands(
        self,
        build_commands: Callable[[argparse.Namespace, Path], Iterable[Command]],
        options: argparse.Namespace,
    ) -> int:
        """Runs commands that need temporary files, and returns the exit status.

        Args:
            build_commands: Receives `options` and a temporary directory. Its ValueError is a usage error.
            options: The result of `parse_options`.
        """
        with tempfile.TemporaryDirectory(prefix="ovsgg-") as temporary_directory:
            try:
                commands = build_commands(options, Path(temporary_directory))
            except ValueError as error:
                self.error(str(error))
            return run_sequentially(commands, dry_run=options.dry_run)


def parse_positive_int(text: str) -> int:
    """Parses `text` as an integer of at least 1; an argparse `type`."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def get_exit_status(returncode: int) -> int:
    """Converts a subprocess `returncode` to a shell exit status: 128 + N after signal N."""
    return returncode if returncode >= 0 else 128 - returncode


def report_spawn_error(error: OSError) -> int:
    """Prints the `error` from starting a program, and returns the shell's exit status for it, 127."""
    print(f"launch: cannot run {error.filename}: {error.strerror}", file=sys.stderr)
    return 127


def run_sequentially(commands: Iterable[Command], *, dry_run: bool) -> int:
    """Runs commands in order until one fails.

    Args:
        commands: The commands to run.
        dry_run: Whether to print the commands instead.

    Returns:
        The exit status of the command that failed, or 0.
    """
    for command in commands:
        if dry_run:
            print(command)
            continue
        environment = {**os.environ, **command.environment}
        try:
            process = subprocess.run(command.arguments, env=environment, input=command.stdin, text=True)
        except OSError as error:
            return report_spawn_error(error)
        except KeyboardInterrupt:
            return 130
        if status := get_exit_status(process.returncode):
            print(f"launch: {command.arguments[0]} failed with status {status}", file=sys.stderr)
            return status
    return 0


def _get_flag_value(arguments: Sequence[str], flag: str) -> str:
    """Returns the last value of `flag` in `arguments`, or "" if the flag is absent."""
    value = ""
    for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=False):
        if argument == flag:
            value = next_argument
        elif argument.startswith(f"{flag}="):
            value = argument.partition("=")[2]
    return value
