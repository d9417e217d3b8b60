"""Evaluates a model on annotated graphs, with the images sharded over the processes."""

import itertools
from collections.abc import Iterator, Sequence

import jax
from ml_collections import ConfigDict
from tqdm import tqdm

from ovsgg_jax.choices import is_published_protocol
from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.evaluation import Evaluator, Report
from ovsgg_jax.graphs import ClassSplit, SceneGraph, Triplet
from ovsgg_jax.graphs.box_iou import merge_duplicate_boxes
from ovsgg_jax.inference.method import InputAnnotationKind
from ovsgg_jax.inference.postprocessing import OutputOptions
from ovsgg_jax.inference.predictor import GraphOrError, Predictor
from ovsgg_jax.training.multihost import all_gather_objects, is_primary_host
from ovsgg_jax.training.vocabulary import Vocabulary
from ovsgg_jax.weights.stored_model import StoredModel

RESTRICTED_TASK_PROTOCOLS = {"predcls-base": "restricted-base", "predcls-novel": "restricted-novel"}
"""The protocol of each task that ranks only the base or only the novel predicates, as in DPA-SGG's paper."""
TASKS: dict[str, InputAnnotationKind] = {"sgdet": "nothing", "sgcls": "boxes", "predcls": "objects"}
"""The part of the ground truth that the model receives as input, by task."""
TASKS |= dict.fromkeys(RESTRICTED_TASK_PROTOCOLS, "objects")

_MAX_RECALL_K = 100
_PREDICTIONS_PER_GATHER = 64


def parse_evaluation_tasks(config: ConfigDict) -> list[str]:
    """Returns the tasks in `config.evaluation.tasks`, or raises InputError if one is unknown."""
    tasks = [task.strip().lower() for task in config.evaluation.tasks.split(",")]
    if not set(tasks) <= TASKS.keys():
        raise InputError(f"evaluation.tasks is {config.evaluation.tasks!r}; choose from {', '.join(TASKS)}")
    return tasks


def evaluate_model(
    model: StoredModel,
    graphs: Sequence[SceneGraph],
    vocabulary: Vocabulary,
    split: ClassSplit,
    config: ConfigDict,
    task: str,
    skipped_inputs: SkippedInputLog,
    seen_triplets: set[Triplet] | None = None,
) -> Report:
    """Returns the metrics of a model. Each process predicts a shard of the images, and gets the full report.

    Args:
        model: The model to evaluate.
        graphs: The ground truth.
        vocabulary: The candidate classes.
        split: The novel classes, whose recall is reported separately.
        config: Provides `protocol`, `model.dtype` and `evaluation.box_ap`.
        task: A key of `TASKS`.
        skipped_inputs: Records unreadable images, whose relations count as missed.
        seen_triplets: The triplets of the training data, for zero-shot recall.
    """
    predictor = Predictor(model.with_feature_cache(), config.model.dtype, config.protocol)
    objects, predicates = vocabulary
    evaluator = Evaluator(
        predicates,
        split,
        seen_triplets,
        protocol=RESTRICTED_TASK_PROTOCOLS.get(task, config.protocol),
        box_ap=config.evaluation.box_ap and task == "sgdet",
    )
    predicates = tuple(filter(evaluator.is_predicate_scored, predicates))

    local_graphs = graphs[jax.process_index() :: jax.process_count()]
    inputs = (
        map(merge_duplicate_boxes, local_graphs) if is_published_protocol(config.protocol) else local_graphs
    )
    # `fills_both_lists` outputs enough relations for recall both with and without the graph constraint.
    options = OutputOptions(
        _MAX_RECALL_K, min_score=0, predicates_per_pair=len(predicates), fills_both_lists=True
    )
    predictions = _gather_predictions(
        predictor.try_predict_stream(inputs, objects, predicates, TASKS[task], options)
    )
    disable = None if is_primary_host() else True  # With None, tqdm shows the bar only on a terminal.
    progress = tqdm(predictions, task, len(graphs), leave=False, unit="image", disable=disable)
    for ground_truth, prediction in zip(graphs, progress, strict=True):
        if isinstance(prediction, InputError):
            skipped_inputs.record(prediction)
            prediction = ground_truth.keep(())  # `keep(())` removes all objects and relations.
        evaluator.add(ground_truth, prediction)

    report = {"task": task} | evaluator.result()
    if split_display_name := model.get_split_display_name(split.name):
        report["split"] = split_display_name
    return report


def _gather_predictions(local_predictions: Iterator[GraphOrError]) -> Iterator[GraphOrError]:
    """Yields the predictions of all processes, interleaved to restore the order of the images."""
    while any(
        chunks := all_gather_objects(list(itertools.islice(local_predictions, _PREDICTIONS_PER_GATHER)))
    ):
        for predictions in itertools.zip_longest(*chunks):
            yield from (prediction for prediction in predictions if prediction is not None)
