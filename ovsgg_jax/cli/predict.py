"""Predict scene graphs for images and videos."""

import argparse
from pathlib import Path

from ovsgg_jax.choices import PREDICTION_DTYPES
from ovsgg_jax.cli import model_options
from ovsgg_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `ovsgg predict` to `parser`."""
    parser.add_argument(
        "inputs",
        nargs="*",
        type=Path,
        metavar="INPUT",
        help="image, directory of images, video, graph file or prepared dataset",
    )
    parser.add_argument("--sample", action="store_true", help="add the bundled sample image to the inputs")
    model_options.add_model_arguments(parser, PREDICTION_DTYPES)
    given_group = parser.add_mutually_exclusive_group()
    for value, description in (("objects", "boxes and classes (PredCls)"), ("boxes", "boxes only (SGCls)")):
        given_group.add_argument(
            f"--given-{value}",
            dest="annotation_kind",
            action="store_const",
            const=value,
            default="nothing",
            help=f"skip detection, and use the input graph file's {description}",
        )
    parser.add_argument(
        "--fps",
        type=float,
        default=1.0,
        metavar="X",
        help="number of frames to sample per second of video (default: 1)",
    )
    parser.add_argument("--no-draw", action="store_true", help="do not write annotated images")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="output directory (default: graphs/1, graphs/2, ...)"
    )


def run_subcommand(arguments: argparse.Namespace) -> int:
    """Runs `ovsgg predict` with `arguments`, and returns the exit status."""
    from ovsgg_jax.datasets.photos import sample_photo
    from ovsgg_jax.datasets.videos import is_video
    from ovsgg_jax.graphs.format_detection import reject_other_format
    from ovsgg_jax.prediction_pipeline.inputs import PredictionInputs
    from ovsgg_jax.prediction_pipeline.output import open_store
    from ovsgg_jax.prediction_pipeline.pipeline import PredictionConfig, PredictionPipeline
    from ovsgg_jax.prediction_pipeline.tracking import import_trackers
    from ovsgg_jax.storage.run_record import RunRecord

    # Loading the model is slow, so every check that does not need it comes first.
    paths = [*arguments.inputs, *([sample_photo()] if arguments.sample else [])]
    if not paths:
        raise InputError("specify an image, a directory, a video or a graph file, or use --sample")
    vocabulary = model_options.read_vocabulary(arguments)
    output_options = model_options.build_output_options(arguments)
    inputs = PredictionInputs(paths, arguments.fps)
    has_only_graph_files = len(inputs.graph_files) >= len(inputs.fingerprints)  # keyed by input file
    if arguments.annotation_kind != "nothing" and not has_only_graph_files:
        for path in paths:
            reject_other_format(path)
        raise InputError(
            f"--given-{arguments.annotation_kind} needs graph files as inputs, to read the boxes from"
        )
    if any(map(is_video, paths)):
        import_trackers()

    predictor = model_options.load_predictor(arguments)
    objects, predicates = predictor.resolve_vocabulary(*vocabulary)
    config = PredictionConfig(
        objects=objects,
        predicates=predicates,
        annotation_kind=arguments.annotation_kind,
        output_options=output_options,
        dtype=predictor.precision.name,
        protocol=arguments.protocol,
        fps=arguments.fps,
    )
    settings = config.build_settings(predictor.fingerprint, inputs.graph_files)
    record = RunRecord.create(settings, paths, inputs.directories)
    with open_store(arguments.out, record) as store:
        pipeline = PredictionPipeline(predictor, config, inputs, store)
        return pipeline.run_prediction(write_drawings=not arguments.no_draw)
