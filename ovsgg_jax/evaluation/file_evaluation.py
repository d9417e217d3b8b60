"""Evaluates a prediction file against a ground-truth file, and warns about inputs that distort metrics.

R is recall, mR is mean recall over predicates, and K is the number of top-ranked predictions that count.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from ovsgg_jax.errors import InputError, escape_unprintable
from ovsgg_jax.evaluation.evaluator import Evaluator, Report
from ovsgg_jax.evaluation.hicodet import HicoDetEvaluator
from ovsgg_jax.evaluation.matching import ImageMatches
from ovsgg_jax.evaluation.open_images import OpenImagesEvaluator
from ovsgg_jax.evaluation.pairing import GraphPairReader
from ovsgg_jax.graphs import SceneGraph, normalize_name

_MAX_LISTED_NAMES = 100


@dataclass(frozen=True)
class EvaluationResult:
    """The output of `evaluate_files`.

    Attributes:
        report: The metrics.
        unpredicted_images: The ground-truth images that have no prediction.
        warnings: Properties of the inputs that could make the metrics misleading.
        errors: One message for each invalid record.
    """

    report: Report
    unpredicted_images: list[str]
    warnings: list[str]
    errors: list[str] = field(default_factory=list)


def evaluate_files(
    evaluator: Evaluator,
    ground_truth_path: str | Path,
    predictions_path: str | Path,
    on_image: Callable[[ImageMatches], None] | None = None,
    ap_evaluator: OpenImagesEvaluator | HicoDetEvaluator | None = None,
) -> EvaluationResult:
    """Adds every ground-truth image to `evaluator`, with its prediction or else an empty one.

    An invalid ground-truth record is skipped, and an invalid prediction counts as empty. Both are listed in
    the result's `errors`.

    Args:
        evaluator: Accumulates the metrics.
        ground_truth_path: A graph file. It is read twice, so it cannot be a pipe.
        predictions_path: A graph file or a pipe.
        on_image: Called with the matches of each image that counts in recall.
        ap_evaluator: Also receives every image. Its metrics are added to the report.

    Raises:
        InputError: If the files cannot be paired, or the ground truth has no relations.
    """
    reader = GraphPairReader(Path(ground_truth_path), Path(predictions_path))
    ground_truth_stats, prediction_stats = _FileStats(), _FileStats()
    related_object_counts, predicate_counts = Counter[str](), Counter[str]()
    for ground_truth, prediction in reader:
        ground_truth_stats.add_graph(ground_truth)
        objects, relations = ground_truth.objects, ground_truth.relations
        related_object_counts.update(
            [objects[index].name for edge in relations for index in (edge.subject, edge.object)]
        )
        predicate_counts.update([edge.predicate for edge in relations])
        prediction_stats.add_graph(prediction)
        matches = evaluator.add(ground_truth, prediction)
        if on_image and matches:
            on_image(matches)
        if ap_evaluator:
            ap_evaluator.add(ground_truth, prediction)
    if not ground_truth_stats.predicate_keys:
        cause = f" {reader.ground_truth_log.errors[0]}" if reader.ground_truth_log.errors else ""
        raise InputError(f"{ground_truth_path} contains no relations, so recall is undefined.{cause}")

    report = evaluator.result()
    if errors := reader.ground_truth_log.errors + reader.prediction_log.errors:
        report["invalid_records"] = len(errors)
    scored_predicate_counts = {
        name: count for name, count in predicate_counts.items() if evaluator.is_predicate_scored(name)
    }
    warnings = [
        *_check_pairing(reader),
        *_check_class_names(evaluator, ground_truth_stats, prediction_stats),
        *_check_class_coverage("objects", related_object_counts, prediction_stats.object_keys),
        *_check_class_coverage("predicates", scored_predicate_counts, prediction_stats.predicate_keys),
        *_check_prediction_counts(evaluator, prediction_stats),
    ]
    if ap_evaluator:
        report |= ap_evaluator.result()
        warnings += ap_evaluator.list_warnings()
    if evaluator.box_ap and "AP" not in report:
        warnings.append("Box AP is omitted, because some predicted objects have no score.")
    unpredicted_images = [escape_unprintable(str(identifier)) for identifier in reader.unmatched_images]
    return EvaluationResult(
        report,
        unpredicted_images,
        list(map(escape_unprintable, warnings)),
        list(map(escape_unprintable, errors)),
    )


class _FileStats:
    """The normalized class names in a graph file, and the size of its largest graphs."""

    def __init__(self) -> None:
        self.object_keys: set[str] = set()
        self.predicate_keys: set[str] = set()
        self.max_object_count = 0
        self.max_scored_pair_count = 0

    def add_graph(self, graph: SceneGraph) -> None:
        self.object_keys.update(map(normalize_name, {node.name for node in graph.objects}))
        self.predicate_keys.update(map(normalize_name, {edge.predicate for edge in graph.relations}))
        self.max_object_count = max(self.max_object_count, len(graph.objects))
        if len(graph.relations) > self.max_scored_pair_count:
            pairs = {(edge.subject, edge.object) for edge in graph.relations if edge.score is not None}
            self.max_scored_pair_count = max(self.max_scored_pair_count, len(pairs))


def _check_pairing(reader: GraphPairReader) -> Iterator[str]:
    """Yields warnings about differing image paths, ignored predictions and dropped annotations."""
    if reader.first_inexact_pair:
        ground_truth_image, predicted_image = reader.first_inexact_pair
        yield f"The files use different image paths: {predicted_image} was paired with {ground_truth_image}."
    if reader.unmatched_predictions:
        images = _format_truncated_list(reader.unmatched_predictions)
        yield f"Predictions for images that are not in the ground truth were ignored: {images}."
    for source, log in (("ground truth", reader.ground_truth_log), ("predictions", reader.prediction_log)):
        if log.dropped:
            yield f"Dropped from the {source}: {log.format_dropped()}."


def _check_class_names(
    evaluator: Evaluator, ground_truth: _FileStats, predicted: _FileStats
) -> Iterator[str]:
    """Yields warnings about names that differ between the vocabulary, the split and the two files."""
    if out_of_vocabulary := evaluator.list_out_of_vocabulary_predicates():
        names = _format_truncated_list(out_of_vocabulary)
        yield f"Ground-truth predicates outside the vocabulary count in R but not in mR: {names}."
    for kind, novel_names, ground_truth_keys, predicted_keys in (
        ("object", evaluator.split.novel_objects, ground_truth.object_keys, predicted.object_keys),
        (
            "predicate",
            evaluator.split.novel_predicates,
            ground_truth.predicate_keys,
            predicted.predicate_keys,
        ),
    ):
        if absent_names := [name for name in novel_names if normalize_name(name) not in ground_truth_keys]:
            names = _format_truncated_list(absent_names)
            yield f"Novel {kind}s that never occur in the ground truth: {names}."
        if ground_truth_keys.isdisjoint(predicted_keys):
            names = _format_truncated_list(sorted(ground_truth_keys))
            yield f"The predictions use none of the ground-truth {kind}s: {names}."


def _check_class_coverage(
    kind: str, ground_truth_counts: Mapping[str, int], predicted_keys: set[str]
) -> Iterator[str]:
    """Yields a warning that lists the ground-truth classes that no prediction uses, most frequent first."""
    absent_counts: Counter[str] = Counter()
    for name, count in ground_truth_counts.items():
        if normalize_name(name) not in predicted_keys:
            absent_counts[normalize_name(name)] += count
    if absent_counts:
        fraction = absent_counts.total() / sum(ground_truth_counts.values())
        names = _format_truncated_list([key for key, _ in absent_counts.most_common()], _MAX_LISTED_NAMES)
        yield (
            f"Ground-truth {kind} that no prediction uses ({fraction:.1%} of those in relations): {names}. "
            f"If they were not in the model's vocabulary, predict with --{kind}."
        )


def _check_prediction_counts(evaluator: Evaluator, predicted: _FileStats) -> Iterator[str]:
    """Yields warnings about predictions that have fewer ranked relations than the largest K."""
    pair_count = predicted.max_scored_pair_count
    possible_pair_count = predicted.max_object_count * (predicted.max_object_count - 1)
    if 0 < pair_count < min(max(evaluator.ks), possible_pair_count):
        yield f"No prediction ranks more than {pair_count} pairs, so recall at a larger K may be understated."
    if removed := sorted(key for key in predicted.predicate_keys if not evaluator.is_predicate_scored(key)):
        yield (
            "Predicted predicates outside the restricted vocabulary were removed: "
            f"{_format_truncated_list(removed)}. Predict with only that vocabulary to get K candidates."
        )


def _format_truncated_list(items: Collection[object], max_count: int = 5) -> str:
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(map(str, islice(items, max_count))) + suffix
