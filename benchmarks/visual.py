"""Measures a model on V-COCO: triplet mAP, recall at the default thresholds, or recall of paraphrases.

python -m benchmarks.visual triplet-map GRAPHS [--model M] [--black]
python -m benchmarks.visual defaults GRAPHS [--model M] [--stride 5]
python -m benchmarks.visual predicates GRAPHS [--model M] [--queries CSV]
"""

import argparse
import csv
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import PIL.Image

import ovsgg_jax
from ovsgg_jax.datasets.images import DecodedImage
from ovsgg_jax.graphs import Node, SceneGraph, read_graphs
from ovsgg_jax.graphs.box_iou import compute_iou
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.weights.hub import resolve_model

_MIN_POSITIVES = 5
_MATCH_IOU = 0.5
_PERSON = "person"
_QUERIES_PATH = Path(__file__).with_name("visual_predicate_queries.csv")  # written by a language model
_IMAGES_PER_RELATION = 4


def compute_triplet_map(ground_truths: Iterable[SceneGraph], predictions: Iterable[SceneGraph]) -> float:
    """Returns the mean AP over each (predicate, object class) that has at least `_MIN_POSITIVES` positives.

    Args:
        ground_truths: The annotations.
        predictions: A score for every predicate of every pair of the same objects. Only pairs whose subject
            is a person count.
    """
    scored_labels = defaultdict(list)
    for ground_truth, prediction in zip(ground_truths, predictions, strict=True):
        positives = {(edge.subject, edge.predicate, edge.object) for edge in ground_truth.relations}
        for edge in prediction.relations:
            if ground_truth.objects[edge.subject].name == _PERSON:
                is_positive = (edge.subject, edge.predicate, edge.object) in positives
                scored_labels[edge.predicate, ground_truth.objects[edge.object].name].append(
                    (edge.score, is_positive)
                )
    average_precisions = []
    for rows in scored_labels.values():
        scores, labels = np.array(rows).T
        labels = labels[np.argsort(-scores, kind="stable")]
        if labels.sum() >= _MIN_POSITIVES:
            precisions = np.cumsum(labels) / np.arange(1, len(labels) + 1)
            average_precisions.append(precisions[labels > 0].mean())
    return float(np.mean(average_precisions))


def summarize_predictions(
    ground_truths: Sequence[SceneGraph], predictions: Sequence[SceneGraph]
) -> dict[str, float]:
    """Returns per-image statistics of `predictions`. Boxes of any class match `ground_truths` at IoU 0.5."""
    rows = []
    for ground_truth, prediction in zip(ground_truths, predictions, strict=True):
        expected_pairs, actual_pairs = (
            [(graph.objects[edge.subject], graph.objects[edge.object]) for edge in graph.relations]
            for graph in (ground_truth, prediction)
        )
        people = [node for node in prediction.objects if node.name == _PERSON]
        has_person = any(_is_match(subject, node) for subject, _ in expected_pairs for node in people)
        has_pair = any(
            all(map(_is_match, expected, actual)) for expected in expected_pairs for actual in actual_pairs
        )
        rows.append((has_person, has_pair, not actual_pairs, len(actual_pairs)))
    titles = (
        "an annotated subject is detected",
        "an annotated pair is related",
        "no relation",
        "relations per image",
    )
    return dict(zip(titles, np.mean(rows, axis=0).tolist(), strict=True))


def measure_query_recall(
    predictor: Predictor, graphs: Sequence[SceneGraph], queries: Sequence[dict[str, str]]
) -> dict[str, float]:
    """Returns the recall of each kind of query at the default thresholds, when it is the only predicate.

    Args:
        predictor: The model.
        graphs: The annotations. An image counts only if the annotated predicate itself is predicted.
        queries: Rows with a "predicate" and an "object" of `graphs`, a "query" and its "kind". The kind
            "inverse" relates the object to the subject. A "nonsense" query counts if any pair gets it.
    """

    def is_predicted(graph: SceneGraph, subject: Node, predicate: str, object_: Node) -> bool:
        prediction = predictor.predict(str(graph.image), predicates=[predicate])
        return any(
            _is_match(subject, prediction.objects[edge.subject])
            and _is_match(object_, prediction.objects[edge.object])
            for edge in prediction.relations
        )

    outcomes = defaultdict(list)
    for (predicate, object_name), rows in itertools.groupby(
        queries, lambda row: (row["predicate"], row["object"])
    ):
        # `graph.triplet` returns the (subject, predicate, object) names of a relation.
        annotated_pairs = (
            (graph, graph.objects[edge.subject], graph.objects[edge.object])
            for graph in graphs
            for edge in graph.relations
            if graph.triplet(edge) == (_PERSON, predicate, object_name)
        )
        detected_pairs = (
            pair for pair in annotated_pairs if is_predicted(pair[0], pair[1], predicate, pair[2])
        )
        for (graph, subject, object_), row in itertools.product(
            itertools.islice(detected_pairs, _IMAGES_PER_RELATION), rows
        ):
            first, second = (object_, subject) if row["kind"] == "inverse" else (subject, object_)
            if row["kind"] == "nonsense":
                outcome = bool(predictor.predict(str(graph.image), predicates=[row["query"]]).relations)
            else:
                outcome = is_predicted(graph, first, row["query"], second)
            outcomes[row["kind"]].append(outcome)
    return {f"{kind} ({len(values)} trials)": float(np.mean(values)) for kind, values in outcomes.items()}


def _is_match(expected: Node, actual: Node) -> bool:
    return compute_iou(expected.box, actual.box, inclusive=False) >= _MATCH_IOU


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measurement", choices=("triplet-map", "defaults", "predicates"))
    parser.add_argument("graphs", type=Path, help="a graph file of V-COCO images")
    parser.add_argument("--model", default=ovsgg_jax.DEFAULT_MODEL, help="as in `ovsgg predict`")
    parser.add_argument("--stride", type=int, default=1, help="use every Nth graph")
    parser.add_argument("--black", action="store_true", help="triplet-map: replace each image by a black one")
    parser.add_argument(
        "--queries", type=Path, default=_QUERIES_PATH, help="predicates: a CSV file like the default"
    )
    arguments = parser.parse_args()
    model, graphs = ovsgg_jax.load(arguments.model), list(read_graphs(arguments.graphs))[:: arguments.stride]
    if arguments.measurement == "defaults":
        _print_values(summarize_predictions(graphs, list(model.predict_many(graphs))))
        return
    if arguments.measurement == "predicates":
        with arguments.queries.open(encoding="utf-8") as file:
            queries = list(csv.DictReader(file))
        _print_values(
            measure_query_recall(
                Predictor(resolve_model(arguments.model).with_feature_cache()), graphs, queries
            )
        )
        return
    predicates = sorted({edge.predicate for graph in graphs for edge in graph.relations})
    max_pair_count = max(len(graph.objects) for graph in graphs) ** 2
    black_images = (DecodedImage(graph, PIL.Image.new("RGB", (8, 8))) for graph in graphs)
    predictions = model.predict_many(
        black_images if arguments.black else graphs,
        objects=sorted({node.name for graph in graphs for node in graph.objects}),
        predicates=predicates,
        given="objects",
        top_k=max_pair_count * len(predicates),
        min_score=0,
        predicates_per_pair=len(predicates),
    )
    print(f"triplet mAP on {len(graphs)} images: {compute_triplet_map(graphs, predictions):.1%}")


def _print_values(values: dict[str, float]) -> None:
    for title, value in values.items():
        print(f"{title}: {value:.3f}")


if __name__ == "__main__":
    main()
