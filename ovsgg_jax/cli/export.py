"""Export a model and a vocabulary to one file that needs only jax and runs on CPU, CUDA or TPU."""

import argparse

from ovsgg_jax.cli import model_options
from ovsgg_jax.errors import escape_unprintable

_USAGE_EXAMPLE = """\
  import runpy
  predict = runpy.run_path({path!r})["predict"]
  graph = predict(pixels)  # RGB, as uint8 of shape (height, width, 3)
  print(graph["objects"], graph["relations"])"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `ovsgg export` to `parser`."""
    model_options.add_model_arguments(parser)
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="output file, such as model.zip; an existing file is replaced only if it is an earlier export",
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = (
        f"{parser.epilog}\n\nThe file predicts the same graphs as `ovsgg predict` with the same options:\n\n"
        + _USAGE_EXAMPLE.format(path="model.zip")
    )


def run_subcommand(arguments: argparse.Namespace) -> int:
    """Runs `ovsgg export` with `arguments`, and returns the exit status."""
    from ovsgg_jax.export.archive import check_archive_path, export_model

    # Loading the model is slow, so every check that does not need it comes first.
    objects, predicates = model_options.read_vocabulary(arguments)
    output_options = model_options.build_output_options(arguments)
    output_path = check_archive_path(arguments.out)

    predictor = model_options.load_predictor(arguments)
    manifest = export_model(predictor, output_path, objects, predicates, output_options)
    class_counts = ", ".join(f"{key}: {len(manifest[key]):,}" for key in ("objects", "predicates"))
    megabytes = output_path.stat().st_size / 1e6
    summary = f"Wrote {output_path} ({megabytes:,.0f} MB; {class_counts}). To run it with only jax installed:"
    print(f"{escape_unprintable(summary)}\n")
    print(_USAGE_EXAMPLE.format(path=str(output_path)))
    return 0
