"""Generate text-only scenes for the second training stage of DPA-SGG."""

import argparse
import logging
import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from ovsgg_jax.cli.llm_options import add_llm_arguments, build_llm_client
from ovsgg_jax.errors import InputError, escape_unprintable
from ovsgg_jax.graphs import SPLITS, VG150_PREDICATES, read_names

if TYPE_CHECKING:
    from ovsgg_jax.text_augmentation.pipeline import AugmentationPipeline

_LOGGER = logging.getLogger(__name__)
# A scene is a short text with its triplets. This limit on their number bounds the language model's cost.
_DEFAULT_LLM_BUDGET = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `ovsgg augment` to `parser`."""
    parser.epilog = "NAMES is a comma-separated list, or a file with one name per line."
    parser.add_argument("train", metavar="TRAIN", help="training graph file or prepared dataset")
    parser.add_argument("--out", required=True, metavar="DIR", help="new or empty output directory")
    # With a default, omitting both options would silently leak novel annotations into the scenes.
    novel_group = parser.add_mutually_exclusive_group(required=True)
    novel_group.add_argument(
        "--split",
        choices=[name for name, split in SPLITS.items() if not split.novel_objects],
        help="published base/novel split of the VG150 predicates: ovr (OvSGTR's), dpa (DPA-SGG's) or "
        "closed (no novel predicates)",
    )
    novel_group.add_argument("--novel-predicates", metavar="NAMES", help="predicates held out of training")
    parser.add_argument(
        "--allow-novel-names", action="store_true", help="allow novel predicates in the texts and labels"
    )
    parser.add_argument(
        "--predicates",
        metavar="NAMES",
        help="additional predicate classes to map extracted relations to, or 'vg150'",
    )
    parser.add_argument(
        "--texts",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="files of texts to use instead of generated scenes",
    )
    parser.add_argument(
        "--towers",  # the two towers (image and text) of a dual encoder
        dest="encoder_source",
        metavar="MODEL",
        help="image-text encoder whose tokenizer to use (default: CLIP ViT-B/32)",
    )
    parser.add_argument(
        "--budget",
        type=int,
        metavar="N",
        help=f"maximum number of scenes (default: {_DEFAULT_LLM_BUDGET} with --llm-url, otherwise unlimited)",
    )
    parser.add_argument(
        "--gamma",
        type=float,
        default=200,
        help="generate GAMMA/f scenes for a triplet with f training annotations (default: %(default)s)",
    )
    parser.add_argument(
        "--delta",
        type=float,
        default=0.5,
        help="WordNet distance below which a word is mapped to a class (default: %(default)s)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="random seed for sampling scenes (default: %(default)s)",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the maximum number of requests and exit"
    )
    add_llm_arguments(parser)


def run_subcommand(arguments: argparse.Namespace) -> int:
    """Runs `ovsgg augment` with `arguments`, and returns the exit status."""
    _validate_arguments(arguments)
    from ovsgg_jax.datasets.scenes import Scenes, write_scenes
    from ovsgg_jax.language.wordnet import load_wordnet
    from ovsgg_jax.storage.files import check_output_path
    from ovsgg_jax.text_augmentation.pipeline import tokenize_scenes
    from ovsgg_jax.weights.dual_encoder_loading import CLIP, load_dual_encoder

    output_directory = check_output_path(arguments.out, is_directory=True).resolve()
    pipeline = _build_pipeline(arguments)
    _print_request_estimate(pipeline)
    if arguments.dry_run:
        return 0
    # Load everything that may be missing before sending requests that cost money.
    load_wordnet()
    encoder = load_dual_encoder(arguments.encoder_source or CLIP)
    scenes = pipeline.build_scenes()
    _print_summary(pipeline)
    failure_message = _format_last_failure(pipeline)
    if not scenes:
        raise InputError(f"no scene is left, so nothing was written. {failure_message}".strip())

    novel_predicates = pipeline.vocabulary.novel_predicates
    has_novel_names = arguments.allow_novel_names and bool(novel_predicates)
    scenes = tokenize_scenes(scenes, encoder.tokenize_descriptions)
    write_scenes(
        output_directory, Scenes(scenes, encoder.tokenizer_checksum, has_novel_names, novel_predicates)
    )
    _print_counts("Labels", Counter(triplet.predicate for scene in scenes for triplet in scene.triplets))
    # "novel names known" marks data that mentions novel predicates, and so is not strictly zero-shot.
    print(f"Wrote {arguments.out}{', with novel names known' if has_novel_names else ''}")
    if failure_message:
        _LOGGER.warning(
            "%s\nTo send only the missing requests, rerun the command with another --out", failure_message
        )
        return 1
    return 0


def _validate_arguments(arguments: argparse.Namespace) -> None:
    if not arguments.texts and arguments.llm_url is None:
        raise InputError(
            "specify a language model with --llm-url and --llm-model, or text files with --texts"
        )
    if not 0 < arguments.gamma < math.inf:
        raise InputError(f"--gamma must be a finite number above 0, not {arguments.gamma:g}")
    if not 0 < arguments.delta <= 1:
        raise InputError(f"--delta must be above 0 and at most 1, not {arguments.delta:g}")
    if arguments.budget is not None and arguments.budget < 1:
        raise InputError(f"--budget must be at least 1, not {arguments.budget}")


def _build_pipeline(arguments: argparse.Namespace) -> "AugmentationPipeline":
    from ovsgg_jax.datasets.reader import read_split
    from ovsgg_jax.text_augmentation.pipeline import AugmentationConfig, AugmentationPipeline
    from ovsgg_jax.text_augmentation.texts import read_texts
    from ovsgg_jax.text_augmentation.vocabulary import build_vocabulary

    llm_client = build_llm_client(arguments)
    split_predicates = SPLITS[arguments.split or "closed"].novel_predicates
    novel_predicates = split_predicates if arguments.split else read_names(arguments.novel_predicates)
    extra_predicates = read_names(arguments.predicates, VG150_PREDICATES) if arguments.predicates else ()
    user_texts = [text for path in arguments.texts for text in read_texts(path)]
    graphs = read_split(arguments.train, "train")
    vocabulary = build_vocabulary(graphs, novel_predicates, extra_predicates + split_predicates)
    config = AugmentationConfig(
        gamma=arguments.gamma,
        delta=arguments.delta,
        budget=arguments.budget or (_DEFAULT_LLM_BUDGET if llm_client else None),
        allow_novel_names=arguments.allow_novel_names,
        seed=arguments.seed,
    )
    return AugmentationPipeline(vocabulary, config, llm_client, user_texts)


def _print_request_estimate(pipeline: "AugmentationPipeline") -> None:
    vocabulary = pipeline.vocabulary
    print(
        f"{len(vocabulary.triplet_counts):,} distinct base triplets, {len(vocabulary.objects):,} objects, "
        f"{len(vocabulary.base_predicates):,} base and {len(vocabulary.novel_predicates):,} novel predicates"
    )
    if pipeline.llm_client is None:
        print("No requests: there is no language model", flush=True)
        return
    request_counts, config = pipeline.count_max_requests(), pipeline.llm_client.config
    total_count = sum(request_counts.values())
    print(f"At most {total_count:,} requests to {config.url}, minus those cached in {config.replies}")
    print(*(f"{count:>12,} for {step}" for step, count in request_counts.items()), sep="\n", flush=True)


def _print_summary(pipeline: "AugmentationPipeline") -> None:
    if pipeline.llm_client:
        print(f"Requests: {pipeline.llm_client.stats}")
    _print_counts("Scenes", pipeline.scene_counts)
    _print_counts("Extracted triplets", pipeline.triplet_counts)
    _print_counts("Description pairs", pipeline.description_counts)


def _print_counts(title: str, counts: Counter[str]) -> None:
    print(f"{title}: {counts.total():,}")
    for category, count in (+counts).most_common():
        print(f"{count:>12,} {count / counts.total():>6.1%} {escape_unprintable(category)}")


def _format_last_failure(pipeline: "AugmentationPipeline") -> str:
    """Returns a message about the last failed request, or "" if none failed."""
    stats = pipeline.llm_client.stats if pipeline.llm_client else None
    if stats is None or not stats.failed_count:
        return ""
    return f"The last failed request: {escape_unprintable(stats.last_failure)}"
