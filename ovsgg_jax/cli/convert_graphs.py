"""Convert annotations or predictions between graph files and COCO, YOLO, CSV, Label Studio and others."""

import argparse

from ovsgg_jax.datasets.formats import FORMATS
from ovsgg_jax.errors import InputError

# The output formats to which each option applies.
_OPTION_FORMATS = {
    "image_root": ("coco", "csv", "label-studio", "vg"),
    "objects": ("coco", "label-studio"),
    "predicates": ("coco", "label-studio"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `ovsgg convert-graphs` to `parser`."""
    parser.epilog = "docs/guides/convert-graphs.md has examples. Images are never copied or modified."
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="annotation file, or directory to search for annotation files and images",
    )
    parser.add_argument(
        "--from",
        dest="source_format",
        required=True,
        choices=FORMATS,
        metavar="FORMAT",
        help="source format: %(choices)s",
    )
    parser.add_argument(
        "--to",
        dest="output_format",
        default="graphs",
        choices=[name for name, entry in FORMATS.items() if entry.writer],
        metavar="FORMAT",
        help="output format: %(choices)s (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="PATH",
        help="new file; or, without a suffix, a new or empty directory for one file per split",
    )
    parser.add_argument(
        "--image-root",
        metavar="DIR",
        help="write image paths relative to DIR. For label-studio it is the document root (default: the "
        "working directory for label-studio, otherwise the output's directory)",
    )
    for option, kind in (("--objects", "object classes"), ("--predicates", "predicates")):
        parser.add_argument(
            option,
            metavar="NAMES",
            help=f"{kind} to list first in Label Studio's config or COCO's categories: a file, or 'a,b'",
        )


def run_subcommand(arguments: argparse.Namespace) -> int:
    """Runs `ovsgg convert-graphs` with `arguments`, and returns the exit status."""
    from ovsgg_jax.datasets.conversion import convert_graphs
    from ovsgg_jax.graphs import VG150_OBJECTS, VG150_PREDICATES, read_names

    for name, format_names in _OPTION_FORMATS.items():
        if getattr(arguments, name) is not None and arguments.output_format not in format_names:
            raise InputError(f"--{name.replace('_', '-')} applies only to --to {', '.join(format_names)}")
    return convert_graphs(
        arguments.sources,
        arguments.source_format,
        arguments.out,
        arguments.output_format,
        image_root=arguments.image_root,
        objects=read_names(arguments.objects, VG150_OBJECTS) if arguments.objects else (),
        predicates=read_names(arguments.predicates, VG150_PREDICATES) if arguments.predicates else (),
    )
