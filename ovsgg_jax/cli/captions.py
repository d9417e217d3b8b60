"""Generate pseudo labels for pre-training from images and their captions."""

import argparse
from pathlib import Path

from ovsgg_jax.cli.llm_options import add_llm_arguments, build_llm_client
from ovsgg_jax.cli.model_options import add_dtype_argument
from ovsgg_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `ovsgg captions` to `parser`."""
    parser.epilog = "Repeat the command to resume a run. docs/guides/captions.md describes the formats."
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="caption file (COCO, Flickr30k, CSV, TSV, graph file or OvSGTR's JSON of triplets with boxes), "
        "or directory to search for the images",
    )
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="DIR",
        help="output directory: new, empty, or from an earlier run of this command",
    )
    parser.add_argument(
        "--leave-out",
        action="append",
        default=[],
        metavar="TEST",
        help="graph file or output of `ovsgg prepare` whose test images must not be labeled; "
        "can be repeated. data/vg150 is always included if it exists",
    )
    parser.add_argument(
        "--detector",
        metavar="M",
        help="name or path of a Grounding DINO, OvSGTR or OWL-ViT checkpoint (default: OWL-ViT B/32)",
    )
    parser.add_argument(
        "--min-score",
        type=float,
        default=0.25,
        metavar="X",
        help="minimum detection score of a box; 0.1 works better for OWL-ViT (default: %(default)s)",
    )
    parser.add_argument(
        "--part",
        default="1/1",
        metavar="K/N",
        help="label only shard K of N, to distribute the images over N hosts (default: %(default)s)",
    )
    parser.add_argument(
        "--keep-features",
        action="store_true",
        help="cache OWL-ViT's features for training; uses 1.5 MB per image",
    )
    add_dtype_argument(parser)
    add_llm_arguments(parser)


def run_subcommand(arguments: argparse.Namespace) -> int:
    """Runs `ovsgg captions` with `arguments`, and returns the exit status."""
    from ovsgg_jax.compilation import configure_compilation
    from ovsgg_jax.datasets.reader import DEFAULT_VG150_DIRECTORY, is_prepared_dataset
    from ovsgg_jax.pseudo_labels.output_directory import Shard
    from ovsgg_jax.pseudo_labels.pipeline import PseudoLabelConfig, PseudoLabelPipeline
    from ovsgg_jax.weights.dual_encoder_loading import OWLVIT

    if not 0 <= arguments.min_score <= 1:
        raise InputError(f"--min-score must be from 0 to 1, not {arguments.min_score}")
    held_out_paths = list(arguments.leave_out)
    if is_prepared_dataset(DEFAULT_VG150_DIRECTORY):
        held_out_paths.append(DEFAULT_VG150_DIRECTORY)
    config = PseudoLabelConfig(
        sources=arguments.sources,
        held_out_paths=held_out_paths,
        detector_source=arguments.detector or OWLVIT,
        min_score=arguments.min_score,
        dtype=arguments.dtype,
        cache_features=arguments.keep_features,
        llm_client=build_llm_client(arguments),
        shard=Shard.parse_option(arguments.part),
    )
    configure_compilation()
    return PseudoLabelPipeline(config, arguments.out).run_labeling()
