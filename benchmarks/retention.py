"""A small-scale version of Table 6 of the OvSGTR paper: recall of novel predicates after fine-tuning.

A teacher is trained with all predicates on one subset of the data. Students are initialized from it, and
trained on another subset, from which the novel predicates are removed. Finished runs in --out are reused.
Retention is the fraction of the teacher's novel recall that a student keeps. Agreement is the score-weighted
fraction of the teacher's top unannotated relations that the student also ranks highly.
"""

import argparse
import contextlib
import dataclasses
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from benchmarks.study_data import (
    SOURCE_DIRECTORY_HELP,
    add_study_arguments,
    write_low_resolution_owlvit,
    write_study_splits,
)
from ovsgg_jax.compilation import configure_compilation
from ovsgg_jax.datasets.shapes import shapes_file as generate_shapes_file
from ovsgg_jax.errors import InputError, run_command
from ovsgg_jax.graphs import ClassSplit, SceneGraph, read_graphs, write_graphs
from ovsgg_jax.inference.postprocessing import OutputOptions
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.tables.bootstrap import (
    BOOTSTRAP_K,
    BootstrapEvaluator,
    RecallSamples,
    format_interval,
    format_mean_and_std,
)
from ovsgg_jax.tables.formatting import format_markdown_table
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.model_evaluation import TASKS
from ovsgg_jax.training.trainer import run_training
from ovsgg_jax.training.vocabulary import Vocabulary, collect_vocabulary, exclude_names
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.stored_model import StoredModel

_VERB_PREDICATES = {"left of": "precedes", "right of": "follows", "above": "tops", "below": "supports"}
# λ is the weight of the paper's feature distillation loss. "Scores" distills the teacher's scores instead.
# `discount_labels` lowers an annotated pair's label by the teacher's top score for an unannotated predicate.
_LOSS_OVERRIDES = {
    "λ = 0": "loss.distillation=none",
    "λ = 0.1, as published": "loss.distillation=features",
    "Scores": "loss.discount_labels=False",
    "Scores, with discounted labels": "loss.discount_labels=True",
}
_METRIC_TITLES = "Base R", "Base mR", "Novel R", "Novel mR"


class Study(NamedTuple):
    """A retention experiment. `teacher` and `student` are a config name followed by KEY=VALUE overrides."""

    teacher: str
    student: str
    novel_predicates: tuple[str, ...]  # removed from the students' data
    task: str
    shared_overrides: tuple[str, ...] = ()  # for the teacher and the students


class _TrainedModel(NamedTuple):
    model: StoredModel
    teacher_agreement: float = np.nan  # the last logged value, in percent


SHAPES_STUDY = Study(
    "pretrain:tiny",
    "ovr:tiny steps=0 epochs=12 loss.denoising=0 "
    "optimizer.learning_rate=1e-3 optimizer.relation_learning_rate=1e-3",
    ("below", "precedes", "follows"),
    "sgdet",
)


def main() -> int:
    """Runs the studies that the command line selects, prints their tables, and returns the exit status."""
    arguments = _parse_arguments()
    return run_command(lambda: _run_studies(arguments), "benchmarks.retention")


def _run_studies(arguments: argparse.Namespace) -> int:
    configure_compilation()
    output_directory = arguments.out.resolve()
    if not arguments.source_directories:
        splits = "pretraining", "train", arguments.evaluation_split
        graph_paths = [write_shape_annotations(output_directory / "shapes", split) for split in splits]
        _run_study(SHAPES_STUDY, graph_paths, arguments.seeds, output_directory / "shapes")
    for source_directory in arguments.source_directories:
        directory = output_directory / source_directory.resolve().name
        study_splits = write_study_splits(source_directory, directory)
        detector = write_low_resolution_owlvit(output_directory)
        study = Study(
            "ovsgtr_owlvit",
            "ovsgtr_owlvit",
            study_splits.novel_predicates,
            "predcls",
            shared_overrides=(f"model.detector={detector}",),
        )
        graph_paths = [
            *_split_training_file(study_splits.train),
            getattr(study_splits, arguments.evaluation_split),
        ]
        _run_study(study, graph_paths, arguments.seeds, directory)
    return 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retention", description=__doc__)
    add_study_arguments(parser, default_output_directory="runs/retention")
    parser.add_argument(
        "source_directories",
        type=Path,
        nargs="*",
        metavar="DIR",
        help=f"{SOURCE_DIRECTORY_HELP} (default: synthetic shapes)",
    )
    return parser.parse_args()


def write_shape_annotations(directory: Path, split: str) -> Path:
    """Writes `split` of the synthetic shapes in `directory` with eight predicates, and returns its path.

    Blue, green and purple subjects get a verb instead of the spatial predicate. To imitate incomplete human
    annotation, half of the relations are dropped from the training splits.
    """
    rng = np.random.default_rng(0)

    def relabel_graph(graph: SceneGraph) -> SceneGraph:
        uses_verb = [node.name.startswith(("blue", "green", "purple")) for node in graph.objects]
        relations = tuple(
            dataclasses.replace(edge, predicate=_VERB_PREDICATES[edge.predicate])
            if uses_verb[edge.subject]
            else edge
            for edge in graph.relations
            if split in ("validation", "test") or rng.random() < 0.5
        )
        return dataclasses.replace(graph, relations=relations)

    graph_path = directory / f"{split}-verbs.jsonl"
    write_graphs(graph_path, map(relabel_graph, read_graphs(generate_shapes_file(directory, split))))
    return graph_path


def _split_training_file(graph_path: Path) -> list[Path]:
    """Writes the first third of the shuffled `graph_path` for the teacher, and the rest for the students."""
    graphs = list(read_graphs(graph_path))
    teacher_path, student_path = graph_path.with_stem("teacher"), graph_path.with_stem("student")
    write_graphs(teacher_path, graphs[: len(graphs) // 3])
    write_graphs(student_path, graphs[len(graphs) // 3 :])
    return [teacher_path, student_path]


def _run_study(study: Study, graph_paths: list[Path], seed_count: int, directory: Path) -> None:
    teacher_path, student_path, evaluation_path = graph_paths
    ground_truth = list(read_graphs(evaluation_path))
    vocabulary = collect_vocabulary([*read_graphs(teacher_path), *read_graphs(student_path), *ground_truth])
    samples, agreements = defaultdict(list), defaultdict(list)
    for seed in range(seed_count):
        trained_models = _train_models(study, teacher_path, student_path, seed, directory / f"seed-{seed}")
        for label, (model, agreement) in trained_models:
            base_samples, novel_samples = _evaluate_model(model, ground_truth, vocabulary, study)
            samples[label].append([*base_samples, *novel_samples])
            agreements[label].append(agreement)

    teacher_base_recall, _, _, teacher_novel_mean_recall = np.mean(samples["Teacher"], axis=0)
    rows = []
    for label, seed_samples in samples.items():
        base_recall, _, _, novel_mean_recall = np.mean(seed_samples, axis=0)
        comparisons = [
            format_interval(base_recall - teacher_base_recall, signed=True),
            format_interval(100 * novel_mean_recall / teacher_novel_mean_recall),
        ]
        rows.append(
            [
                label,
                *map(format_mean_and_std, np.array(seed_samples)[..., 0].T),
                *(["", ""] if label == "Teacher" else comparisons),
                "" if np.isnan(agreements[label]).any() else f"{np.mean(agreements[label]):.0f}",
            ]
        )
    print(
        f"\n{directory.name}, {study.task}, {len(ground_truth)} images of {evaluation_path.name}. Novel: "
        f"{', '.join(study.novel_predicates)}.\nPercent at K = {BOOTSTRAP_K}: mean ± SD of {seed_count} "
        "seeds, and [95% bootstrap interval over images].\n"
    )
    header = ["Model", *_METRIC_TITLES, "Change in base R", "Novel mR retained", "Agreement"]
    print(format_markdown_table(header, rows), flush=True)


def _train_models(
    study: Study, teacher_path: Path, student_path: Path, seed: int, directory: Path
) -> Iterator[tuple[str, _TrainedModel]]:
    """Yields the label and the model of each row of the table."""
    teacher_workdir = directory / "teacher"
    shared_overrides = f"seed={seed}", *study.shared_overrides
    teacher, _ = _train_model(study.teacher, teacher_workdir, *shared_overrides, f"data.train={teacher_path}")
    yield "Teacher", _TrainedModel(teacher)
    overrides = [
        *shared_overrides,
        f"data.train={student_path}",
        f"start={teacher_workdir}",
        f"data.novel_predicates={','.join(study.novel_predicates)}",
    ]
    for index, (label, loss_override) in enumerate(_LOSS_OVERRIDES.items()):
        yield (
            label,
            _train_model(f"{study.student} {loss_override}", directory / f"student-{index}", *overrides),
        )


def _build_config(config_spec: str, *extra_overrides: str) -> ConfigDict:
    config_name, *overrides = config_spec.split()
    overrides += [*extra_overrides, "data.validation=", "data.test="]
    return load_config(config_name, [f"--config.{override}" for override in overrides])


def _train_model(config_spec: str, workdir: Path, *overrides: str) -> _TrainedModel:
    """Trains in `workdir`, unless its log shows that the run has finished."""
    log_path = workdir.with_suffix(".log")
    if not (log_path.exists() and "The model is in" in log_path.read_text()):
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("a") as file, contextlib.redirect_stdout(file):
            run_training(_build_config(config_spec, *overrides), workdir)
    agreements = re.findall(r"agreement with the teacher (\d+)%", log_path.read_text())
    return _TrainedModel(resolve_model(workdir), float(agreements[-1]) if agreements else np.nan)


def _evaluate_model(
    model: StoredModel, ground_truth: list[SceneGraph], vocabulary: Vocabulary, study: Study
) -> list[RecallSamples]:
    """Ranks all predicates together, and returns the recall of the base and of the novel ones."""
    objects, predicates = vocabulary
    predictor = Predictor(model.with_feature_cache(), _build_config(study.student).model.dtype)
    options = OutputOptions(BOOTSTRAP_K, min_score=0)
    predictions = predictor.try_predict_stream(
        ground_truth, objects, predicates, annotation_kind=TASKS[study.task], options=options
    )
    evaluator = BootstrapEvaluator(predicates, ClassSplit("custom", novel_predicates=study.novel_predicates))
    for graph, prediction in zip(ground_truth, predictions, strict=True):
        if isinstance(prediction, InputError):
            raise prediction
        evaluator.add(graph, prediction)
    return list(
        map(
            evaluator.resample_recalls,
            (exclude_names(predicates, study.novel_predicates), study.novel_predicates),
        )
    )


if __name__ == "__main__":
    sys.exit(main())
