"""Runs the `ovsgg` command in the test process."""

from typing import NamedTuple

from ovsgg_jax.cli import main


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_cli(capsys, *arguments):
    """Runs `ovsgg` with `arguments`, and returns its exit status and the output that `capsys` captured."""
    status = main(list(map(str, arguments)))
    return CommandResult(status, *capsys.readouterr())
