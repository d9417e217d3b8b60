"""Convert an original OvSGTR checkpoint to a model directory."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `ovsgg convert` to `parser`."""
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=".pth file, or name of a published model")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="new or empty output directory"
    )


def run_subcommand(arguments: argparse.Namespace) -> int:
    """Runs `ovsgg convert` with `arguments`, and returns the exit status."""
    from ovsgg_jax.weights.folder import check_model_output_directory, save_model
    from ovsgg_jax.weights.hub import resolve_model

    check_model_output_directory(arguments.out)  # Fail before the slow download and conversion.
    model = resolve_model(arguments.checkpoint)
    save_model(model, arguments.out)
    variant = model.describe_variant()
    print(f"Wrote {arguments.out}: {variant}" if variant else f"Wrote {arguments.out}")
    return 0
