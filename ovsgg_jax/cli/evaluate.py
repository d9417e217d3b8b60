"""Evaluate predicted scene graphs against ground truth."""

import argparse
import json
import logging
from dataclasses import replace
from pathlib import Path

from ovsgg_jax.errors import InputError, escape_unprintable
from ovsgg_jax.graphs import SPLITS, VG150_PREDICATES, ClassSplit, ValidationLog, read_names

_LOGGER = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `ovsgg evaluate` to `parser`."""
    parser.epilog = (
        "NAMES is a comma-separated list, or a file with one name per line. Generate the predictions with "
        "`ovsgg predict TRUTH --top-k 100 --min-score 0`. docs/reference/metrics.md defines the metrics."
    )
    parser.add_argument(
        "--truth",
        type=Path,
        required=True,
        metavar="FILE",
        help="ground truth: a graph file (JSON Lines), or a prepared dataset, whose test split is used",
    )
    parser.add_argument(
        "--predictions", type=Path, required=True, metavar="FILE", help="graph file of predictions"
    )
    parser.add_argument(
        "--predicates",
        metavar="NAMES",
        help="predicates that mean recall averages over, or 'vg150' (default: those in the ground truth)",
    )
    parser.add_argument(
        "--split",
        choices=SPLITS,
        default="closed",
        help="published base/novel split of the VG150 classes: closed (no novel classes; the default), "
        "OvSGTR's ovd (novel objects), ovr (novel predicates) and ovdr (both), or dpa (DPA-SGG's novel "
        "predicates)",
    )
    parser.add_argument("--novel-objects", metavar="NAMES", help="novel object classes; overrides --split")
    parser.add_argument(
        "--novel-predicates", metavar="NAMES", help="novel predicate classes; overrides --split"
    )
    parser.add_argument(
        "--train",
        type=Path,
        metavar="FILE",
        help="training graphs, for zero-shot recall on the triplets that they do not contain",
    )
    parser.add_argument(
        "--protocol",
        default="standard",
        help="standard (default); published, which merges duplicate ground-truth boxes as OvSGTR does; "
        "restricted-base or restricted-novel, which evaluate only the base or the novel predicates",
    )
    parser.add_argument(
        "--skip-empty",
        action="store_true",
        help="exclude images with no predicted relation (increases recall)",
    )
    parser.add_argument(
        "--metric",
        choices=("openimages", "hicodet"),
        help="also report that benchmark's metrics: Open Images' wmAP_rel, wmAP_phr and weighted score, or "
        "HICO-DET's mAP",
    )
    parser.add_argument("--box-ap", action="store_true", help="also report COCO box AP")
    parser.add_argument(
        "--per-predicate", action="store_true", help="also report the recall of each predicate"
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a JSON object, with metrics from 0 to 1, instead of a table",
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="also write an HTML report: recall per predicate, confusions, and the best and worst images",
    )


def run_subcommand(arguments: argparse.Namespace) -> int:
    """Runs `ovsgg evaluate` with `arguments`, and returns the exit status."""
    from ovsgg_jax.datasets.reader import describe_split, get_graph_file, read_split
    from ovsgg_jax.evaluation import (
        Evaluator,
        HicoDetEvaluator,
        OpenImagesEvaluator,
        evaluate_files,
        format_report,
        triplets_in,
    )
    from ovsgg_jax.evaluation.error_analysis import ErrorAnalysis

    ap_evaluator: OpenImagesEvaluator | HicoDetEvaluator | None = None
    if arguments.metric is not None:
        if arguments.protocol != "standard" or arguments.skip_empty:
            raise InputError(
                f"--metric {arguments.metric} has its own protocol. Remove --protocol and --skip-empty."
            )
        ap_evaluator = OpenImagesEvaluator() if arguments.metric == "openimages" else HicoDetEvaluator()
    if arguments.report:
        from ovsgg_jax.visualization.report import check_report_path

        check_report_path(arguments.report)
    predicates = None if arguments.predicates is None else read_names(arguments.predicates, VG150_PREDICATES)
    class_split = _build_class_split(arguments)
    train_log, train_triplets = ValidationLog(), None
    if arguments.train is not None:
        # `triplets_in` collects the distinct (subject, predicate, object) names.
        train_triplets = triplets_in(read_split(arguments.train, "train", train_log))
    evaluator = Evaluator(
        predicates,
        class_split,
        train_triplets,
        protocol=arguments.protocol,
        box_ap=arguments.box_ap,
        skip_empty=arguments.skip_empty,
    )
    ground_truth_file, analysis = Path(get_graph_file(arguments.truth, "test")), ErrorAnalysis()
    on_image = analysis.add if arguments.report else None
    result = evaluate_files(evaluator, ground_truth_file, arguments.predictions, on_image, ap_evaluator)
    result = replace(result, report=result.report | describe_split(arguments.truth, "test"))

    errors = [*map(escape_unprintable, train_log.errors), *result.errors]
    for error in errors:
        _LOGGER.warning("Skipped %s", error)
    for image in result.unpredicted_images:
        _LOGGER.warning("No prediction for %s", image)
    if train_log.dropped:
        _LOGGER.warning("Warning: Dropped from --train: %s.", train_log.format_dropped())
    for warning in result.warnings:
        _LOGGER.warning("Warning: %s", warning)

    if arguments.json:
        print(json.dumps(result.report, indent=2))
    else:
        print(format_report(result.report, per_predicate=arguments.per_predicate))
    if arguments.report:
        from ovsgg_jax.visualization.report import write_report

        title = f"{arguments.predictions} against {arguments.truth}"
        write_report(arguments.report, title, result, analysis, evaluator.split)
        _LOGGER.info("Report: %s", arguments.report)
    return 1 if result.unpredicted_images or errors else 0


def _build_class_split(arguments: argparse.Namespace) -> ClassSplit:
    split, objects, predicates = SPLITS[arguments.split], arguments.novel_objects, arguments.novel_predicates
    if objects is None and predicates is None:
        return split
    return ClassSplit(
        "custom",
        split.novel_objects if objects is None else read_names(objects),
        split.novel_predicates if predicates is None else read_names(predicates),
    )
