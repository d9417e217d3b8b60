"""Convert a public dataset or your own annotations to a TFDS dataset for training."""

import argparse

from ovsgg_jax.datasets.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `ovsgg prepare` to `parser`."""
    parser.epilog = (
        "The split of a file is inferred from its name. To set it, write train=FILE, validation=FILE "
        "or test=FILE."
    )
    parser.add_argument("format", choices=FORMATS, metavar="FORMAT", help="source format: %(choices)s")
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="annotation file, or directory to search for annotation files and images",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="new or empty output directory")
    parser.add_argument(
        "--validation-images",
        type=int,
        metavar="N",
        help="size of the validation split, for vg150 and vg (default: 5000, as in the published split)",
    )


def run_subcommand(arguments: argparse.Namespace) -> int:
    """Runs `ovsgg prepare` with `arguments`, and returns the exit status."""
    from ovsgg_jax.datasets.preparation import prepare_dataset

    return prepare_dataset(arguments.format, arguments.sources, arguments.out, arguments.validation_images)
