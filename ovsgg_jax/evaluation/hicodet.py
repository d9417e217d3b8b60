"""HICO-DET's mean average precision (Chao et al., WACV 2018), in its default setting."""

import json
import statistics
from functools import partial
from importlib.resources import files

import numpy as np

from ovsgg_jax.evaluation.evaluator import Report
from ovsgg_jax.evaluation.relation_ap import (
    PrecisionCurve,
    RelationApAccumulator,
    build_box_pairs,
    compute_min_iou,
    rank_scored_relations,
)
from ovsgg_jax.graphs import SceneGraph, Triplet

_CLASS_COUNT = 600
_IOU_THRESHOLD = 0.5
# Floating-point rounding puts three thresholds just above 0.3, 0.6 and 0.7, which affects AP. The official
# evaluation code has the same rounding when it runs in GNU Octave.
_RECALL_THRESHOLDS = np.arange(11) * 0.1


class HicoDetEvaluator:
    """Computes the mean AP of the ground truth's triplet classes: all, rare and non-rare."""

    def __init__(self) -> None:
        self._accumulator = RelationApAccumulator[Triplet](
            lambda triplet: triplet, lambda overlap: overlap >= _IOU_THRESHOLD
        )

    def add(self, truth: SceneGraph, prediction: SceneGraph) -> None:
        """Accumulates one image's `truth` and `prediction`. Raises InputError if a relation has no score."""
        # The official code computes widths as x2 - x1 + 1. The HICO-DET reader has already added that pixel.
        self._accumulator.add_image(
            build_box_pairs(truth, truth.relations),
            build_box_pairs(prediction, rank_scored_relations(prediction)),
            partial(compute_min_iou, inclusive=False),
        )

    def result(self) -> Report:
        """Returns the mean AP and the class count of each subset. The mean of no classes is None."""
        accumulator, rare_classes = self._accumulator, read_rare_classes()
        class_aps = {
            key: _compute_11_point_ap(accumulator.compute_curve(key))
            for key in accumulator.ground_truth_counts
        }
        report: Report = {}
        for subset, values in (
            ("full", list(class_aps.values())),
            ("rare", [ap for key, ap in class_aps.items() if key in rare_classes]),
            ("non_rare", [ap for key, ap in class_aps.items() if key not in rare_classes]),
        ):
            report[f"hicodet/mAP_{subset}"] = statistics.fmean(values) if values else None
            report[f"hicodet/classes_{subset}"] = len(values)
        return report

    def list_warnings(self) -> list[str]:
        """Returns the reasons why the result is not comparable with published ones."""
        if (class_count := len(self._accumulator.ground_truth_counts)) == _CLASS_COUNT:
            return []
        return [
            f"mAP averages over {class_count} ground-truth classes. HICO-DET's test set has {_CLASS_COUNT}."
        ]


def read_rare_classes() -> frozenset[Triplet]:
    """Returns the 138 classes that have fewer than 10 instances in HICO-DET's training set."""
    objects_by_verb = json.loads(
        files("ovsgg_jax.evaluation").joinpath("hicodet_rare_classes.json").read_bytes()
    )
    return frozenset(("person", verb, name) for verb, names in objects_by_verb.items() for name in names)


def _compute_11_point_ap(curve: PrecisionCurve) -> float:
    indices = np.searchsorted(curve.recall, _RECALL_THRESHOLDS)
    return float(np.append(curve.precision, 0)[indices].mean())
