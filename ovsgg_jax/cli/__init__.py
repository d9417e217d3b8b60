"""The `ovsgg` command.

Each subcommand is a module that defines `add_arguments(parser)` and `run_subcommand(arguments) -> int`. Its
docstring is its help text. Put slow imports inside functions, so that they delay no other subcommand.
"""

import argparse
import gc
from collections.abc import Sequence

from ovsgg_jax.cli import augment, captions, convert, convert_graphs, demo, evaluate, export, predict, prepare
from ovsgg_jax.errors import run_command

COMMANDS = (predict, evaluate, convert, convert_graphs, prepare, captions, augment, export, demo)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand.

    Args:
        argv: The command-line arguments without the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 if some inputs were skipped, and 2 for invalid arguments or input.
    """
    parser = argparse.ArgumentParser(prog="ovsgg", description="Open-vocabulary scene graph generation.")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2].replace("_", "-")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run_subcommand=command.run_subcommand)
    arguments = parser.parse_args(argv)
    # Imports and tracing allocate many long-lived objects, which the garbage collector would scan repeatedly.
    gc.set_threshold(20_000)
    return run_command(lambda: arguments.run_subcommand(arguments), f"ovsgg {arguments.command}")
