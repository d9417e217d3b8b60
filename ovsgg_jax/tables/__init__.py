"""Reproduce a table of OvSGTR or DPA-SGG, and print the reproduced and the published results.

All inputs are validated before the first run. Repeating a command resumes it, and tables share finished runs.
"""

import argparse
import sys
from collections.abc import Sequence

from ovsgg_jax.errors import InputError, run_command
from ovsgg_jax.tables import dpa, ovsgtr
from ovsgg_jax.tables.table import INPUTS
from ovsgg_jax.training.runtime import add_process_arguments, initialize_runtime

TABLES = ovsgtr.TABLES | dpa.TABLES
_TITLES = {name: table.title for name, table in TABLES.items()} | {
    "statistics": "OvSGTR's counts of images, classes and parameters"
}
_PROGRAM_NAME = "ovsgg_jax.tables"
_STUDY_OPTIONS = ("config", "layout", "seeds")
# The layout branch predicts relations from class names and boxes. By default, an ablation study trains it
# without the pretrained model's additional graphs (`data.extra`) and text-only triplets (`data.wording`).
_STUDY_LAYOUT_OVERRIDES = ("--config.data.extra=", "--config.data.wording=")
_EPILOG = """\
--config.KEY=VALUE overrides a config key in all runs, unless a table row sets that key. For example,
--config.microbatches=4 saves memory, and --config.protocol=standard removes OvSGTR's data leaks.
See docs/guides/reproducing.md."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with the arguments `argv` (default: `sys.argv[1:]`), and returns the exit status."""
    argv, parser = list(sys.argv[1:] if argv is None else argv), _build_parser()
    # TABLE is not an argparse positional, which would consume the value in `--config.steps 4`.
    table_name = argv.pop(0) if argv and not argv[0].startswith("-") else None
    arguments, overrides = parser.parse_known_args(argv)
    used_options = [key for key, value in vars(arguments).items() if value != parser.get_default(key)]
    if table_name is None:
        if table_options := [key for key in used_options if key not in (*_STUDY_OPTIONS, "workdir")]:
            parser.error(f"--{table_options[0].replace('_', '-')} requires a TABLE as the first argument")
        return run_command(lambda: _run_study(arguments, overrides), _PROGRAM_NAME)
    if table_name not in _TITLES:
        parser.error(f"unknown table {table_name!r}; choose from {', '.join(_TITLES)}")
    if study_options := [key for key in used_options if key in _STUDY_OPTIONS]:
        parser.error(f"--{study_options[0]} cannot be used with a TABLE")
    return run_command(lambda: _run_table(table_name, arguments, overrides), _PROGRAM_NAME)


def _build_parser() -> argparse.ArgumentParser:
    table_list = "".join(f"\n  {name:16}{title}" for name, title in _TITLES.items())
    parser = argparse.ArgumentParser(
        prog=f"python -m {_PROGRAM_NAME}",
        usage="%(prog)s TABLE [OPTIONS] [--config.KEY=VALUE ...]\n       %(prog)s --config=dpa[:PRESET] ...",
        description=f"{__doc__}\nTABLE is one of:{table_list}",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--workdir", metavar="DIR", help="parent directory of the runs (default with a TABLE: runs/tables)"
    )
    parser.add_argument("--rows", metavar="TEXT", help="only rows whose label contains TEXT, such as Swin-T")
    parser.add_argument(
        "--released", action="store_true", help="evaluate the authors' checkpoints instead of training"
    )
    parser.add_argument(
        "--use",
        action="append",
        default=[],
        metavar="RUN=MODEL",
        help="use MODEL instead of training RUN, as in pretrain-swinb=ovsgtr-pretrain-swinb",
    )
    parser.add_argument(
        "--tiny", action="store_true", help="smoke test on synthetic shapes; the results are meaningless"
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--list", action="store_true", help="only print the trainer commands, in order")
    modes.add_argument("--show", action="store_true", help="only print the table, with the results so far")

    inputs = parser.add_argument_group("inputs (each table requires only those that it uses)")
    for name, spec in INPUTS.items():
        inputs.add_argument(
            f"--{name}", metavar="PATH", help=f"{spec.description} (default: {spec.default_path})"
        )
    add_process_arguments(parser)

    study = parser.add_argument_group(
        "without a TABLE: an ablation study of DPA-SGG on your own data (see docs/guides/dpa.md)",
        "Baselines, components, the local branch's weight λ, and a layout branch (class names and boxes, no "
        "pixels) trained on the same base predicates.\n"
        "--config.KEY=VALUE overrides a key of DPA-SGG, and --layout.KEY=VALUE one of the layout branch.\n"
        "The default workdir is runs/CONFIG-PRESET-tables.",
    )
    study.add_argument(
        "--config",
        default="dpa",
        metavar="FILE[:PRESET]",
        help="DPA-SGG config, such as dpa:tiny (default: dpa)",
    )
    study.add_argument(
        "--layout",
        default="layout",
        metavar="FILE[:PRESET]",
        help="layout config, such as layout:tiny (default: layout)",
    )
    study.add_argument(
        "--seeds",
        type=int,
        default=1,
        metavar="N",
        help="number of seeds to train; 0 evaluates only the baselines (default: 1)",
    )
    return parser


def _run_table(table_name: str, arguments: argparse.Namespace, overrides: Sequence[str]) -> int:
    # Imported here, so that --help does not import JAX.
    from ovsgg_jax.tables.command import (
        run_statistics,
        run_table,
    )

    with initialize_runtime(arguments):
        if table_name in TABLES:
            return run_table(TABLES[table_name], arguments, overrides)
        return run_statistics(arguments, overrides)


def _run_study(arguments: argparse.Namespace, overrides: Sequence[str]) -> int:
    from ovsgg_jax.compilation import configure_compilation
    from ovsgg_jax.tables.study import run_study
    from ovsgg_jax.training.config_flags import load_config

    if arguments.seeds < 0:
        raise InputError(f"--seeds is {arguments.seeds}, and must be at least 0")
    config = load_config(arguments.config, [flag for flag in overrides if not flag.startswith("--layout.")])
    layout_overrides = [
        flag.replace("--layout.", "--config.", 1) for flag in overrides if flag.startswith("--layout.")
    ]
    layout_config = load_config(arguments.layout, [*_STUDY_LAYOUT_OVERRIDES, *layout_overrides])
    configure_compilation()
    return run_study(
        config, layout_config, arguments.seeds, arguments.workdir or f"runs/{config.name}-tables"
    )
