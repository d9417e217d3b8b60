"""Recall of several models on several graph files, each with its own classes as the vocabulary."""

import argparse
from pathlib import Path

from ovsgg_jax.evaluation import Evaluator
from ovsgg_jax.graphs import SceneGraph, read_graphs
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.training.model_evaluation import TASKS
from ovsgg_jax.training.vocabulary import collect_vocabulary
from ovsgg_jax.weights.hub import resolve_model

_METRIC_NAMES = ("R@20", "R@50", "mR@50")


def main() -> None:
    """Prints one line of metrics for each model, graph file and task on the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretraining", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="graph files")
    parser.add_argument("--models", nargs="+", required=True, help="model names, directories or workdirs")
    parser.add_argument(
        "--tasks", nargs="+", choices=TASKS, default=["predcls", "sgdet"], help="default: predcls sgdet"
    )
    arguments = parser.parse_args()
    for model_name in arguments.models:
        predictor = Predictor(resolve_model(model_name).with_feature_cache())
        for graph_path in arguments.files:
            graphs = list(read_graphs(graph_path))
            for task in arguments.tasks:
                print(
                    f"{model_name}  {graph_path}  {task}  {_evaluate_task(predictor, graphs, task)}",
                    flush=True,
                )


def _evaluate_task(predictor: Predictor, graphs: list[SceneGraph], task: str) -> str:
    """Returns the formatted metrics of `predictor` on `graphs`."""
    objects, predicates = collect_vocabulary(graphs)
    predictions = predictor.predict_many(
        graphs, objects, predicates, given=TASKS[task], top_k=100, min_score=0
    )
    evaluator = Evaluator(predicates)
    for ground_truth, prediction in zip(graphs, predictions, strict=True):
        evaluator.add(ground_truth, prediction)
    metrics = evaluator.result()
    return "  ".join(f"{name} {metrics[name]:.1%}" for name in _METRIC_NAMES)


if __name__ == "__main__":
    main()
