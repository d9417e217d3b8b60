"""Scene graph detection recall (SGDet R@50) with a bootstrap interval, and precision by score bin."""

import argparse
import dataclasses
from collections import Counter
from pathlib import Path

import numpy as np

from ovsgg_jax.evaluation import Evaluator
from ovsgg_jax.graphs import SceneGraph, read_graphs

_BIN_LOWER_BOUNDS = (0.1, 0.25, 0.35, 0.45)
_BOOTSTRAP_SAMPLE_COUNT = 10_000


def main() -> None:
    """Prints the recall and the score bins of the prediction file on the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.photos", description=__doc__)
    parser.add_argument("truth", type=Path, help="ground-truth graph file")
    parser.add_argument(
        "predictions", type=Path, help="output of `ovsgg predict TRUTH --top-k 100 --min-score 0`"
    )
    arguments = parser.parse_args()
    pairs = list(zip(read_graphs(arguments.truth), read_graphs(arguments.predictions), strict=True))

    recalls = [
        _compute_recall(ground_truth, prediction)
        for ground_truth, prediction in pairs
        if ground_truth.relations
    ]
    means = np.random.default_rng(0).choice(recalls, (_BOOTSTRAP_SAMPLE_COUNT, len(recalls))).mean(axis=1)
    lower, upper = np.percentile(means, [2.5, 97.5])
    print(f"R@50 on {len(recalls)} images: {np.mean(recalls):.1%} (95% interval {lower:.1%} to {upper:.1%})")

    predicted_counts: Counter[int] = Counter()
    matched_counts: Counter[int] = Counter()
    for ground_truth, prediction in pairs:
        for relation in prediction.relations:
            bin_index = int(np.searchsorted(_BIN_LOWER_BOUNDS, relation.score or 0, "right")) - 1
            single_relation_graph = dataclasses.replace(prediction, relations=(relation,))
            predicted_counts[bin_index] += 1
            matched_counts[bin_index] += _compute_recall(ground_truth, single_relation_graph) > 0
    for bin_index, lower_bound in enumerate(_BIN_LOWER_BOUNDS):
        matched_count, predicted_count = matched_counts[bin_index], predicted_counts[bin_index]
        print(f"scores from {lower_bound}: {matched_count} of {predicted_count} are annotated")


def _compute_recall(ground_truth: SceneGraph, prediction: SceneGraph) -> float:
    evaluator = Evaluator(ks=(50,))
    evaluator.add(ground_truth, prediction)
    return float(evaluator.result()["R@50"] or 0)


if __name__ == "__main__":
    main()
