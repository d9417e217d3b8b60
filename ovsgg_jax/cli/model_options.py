"""The model and output options that `ovsgg predict` and `ovsgg export` share."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

import ovsgg_jax
from ovsgg_jax.choices import PORTABLE_DTYPES, PROTOCOLS
from ovsgg_jax.graphs import VG150_OBJECTS, VG150_PREDICATES, Names, read_names

if TYPE_CHECKING:
    from ovsgg_jax.inference.postprocessing import OutputOptions
    from ovsgg_jax.inference.predictor import Predictor


def add_model_arguments(parser: argparse.ArgumentParser, dtypes: Sequence[str] = PORTABLE_DTYPES) -> None:
    """Adds the shared options to `parser`. `dtypes` are the choices of --dtype."""
    parser.epilog = "NAMES is a comma-separated list, a file of names (text, CSV, JSON or YAML), or 'vg150'."
    parser.add_argument(
        "--model",
        default=ovsgg_jax.DEFAULT_MODEL,
        metavar="M",
        help="visual (predicts relations from image features, class names and boxes), layout (from class "
        "names and boxes only), name of a published model such as ovsgtr-ovdr-swint, or path of a model "
        "directory, a training workdir or a .pth checkpoint (default: %(default)s)",
    )
    parser.add_argument(
        "--detector",
        metavar="M",
        help="detector for the visual model or DPA-SGG: name or path of an OWL-ViT, OWLv2, Grounding DINO "
        "or OvSGTR checkpoint (default: OWL-ViT)",
    )
    parser.add_argument(
        "--objects", metavar="NAMES", help="object classes to detect (default: the model's vocabulary)"
    )
    parser.add_argument(
        "--predicates", metavar="NAMES", help="predicate classes to predict (default: the model's vocabulary)"
    )
    parser.add_argument(
        "--top-k",
        type=int,
        default=20,
        metavar="N",
        help="maximum number of relations per image (default: %(default)s)",
    )
    parser.add_argument(
        "--min-score",
        type=float,
        metavar="X",
        help="output every relation and object with a score of at least X, from 0 to 1; lower it to get more "
        "results (default: the model's own thresholds)",
    )
    parser.add_argument(
        "--distinct",
        action="store_true",
        help="with --min-score, suppress OWL-ViT's duplicate detections, such as one box with two classes",
    )
    parser.add_argument(
        "--predicates-per-pair",
        type=int,
        default=1,
        metavar="N",
        help="maximum number of predicates per subject-object pair (default: %(default)s)",
    )
    add_dtype_argument(parser, dtypes)
    parser.add_argument(
        "--protocol",
        choices=PROTOCOLS,
        default="standard",
        help="'published' ranks triplets as the original OvSGTR code does (default: %(default)s)",
    )


def add_dtype_argument(parser: argparse.ArgumentParser, dtypes: Sequence[str] = PORTABLE_DTYPES) -> None:
    """Adds --dtype to `parser`, with the choices `dtypes`, of which the first is the default."""
    parser.add_argument(
        "--dtype",
        choices=dtypes,
        default=dtypes[0],
        help="precision of matrix multiplications; float32 is the most accurate, and the others are faster "
        "on GPUs and TPUs (default: %(default)s)",
    )


def read_vocabulary(arguments: argparse.Namespace) -> tuple[Names | None, Names | None]:
    """Returns the names of --objects and --predicates in `arguments`, or None for an option that is unset."""
    objects, predicates = arguments.objects, arguments.predicates
    return (
        None if objects is None else read_names(objects, VG150_OBJECTS),
        None if predicates is None else read_names(predicates, VG150_PREDICATES),
    )


def build_output_options(arguments: argparse.Namespace) -> "OutputOptions":
    """Returns the validated output options in `arguments`."""
    from ovsgg_jax.inference.postprocessing import OutputOptions

    return OutputOptions(
        arguments.top_k, arguments.min_score, arguments.predicates_per_pair, distinct=arguments.distinct
    )


def load_predictor(arguments: argparse.Namespace) -> "Predictor":
    """Loads the model that `arguments` select."""
    return ovsgg_jax.load(
        arguments.model, dtype=arguments.dtype, protocol=arguments.protocol, detector=arguments.detector
    )
