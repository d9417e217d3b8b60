"""The streaming evaluator: it accumulates metrics one image at a time, and returns them as a flat dict.

R@K is recall in the top K predicted relations, mR@K is its mean over predicates, and zR@K is zero-shot
recall. The graph constraint allows one predicate per ordered pair of objects; the key prefix "ng" means no
graph constraint. Novel classes are held out of training, and all others are base classes.
"""

import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ovsgg_jax.errors import InputError
from ovsgg_jax.evaluation.box_ap import BoxApAccumulator, summarize_class_aps
from ovsgg_jax.evaluation.matching import (
    ImageMatches,
    RelationMatcher,
    apply_graph_constraint,
    rank_relations,
)
from ovsgg_jax.evaluation.recall import RecallAccumulator, RecallGroup, compute_harmonic_mean
from ovsgg_jax.graphs import SPLITS, ClassSplit, SceneGraph, Triplet, deduplicate_names, normalize_name
from ovsgg_jax.graphs.box_iou import merge_duplicate_boxes

PROTOCOLS = (
    "standard",  # All predicates are ranked together, and the ground truth is used as annotated.
    "published",  # The same, after merging near-identical ground-truth boxes as OvSGTR does.
    "restricted-base",  # Ground truth and predictions keep only base predicates, as in the DPA-SGG paper.
    "restricted-novel",  # Ground truth and predictions keep only novel predicates.
)
_MAX_CACHED_TRIPLETS = 1 << 15  # VG150's test split has about 15,000 distinct triplets.

Report = dict[str, float | int | str | None]
"""Metric values by key. Metrics are floats from 0 to 1, or None where undefined. Counts are ints."""


def triplets_in(graphs: Iterable[SceneGraph]) -> set[Triplet]:
    """Returns the (subject, predicate, object) names in `graphs`, for use as `seen_triplets`."""
    # `triplet` returns a relation's three names.
    return {graph.triplet(relation) for graph in graphs for relation in graph.relations}


class Evaluator:
    """Computes recall and box average precision (AP).

    It serves predicate classification (PredCls), scene graph classification (SGCls) and scene graph detection
    (SGDet), which differ only in the contents of the prediction.

    Args:
        predicates: The vocabulary that mR averages over. Defaults to the predicates in the ground truth.
        split: If it has novel classes, the report includes the base and novel subsets.
        seen_triplets: The triplets of the training set. All others are zero-shot.
        protocol: One of `PROTOCOLS`.
        ks: The values of K at which recall is reported.
        box_ap: Whether to report box AP, the only metric whose memory grows with the number of images.
        skip_empty: Whether to exclude images with no predicted relation, instead of scoring them as 0.

    Raises:
        InputError: If `protocol` is unknown, or is restricted and `split` has no novel predicates.
    """

    def __init__(
        self,
        predicates: Iterable[str] | None = None,
        split: ClassSplit = SPLITS["closed"],
        seen_triplets: Iterable[Triplet] | None = None,
        *,
        protocol: str = "standard",
        ks: Sequence[int] = (20, 50, 100),
        box_ap: bool = False,
        skip_empty: bool = False,
    ) -> None:
        if protocol not in PROTOCOLS:
            raise InputError(f"Unknown protocol '{protocol}'. Choose from: {', '.join(PROTOCOLS)}.")
        self._is_restricted = protocol.startswith("restricted")
        if self._is_restricted and not split.novel_predicates:
            raise InputError(f"Protocol '{protocol}' needs novel predicates; split '{split.name}' has none.")
        self.split, self.ks, self.box_ap = split, ks, box_ap
        self._protocol, self._skip_empty = protocol, skip_empty
        self._vocabulary = None if predicates is None else deduplicate_names(predicates)
        self._novel_objects = set(map(normalize_name, split.novel_objects))
        self._novel_predicates = set(map(normalize_name, split.novel_predicates))
        self._seen_triplets = None if seen_triplets is None else set(map(_normalize_triplet, seen_triplets))

        self._constrained_recall = RecallAccumulator(max(ks))
        # None until a prediction has several predicates for one pair. Until then, the two rankings are equal.
        self._unconstrained_recall: RecallAccumulator | None = None
        self._box_accumulator = BoxApAccumulator()
        self._ground_truth_predicates: dict[str, str] = {}  # normalized name -> name as first written
        self._get_groups = functools.lru_cache(_MAX_CACHED_TRIPLETS)(self._register_triplet)

    def add(self, truth: SceneGraph, prediction: SceneGraph) -> ImageMatches | None:
        """Accumulates the metrics of one image.

        Args:
            truth: The ground-truth graph, with boxes in pixels of the original image.
            prediction: The predicted graph, with boxes in the same units.

        Returns:
            The image's matches, or None if the image is excluded from recall.

        Raises:
            InputError: If only some of the predicted relations have a score.
        """
        ground_truth = truth  # `truth` is the public keyword.
        if self._protocol == "published":
            ground_truth = merge_duplicate_boxes(ground_truth)
        if self._is_restricted:
            ground_truth, prediction = (
                self._filter_relations(ground_truth),
                self._filter_relations(prediction),
            )
        if self.box_ap:
            self._box_accumulator.add_image(ground_truth.objects, prediction.objects)
        if not ground_truth.relations or (self._skip_empty and not prediction.relations):
            return None

        nodes = ground_truth.objects
        relation_groups = [
            self._get_groups(nodes[edge.subject].name, edge.predicate, nodes[edge.object].name)
            for edge in ground_truth.relations
        ]
        candidates = rank_relations(prediction.relations)
        constrained_candidates = apply_graph_constraint(candidates)
        is_constraint_active = len(constrained_candidates) < len(candidates)
        if is_constraint_active and self._unconstrained_recall is None:
            self._unconstrained_recall = copy.deepcopy(self._constrained_recall)

        matcher = RelationMatcher(ground_truth, prediction, max_k=max(self.ks))
        ranks = matcher.find_match_ranks(constrained_candidates)
        self._constrained_recall.add_image(relation_groups, ranks)
        if self._unconstrained_recall is not None:
            unconstrained_ranks = matcher.find_match_ranks(candidates) if is_constraint_active else ranks
            self._unconstrained_recall.add_image(relation_groups, unconstrained_ranks)
        return ImageMatches(ground_truth, prediction, constrained_candidates, ranks, matcher)

    def result(self) -> Report:
        """Returns the metrics of the images added so far. docs/reference/metrics.md lists the keys."""
        vocabulary, image_counts = self._get_scored_predicates(), self._constrained_recall.image_counts
        report: Report = {
            "protocol": self._protocol + (", skipping empty predictions" if self._skip_empty else ""),
            "split": self.split.name,
            "images": image_counts["all", None],
            "predicates": len(vocabulary),
            "predicates_present": len(vocabulary.keys() & self._ground_truth_predicates),
        }
        if self._seen_triplets is not None:
            report["zero_shot_images"] = image_counts["zero_shot", None]
        report |= {f"{subset}/images": image_counts[subset, None] for subset in self._get_reported_subsets()}
        report |= {f"predicate/{name}/images": image_counts["all", key] for key, name in vocabulary.items()}
        report |= self._compute_recall_metrics(self._constrained_recall, prefix="")
        # With one predicate per pair, the unconstrained ranking is unknown, not equal to the constrained one.
        if self._unconstrained_recall is not None:
            report |= self._compute_recall_metrics(self._unconstrained_recall, prefix="ng")
        report |= self._compute_box_metrics()
        return report

    def list_out_of_vocabulary_predicates(self) -> list[str]:
        """Returns the ground-truth predicates that count in R but not in mR."""
        vocabulary = self._get_scored_predicates()
        return [name for key, name in self._ground_truth_predicates.items() if key not in vocabulary]

    def is_predicate_scored(self, predicate: str) -> bool:
        """Returns whether the protocol keeps relations with `predicate`."""
        is_novel = normalize_name(predicate) in self._novel_predicates
        return not self._is_restricted or is_novel == (self._protocol == "restricted-novel")

    def _filter_relations(self, graph: SceneGraph) -> SceneGraph:
        relations = tuple(edge for edge in graph.relations if self.is_predicate_scored(edge.predicate))
        return replace(graph, relations=relations)

    def _get_scored_predicates(self) -> dict[str, str]:
        """Returns the predicates that mR averages over, as a map from normalized to original name."""
        names = self._vocabulary
        if names is None:
            names = tuple(sorted(self._ground_truth_predicates.values(), key=normalize_name))
        return {normalize_name(name): name for name in names if self.is_predicate_scored(name)}

    def _register_triplet(self, subject: str, predicate: str, object_: str) -> tuple[RecallGroup, ...]:
        """Records a ground-truth `predicate`, and returns the (subset, predicate) groups of its triplet."""
        predicate_key = normalize_name(predicate)
        self._ground_truth_predicates.setdefault(predicate_key, predicate.strip())
        subsets = self._find_subsets(normalize_name(subject), predicate_key, normalize_name(object_))
        return tuple((subset, key) for subset in subsets for key in (None, predicate_key))

    def _find_subsets(self, subject: str, predicate: str, object_: str) -> Iterator[str]:
        """Yields the name of each subset that contains the normalized triplet."""
        yield "all"
        if self._seen_triplets is not None and (subject, predicate, object_) not in self._seen_triplets:
            yield "zero_shot"
        if self._novel_predicates:
            yield "novel_relation" if predicate in self._novel_predicates else "base_relation"
        # A relation between a base object and a novel object is in neither subset.
        if self._novel_objects and (subject in self._novel_objects) == (object_ in self._novel_objects):
            yield "novel_object" if subject in self._novel_objects else "base_object"

    def _get_reported_subsets(self) -> dict[str, list[str]]:
        """Returns the split's subsets, each with the predicates that its mR averages over."""
        vocabulary = list(self._get_scored_predicates())
        subsets = {}
        if self._novel_objects:
            subsets["base_object"] = subsets["novel_object"] = vocabulary
        if self._novel_predicates and not self._is_restricted:
            subsets["base_relation"] = [key for key in vocabulary if key not in self._novel_predicates]
            subsets["novel_relation"] = [key for key in vocabulary if key in self._novel_predicates]
        return subsets

    def _compute_recall_metrics(self, accumulator: RecallAccumulator, prefix: str) -> Report:
        vocabulary, subsets = self._get_scored_predicates(), self._get_reported_subsets()
        present_predicates = [key for key in vocabulary if key in self._ground_truth_predicates]
        report: Report = {}
        for k in self.ks:
            recall = accumulator.compute_recall("all", k)
            mean_recall = accumulator.compute_mean_recall("all", k, vocabulary)
            report[f"{prefix}R@{k}"] = recall
            report[f"{prefix}mR@{k}"] = mean_recall
            report[f"{prefix}mR_present@{k}"] = accumulator.compute_mean_recall("all", k, present_predicates)
            report[f"{prefix}F1@{k}"] = compute_harmonic_mean(recall, mean_recall)
            if self._seen_triplets is not None:
                report[f"{prefix}zR@{k}"] = accumulator.compute_recall("zero_shot", k)
            for subset, predicates in subsets.items():
                report[f"{subset}/{prefix}R@{k}"] = accumulator.compute_recall(subset, k)
                report[f"{subset}/{prefix}mR@{k}"] = accumulator.compute_mean_recall(subset, k, predicates)
            for key, name in vocabulary.items():
                report[f"predicate/{name}/{prefix}R@{k}"] = accumulator.compute_recall("all", k, key)
        return report

    def _compute_box_metrics(self) -> Report:
        class_aps = self._box_accumulator.compute_class_aps()
        if not class_aps:
            return {}
        groups = {"": list(class_aps.values())}
        if self._novel_objects:
            groups["base_object/"] = [ap for key, ap in class_aps.items() if key not in self._novel_objects]
            groups["novel_object/"] = [ap for key, ap in class_aps.items() if key in self._novel_objects]
        return {
            prefix + metric: value
            for prefix, group in groups.items()
            for metric, value in summarize_class_aps(group).items()
        }


def _normalize_triplet(triplet: Triplet) -> Triplet:
    subject, predicate, object_ = triplet
    return normalize_name(subject), normalize_name(predicate), normalize_name(object_)
