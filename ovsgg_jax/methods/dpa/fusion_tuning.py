"""Evaluates several fusion configs on the same branch scores, and selects one on validation data.

A fusion config has the weights and temperatures that combine DPA-SGG's branches. `BranchScores` defines the
global, local, name and layout branches.
"""

import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from ovsgg_jax.detectors.detections import ScoreThresholds
from ovsgg_jax.evaluation import Evaluator, Report
from ovsgg_jax.graphs import Names
from ovsgg_jax.inference.postprocessing import OutputOptions, build_scene_graph
from ovsgg_jax.methods.dpa.image_encoding import EncodedImage
from ovsgg_jax.methods.dpa.model import DpaModel
from ovsgg_jax.methods.dpa.network import BranchScores, FusionConfig
from ovsgg_jax.methods.dpa.predictor import rank_pairs
from ovsgg_jax.methods.dpa.prompt_scorer import PromptScorer
from ovsgg_jax.weights.dual_encoder import DualEncoder

ScoredImage = tuple[EncodedImage, BranchScores | None]
"""An image and its branch scores, which are None if the image file is unreadable."""

MAX_TUNING_IMAGES = 1000
_GLOBAL_TEMPERATURES = 0.03, 0.1, 0.25, 1.0
_NAME_WEIGHTS = 0.0, 0.1, 0.2, 0.35, 0.5
_LAYOUT_WEIGHTS = 0.0, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0
_OUTPUT_OPTIONS = OutputOptions(100, min_score=0)
_NO_THRESHOLDS = ScoreThresholds(0, 0)


def score_images(
    model: DpaModel, encoder: DualEncoder, images: Sequence[EncodedImage], predicates: Names
) -> Iterator[ScoredImage]:
    """Yields each of `images` with the branch scores of `model` and its `encoder` for `predicates`."""
    scorer = PromptScorer(model, encoder)
    # Encoding all classes' prompts in one call needs less padding than one call per image.
    scorer.embed_local_prompts([name for image in images for name in image.class_names], predicates)
    for image in images:
        scores = None
        if image.embeddings is not None:
            aspect_ratio = image.graph.width / image.graph.height
            scores = scorer.compute_branch_scores(
                image.embeddings, image.detections, aspect_ratio, image.class_names, predicates
            )
        yield image, scores


def evaluate_fusions(
    scored_images: Iterable[ScoredImage], trials: Sequence[tuple[FusionConfig, Evaluator]], predicates: Names
) -> list[Report]:
    """Evaluates PredCls for several fusion configs in one pass over the images.

    Args:
        scored_images: The output of `score_images`. The relations of an unreadable image count as missed.
        trials: Pairs of a fusion config and the new evaluator that receives its predictions.
        predicates: The predicates of the branch scores.

    Returns:
        One report per trial.
    """
    candidate_masks = [
        np.array([evaluator.is_predicate_scored(name) for name in predicates]) for _, evaluator in trials
    ]
    for (ground_truth, detections, class_names, _), scores in scored_images:
        for (fusion, evaluator), candidate_mask in zip(trials, candidate_masks, strict=True):
            prediction = dataclasses.replace(ground_truth, relations=())
            if scores is not None:
                pairs = jax.device_get(
                    rank_pairs(detections, scores, fusion, candidate_mask, _OUTPUT_OPTIONS.top_k)
                )
                prediction = build_scene_graph(
                    prediction, detections, pairs, class_names, predicates, _OUTPUT_OPTIONS, _NO_THRESHOLDS
                )
            evaluator.add(ground_truth, prediction)
    return [evaluator.result() for _, evaluator in trials]


def tune_fusion(
    model: DpaModel,
    encoder: DualEncoder,
    validation_images: Sequence[EncodedImage],
    predicates: Names,
) -> DpaModel:
    """Selects the global temperature, the name weight and the layout weight in turn, on base predicates.

    Args:
        model: The model to tune.
        encoder: Its frozen encoder.
        validation_images: Images with base-class annotations. If there are none, `model` is returned as is.
        predicates: The base predicates.

    Returns:
        `model` with the selected fusion config.
    """
    if not validation_images:
        return model
    scored_images = list(score_images(model, encoder, validation_images, predicates))

    def select_best_fusion(fusions: Sequence[FusionConfig], metrics: Sequence[str] = ("R",)) -> FusionConfig:
        trials = [(fusion, Evaluator(predicates)) for fusion in fusions]
        recalls = [
            statistics.fmean(float(report[f"{metric}@{k}"] or 0) for metric in metrics for k in (20, 50, 100))
            for report in evaluate_fusions(scored_images, trials, predicates)
        ]
        return fusions[int(np.argmax(recalls))]

    paper_fusion = dataclasses.replace(model.fusion, layout_weight=0.0, name_weight=None)
    fusion = select_best_fusion(
        [
            dataclasses.replace(paper_fusion, global_temperature=temperature)
            for temperature in (model.fusion.temperature, *_GLOBAL_TEMPERATURES)
        ]
    )
    if model.config.mean_embedding_dim:
        # The rare base predicates, which mean recall (mR) weights equally, approximate the novel ones.
        fusion = select_best_fusion(
            [dataclasses.replace(fusion, name_weight=weight) for weight in _NAME_WEIGHTS], metrics=("R", "mR")
        )
    if model.layout is not None:
        fusion = select_best_fusion(
            [dataclasses.replace(fusion, layout_weight=weight) for weight in _LAYOUT_WEIGHTS]
        )
    return dataclasses.replace(model, fusion=fusion)
