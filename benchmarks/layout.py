"""Cross-validates the layout scorer on VRD's training annotations.

Reads the output of `python -m data_prep.layout`, and trains nine models, which later runs reuse.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
"""

import argparse
import contextlib
import csv
import dataclasses
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from data_prep.layout import FOLD_COUNT, get_fold
from ovsgg_jax.evaluation import Evaluator, triplets_in
from ovsgg_jax.graphs import Relation, SceneGraph, read_graphs, write_graphs
from ovsgg_jax.methods.layout.config import build_layout_config
from ovsgg_jax.methods.layout.model import LayoutModel
from ovsgg_jax.methods.layout.network import LayoutScorer
from ovsgg_jax.methods.visual.model import build_resolver, encode_resolved_predicates
from ovsgg_jax.training.trainer import run_training
from ovsgg_jax.training.vocabulary import collect_vocabulary
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.owlvit import load_owlvit
from ovsgg_jax.weights.sentence_encoder import SentenceEncoder

VARIANTS_PATH = Path(__file__).with_name("layout_predicate_variants.csv")  # written by a language model
# "person" is in most relations, and each of the others has a near-synonym among VRD's classes.
_NEVER_HELD_OUT_OBJECTS = (
    "person,tree,trees,shoe,shoes,plane,airplane,road,street,luggage,suitcase,glasses,sunglasses,"
    "can,trash can,coat,jacket,pants,jeans,computer,laptop,table,desk,stove,oven"
)
_HELD_OUT_OBJECT_COUNT = 30
_HELD_OUT_SAMPLE_COUNT = 3  # The result varies strongly with the choice of held-out classes.
_PADDED_BOX_COUNT = 24  # VRD has at most 21 boxes per image.
_SCORE_BINS = ((0, 0.1), (0.1, 0.2), (0.2, 0.3), (0.3, 0.5), (0.5, 0.7), (0.7, 1))


class _CrossValidation:
    """VRD's folds from `data_directory`, and the models in `runs_directory` that are trained on them."""

    def __init__(self, data_directory: Path, runs_directory: Path) -> None:
        self._data_directory, self._runs_directory = data_directory, runs_directory
        self.graphs = list(read_graphs(data_directory / "vrd.jsonl"))
        self.objects, self.predicates = collect_vocabulary(self.graphs)
        self.folds = [
            [graph for graph in self.graphs if get_fold(graph) == fold] for fold in range(FOLD_COUNT)
        ]

    def train_model(self, run_name: str, test_fold: int, **novel_classes: Sequence[str]) -> LayoutModel:
        """Trains on all folds but `test_fold`. The keys of `novel_classes` are keys of `config.data`."""
        workdir = self._runs_directory / run_name
        write_graphs(
            workdir / "train.jsonl", (graph for graph in self.graphs if get_fold(graph) != test_fold)
        )
        config = build_layout_config()
        config.data.train = str(workdir / "train.jsonl")
        # `data.extra` is the file of partially annotated graphs.
        config.data.extra = str(self._data_directory / "vcoco.jsonl")
        # `data.wording` is the file of text-only triplets.
        config.data.wording = str(self._data_directory / "factual.csv")
        config.data.update({key: ",".join(names) for key, names in novel_classes.items()})
        with contextlib.redirect_stdout(io.StringIO()):
            run_training(config, workdir)
        model = resolve_model(workdir)
        assert isinstance(model, LayoutModel)
        return model


def main() -> None:
    """Prints the cross-validation results, then the generalization results on fold 0."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layout", description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=Path("data/layout"), help="annotation directory (default: %(default)s)"
    )
    parser.add_argument(
        "--runs",
        type=Path,
        default=Path("runs/layout-benchmark"),
        help="directory of the training runs (default: %(default)s)",
    )
    arguments = parser.parse_args()
    cross_validation = _CrossValidation(arguments.data, arguments.runs)
    model, predictions = _report_folds(cross_validation)
    _report_predicate_variants(cross_validation, model, predictions)
    _report_novel_objects(cross_validation, predictions)
    _report_novel_predicates(cross_validation, model)


def _report_folds(cross_validation: _CrossValidation) -> tuple[LayoutModel, list[SceneGraph]]:
    """Prints the recall of each fold, and returns the model and the predictions of fold 0."""
    print("PredCls R@50 / mR@50, with the graph constraint, over all pairs")
    models, predictions, recalls = [], [], []
    for fold, graphs in enumerate(cross_validation.folds):
        models.append(cross_validation.train_model(f"fold-{fold}", fold))
        predictions.append(_predict_relations(models[fold], graphs, cross_validation.predicates))
        recalls.append(_compute_recalls(graphs, predictions[fold], cross_validation.predicates))
        predicate_count = len(collect_vocabulary(graphs)[1])
        _print_recalls(f"fold {fold}: {len(graphs)} images, {predicate_count} predicates", recalls[fold])
    _print_recalls("mean", np.mean(recalls, axis=0))
    _print_recalls("standard deviation", np.std(recalls, axis=0, ddof=1))
    _print_calibration(
        [graph for graphs in cross_validation.folds for graph in graphs],
        [graph for graphs in predictions for graph in graphs],
    )
    return models[0], predictions[0]


def _report_predicate_variants(
    cross_validation: _CrossValidation, model: LayoutModel, reference_predictions: list[SceneGraph]
) -> None:
    graphs, predicates = cross_validation.folds[0], cross_validation.predicates
    reference_recalls = _compute_recalls(graphs, reference_predictions, predicates)
    print("Fold 0, with every predicate replaced by a variant")
    with VARIANTS_PATH.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for column in list(rows[0])[1:]:
        variants = {row["predicate"]: row[column] for row in rows}
        predictions = _predict_relations(model, graphs, list(variants), variants)
        _print_recalls(column, _compute_recalls(graphs, predictions, predicates), reference_recalls)


def _report_novel_objects(
    cross_validation: _CrossValidation, reference_predictions: list[SceneGraph]
) -> None:
    graphs, predicates = cross_validation.folds[0], cross_validation.predicates
    candidates = [name for name in cross_validation.objects if name not in _NEVER_HELD_OUT_OBJECTS.split(",")]
    for seed in range(_HELD_OUT_SAMPLE_COUNT):
        rng = np.random.default_rng(seed)
        novel_objects = sorted(rng.choice(candidates, _HELD_OUT_OBJECT_COUNT, replace=False).tolist())
        print(f"Fold 0, on the relations of these objects: {', '.join(novel_objects)}")
        model = cross_validation.train_model(f"novel-objects-{seed}", 0, novel_objects=novel_objects)
        predictions, class_filter = _predict_relations(model, graphs, predicates), (novel_objects, ())
        reference_recalls = _compute_recalls(graphs, reference_predictions, predicates, class_filter)
        _print_recalls("seen in training", reference_recalls)
        recalls = _compute_recalls(graphs, predictions, predicates, class_filter)
        _print_recalls("held out", recalls, reference_recalls)


def _report_novel_predicates(cross_validation: _CrossValidation, reference_model: LayoutModel) -> None:
    graphs, predicates = cross_validation.folds[0], cross_validation.predicates
    counts = Counter(edge.predicate for graph in cross_validation.graphs for edge in graph.relations)
    novel_predicates = [name for name, _ in counts.most_common()[4::4]]
    print(f"Fold 0, on these predicates (mR over these): {', '.join(novel_predicates)}")
    held_out_model = cross_validation.train_model("novel-predicates", 0, novel_predicates=novel_predicates)
    for label, model, vocabulary in (
        ("seen in training, all 70 predicates", reference_model, predicates),
        ("held out, all 70 predicates", held_out_model, predicates),
        ("seen in training, held-out predicates only", reference_model, novel_predicates),
        ("held out, held-out predicates only", held_out_model, novel_predicates),
    ):
        predictions = _predict_relations(model, graphs, vocabulary)
        _print_recalls(label, _compute_recalls(graphs, predictions, novel_predicates, ((), novel_predicates)))

    base_predicates = [name for name in predicates if name not in novel_predicates]
    for label, vocabulary in (("all 70 predicates", predicates), ("base predicates only", base_predicates)):
        print(f"With the visual scorer's predicate resolution, {label}")
        predictions = _predict_relations(held_out_model, graphs, vocabulary, resolves_paraphrases=True)
        for group, names in (("held out", novel_predicates), ("seen in training", base_predicates)):
            _print_recalls(group, _compute_recalls(graphs, predictions, names, ((), names)))


def _predict_relations(
    model: LayoutModel,
    graphs: Sequence[SceneGraph],
    predicates: Sequence[str],
    variants: Mapping[str, str] | None = None,
    resolves_paraphrases: bool = False,
) -> list[SceneGraph]:
    """Predicts the top predicate of each pair.

    `variants` maps each predicate to the text that is embedded instead of its name. With
    `resolves_paraphrases`, each text is first mapped to similar trained predicates, as in the visual scorer.
    """
    embed_texts, objects = load_owlvit().embed_texts, collect_vocabulary(graphs)[0]
    object_embeddings = dict(zip(objects, model.encode_objects(objects, embed_texts), strict=True))
    predicate_texts = [variants[name] if variants else name for name in predicates]
    predicate_embeddings, confidences = model.encode_predicates(predicate_texts, embed_texts), np.ones(1)
    if resolves_paraphrases:
        resolver = build_resolver(model, (), SentenceEncoder().embed_texts)
        encodings = encode_resolved_predicates(
            resolver.resolve_predicates(predicate_texts), model, (), embed_texts
        )
        predicate_embeddings, confidences = encodings[:, :-1], encodings[:, -1]
    predicate_mask = np.ones(len(predicates), bool)
    score_pairs: Any = jax.jit(LayoutScorer(model.config).apply)
    variables = jax.device_put({"params": model.params})
    predictions = []
    for graph in graphs:
        box_count, aspect_ratio = len(graph.objects), graph.width / graph.height
        embeddings = np.array([object_embeddings[node.name] for node in graph.objects])
        boxes = np.clip([node.box for node in graph.objects] / np.tile((graph.width, graph.height), 2), 0, 1)
        padded_inputs = (np.pad(x, ((0, _PADDED_BOX_COUNT - box_count), (0, 0))) for x in (embeddings, boxes))
        scores = confidences * np.asarray(
            score_pairs(variables, *padded_inputs, aspect_ratio, predicate_embeddings, predicate_mask)
        )
        relations = tuple(
            Relation(i, predicates[int(scores[i, j].argmax())], j, float(scores[i, j].max()))
            for i, j in np.ndindex(box_count, box_count)
            if i != j
        )
        predictions.append(dataclasses.replace(graph, relations=relations))
    return predictions


def _compute_recalls(
    ground_truths: Sequence[SceneGraph],
    predictions: Sequence[SceneGraph],
    predicates: Sequence[str],
    class_filter: tuple[Sequence[str], Sequence[str]] | None = None,
) -> np.ndarray:
    """Returns R@50 and mR@50 in percent.

    With `class_filter`, only the ground-truth triplets that contain one of its objects or predicates count.
    """
    evaluator = Evaluator(predicates, ks=(50,))
    for graph, prediction in zip(ground_truths, predictions, strict=True):
        # These are the triplets that remain once the classes of `class_filter` are removed.
        excluded_triplets = set() if class_filter is None else triplets_in([graph.without(*class_filter)])
        # `graph.triplet` returns the (subject, predicate, object) names of a relation.
        relations = tuple(edge for edge in graph.relations if graph.triplet(edge) not in excluded_triplets)
        evaluator.add(dataclasses.replace(graph, relations=relations), prediction)
    metrics = evaluator.result()
    return 100 * np.array([metrics["R@50"], metrics["mR@50"]], float)


def _print_recalls(label: str, recalls: np.ndarray, reference_recalls: np.ndarray | None = None) -> None:
    suffix = (
        "" if reference_recalls is None else f"  ({recalls[0] / reference_recalls[0]:.1%} of reference R@50)"
    )
    print(f"  {label:<44} {recalls[0]:5.1f} / {recalls[1]:4.1f}{suffix}", flush=True)


def _print_calibration(ground_truths: Sequence[SceneGraph], predictions: Sequence[SceneGraph]) -> None:
    rows = []
    for graph, prediction in zip(ground_truths, predictions, strict=True):
        annotated_edges = {(edge.subject, edge.predicate, edge.object) for edge in graph.relations}
        rows += [
            (edge.score, (edge.subject, edge.predicate, edge.object) in annotated_edges)
            for edge in prediction.relations
        ]
    scores, is_annotated = np.array(rows).T
    print("Top predicate of each pair: its score, and the fraction of those triplets that is annotated")
    for lower, upper in _SCORE_BINS:
        is_in_bin = (lower <= scores) & (scores < upper)
        print(f"  {lower} to {upper}: {is_in_bin.sum():,} pairs, {is_annotated[is_in_bin].mean():.0%}")


if __name__ == "__main__":
    main()
