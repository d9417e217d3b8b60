"""Train a scene graph model and evaluate it. Running the same command again resumes the run."""

import argparse
import sys
from collections.abc import Sequence

from ovsgg_jax.errors import run_command
from ovsgg_jax.training.runtime import add_process_arguments, initialize_runtime


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `python -m ovsgg_jax.main` with the arguments `argv`, and returns the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    arguments, overrides = _build_parser().parse_known_args(argv)
    if arguments.print_config:
        return run_command(lambda: _print_config(arguments.config, overrides), "ovsgg_jax.main")
    return run_command(lambda: _run_config(argv, arguments, overrides), "ovsgg_jax.main")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ovsgg_jax.main",
        description=__doc__,
        epilog="--config.KEY=VALUE overrides one config value, as in --config.steps=100. Set your graph "
        "files with --config.data.train=FILE, --config.data.validation=FILE and --config.data.test=FILE. "
        "See docs/guides/training.md.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE[:PRESET]",
        help="a config file, or one of finetune (your own data, on a CPU), "
        "dpa (DPA-SGG's prompt tuning), layout (predicates from boxes and class names), "
        "visual (the same with image features), and OvSGTR's "
        "pretrain (on captions), closed (no novel classes), ovd (novel objects), ovr (novel predicates), "
        "ovdr (both) and ovsgtr_owlvit (its relation classifier on frozen OWL-ViT, on a CPU). "
        "The preset tiny, as in ovdr:tiny, needs no data or download",
    )
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="the directory for checkpoints, the model and metrics (default: runs/CONFIG-PRESET)",
    )
    parser.add_argument(
        "--mode",
        choices=("train", "eval"),
        default="train",
        help="eval only evaluates the workdir's model on the test split (default: train)",
    )
    parser.add_argument(
        "--print-config",
        action="store_true",
        help="print every config key with its value and its meaning, and exit. It reads no data",
    )
    add_process_arguments(parser)
    return parser


def _print_config(config_argument: str, overrides: Sequence[str]) -> int:
    from ovsgg_jax.training.config_flags import load_config
    from ovsgg_jax.training.config_printing import format_config

    print(format_config(load_config(config_argument, overrides)))
    return 0


def _run_config(argv: Sequence[str], arguments: argparse.Namespace, overrides: Sequence[str]) -> int:
    # These imports are local so that --help does not import JAX.
    from ovsgg_jax.methods.finetune.upgrade import reject_legacy_finetune_command
    from ovsgg_jax.training.config_flags import load_config

    # Explains how to update a command line that was written for release 0.1.0's `--config=finetune`.
    reject_legacy_finetune_command(argv)
    # Loaded first, so that an invalid config fails without waiting for the other processes.
    config = load_config(arguments.config, overrides)
    arguments.workdir = arguments.workdir or f"runs/{config.name}"
    with initialize_runtime(arguments):
        from ovsgg_jax.training.trainer import run_trainer

        return run_trainer(config, overrides, arguments.workdir, arguments.mode)


if __name__ == "__main__":
    sys.exit(main())
