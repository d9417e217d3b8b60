"""Distillation retains the predicates that only the teacher was trained on.

The edge head is OvSGTR's relation classifier. Its loss terms are "edge" (on annotations) and "retain" (on the
teacher's scores). Agreement is the fraction of the teacher's unannotated predictions that the student keeps.
"""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy.special import expit, rel_entr

from benchmarks.retention import SHAPES_STUDY, write_shape_annotations
from ovsgg_jax.datasets import shapes
from ovsgg_jax.graphs import VG150_PREDICATES
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.methods.ovsgtr.distillation import (
    build_loss_config,
    build_prompt_sampler,
    get_teacher_predicates,
)
from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.methods.ovsgtr.losses.edges import SampledPairs
from ovsgg_jax.methods.ovsgtr.losses.retention import EdgeOutput, PredicateTokens, compute_text_head_sums
from ovsgg_jax.methods.ovsgtr_owlvit.initialization import build_initial_params
from ovsgg_jax.models.inputs import PADDING
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.owlvit import load_owlvit
from tests.tiny_model import build_random_model
from tests.training.runs import build_arguments, read_metrics, run_main

NOVEL_PREDICATES = SHAPES_STUDY.novel_predicates


class HeadRun(NamedTuple):
    workdir: Path
    base_mean_recall: float
    novel_mean_recall: float
    stdout: str

    @property
    def final_agreement(self):
        return int(re.findall(r"agreement with the teacher (\d+)%", self.stdout)[-1])


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shapes, "SPLIT_SIZES", {"pretraining": 20, "train": 60, "test": 40})
        for split_name in shapes.SPLIT_SIZES:
            write_shape_annotations(directory, split_name)
    return directory


def train_edge_head(data_directory, split_name, workdir, *overrides):
    splits = (
        f"data.train={data_directory}/{split_name}-verbs.jsonl",
        f"data.test={data_directory}/test-verbs.jsonl",
    )
    overrides = *splits, "model.image_features=False", "model.name_width=16", "steps=400", *overrides
    stdout = run_main(*build_arguments("ovsgtr_owlvit:tiny", workdir, *overrides))
    metrics = read_metrics(workdir)
    recalls = {name: metrics[f"predicate/{name}/R@50"] for name in resolve_model(workdir).trained_predicates}
    novel_recalls = [recalls.pop(name) for name in NOVEL_PREDICATES]
    return HeadRun(workdir, np.mean(list(recalls.values())), np.mean(novel_recalls), stdout)


@pytest.fixture(scope="module")
def teacher(data_directory):
    return train_edge_head(data_directory, "pretraining", data_directory / "teacher")


@pytest.mark.slow
def test_score_distillation_retains_more_novel_recall_than_feature_distillation(
    data_directory, teacher, tmp_path
):
    # `start` is the config key of the initial checkpoint.
    overrides = f"start={teacher.workdir}", f"data.novel_predicates={','.join(NOVEL_PREDICATES)}"
    overrides += ("compare_every=400",)  # Only the final agreement is compared.
    default_run = train_edge_head(data_directory, "train", tmp_path / "default", *overrides)
    published_loss_run = train_edge_head(
        data_directory, "train", tmp_path / "published", *overrides, "loss.distillation=features"
    )
    assert default_run.base_mean_recall > teacher.base_mean_recall
    assert (
        default_run.novel_mean_recall
        >= 0.9 * teacher.novel_mean_recall
        > published_loss_run.novel_mean_recall
    )
    assert default_run.final_agreement > published_loss_run.final_agreement


def test_build_initial_params_extends_projection_without_changing_scores(data_directory, teacher):
    initial_model, owlvit, new_predicates = (
        resolve_model(teacher.workdir),
        load_owlvit("random"),
        ("on", "in", "eats"),
    )
    vocabulary = ("dog", "red circle"), (*new_predicates, "above")
    student = dataclasses.replace(
        initial_model,
        params=build_initial_params(initial_model, initial_model.config, vocabulary, owlvit, seed=0),
    )
    predicates = initial_model.predicates + new_predicates

    def predict_scores(model):
        objects = {"boxes": [(0, 0, 9, 9), (20, 5, 30, 15)], "names": ["dog", "white square"]}
        options = {"predicates": predicates, "min_score": 0, "predicates_per_pair": 11, "top_k": 22}
        graph = Predictor(model).predict(data_directory / "test/0.png", **objects, **options)
        return {(relation.subject, relation.predicate): relation.score for relation in graph.relations}

    assert predict_scores(student) == pytest.approx(predict_scores(initial_model), abs=1e-5)
    embeddings = [
        model.encode_predicates(predicates, owlvit.embed_texts) for model in (initial_model, student)
    ]
    assert [np.linalg.matrix_rank(matrix, tol=1e-2) for matrix in embeddings] == [7, 10]


def test_text_head_loss_splits_tokens_between_annotations_and_teacher():
    # The tokens are: [CLS] dog . [SEP] [CLS] on . in front of . under . [SEP]
    tokens = PredicateTokens.from_prompt(
        build_random_model().build_prompt(("dog",), ("on", "in front of", "under"))
    )
    pairs = SampledPairs(
        *np.zeros((2, 3), int), predicates=np.array([0, PADDING, PADDING]), valid_mask=np.arange(3) < 2
    )
    student_logits, teacher_logits = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)

    @jax.jit
    def compute_sums(logits):
        outputs = EdgeOutput(None, logits), EdgeOutput(None, teacher_logits)
        config = LossConfig(distillation="scores")
        return compute_text_head_sums(config, *outputs, pairs, tokens, annotated_predicate_count=1)

    teacher_scores, student_scores = expit(teacher_logits[:2]), expit(student_logits[:2])
    divergences = rel_entr(teacher_scores, student_scores) + rel_entr(1 - teacher_scores, 1 - student_scores)
    expected = divergences[1, 5] + divergences[:, 7:10].sum() / 3 + divergences[:, 11].sum()
    assert compute_sums(student_logits)["retain"] == pytest.approx(expected, rel=1e-4)
    gradients = jax.device_get(jax.jit(jax.jacobian(compute_sums))(student_logits))
    assert np.flatnonzero(gradients["edge"].any(axis=0)).tolist() == [4, 5, 6, 13]
    assert np.flatnonzero(gradients["retain"].any(axis=0)).tolist() == [5, 7, 8, 9, 11]


def test_discounted_label_is_one_minus_top_unannotated_teacher_probability():
    # "on" and "in front of" are annotated. The columns are their four tokens, and then "ride" and "eat".
    name_mask = np.array([0, 1, 1, 1, 2, 3]) == np.arange(4)[:, None]
    tokens = PredicateTokens(name_mask, np.ones(6, bool), name_mask.argmax(axis=0))
    pairs = SampledPairs(
        *np.zeros((2, 3), int), predicates=np.array([0, 1, PADDING]), valid_mask=np.ones(3, bool)
    )
    student_logits, teacher_logits = np.random.default_rng(0).normal(size=(2, 3, 6)).astype(np.float32)
    teacher_logits[1, 4] = 0.5  # The label is below 0.5, and the loss is still a mean over three tokens.
    outputs = EdgeOutput(None, student_logits), EdgeOutput(None, teacher_logits)
    config = LossConfig(distillation="scores", discount_labels=True)
    sums = jax.jit(lambda: compute_text_head_sums(config, *outputs, pairs, tokens, 2))()

    labels = np.array([[1, 0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0]])
    labels = labels * (1 - expit(3 * teacher_logits[:, 4:]).max(axis=1, keepdims=True))
    scores = expit(student_logits[:, :4])
    losses = -labels * (1 - scores) ** 2 * np.log(scores) - (1 - labels) * scores**2 * np.log(1 - scores)
    assert sums["edge"] == pytest.approx(losses.sum(axis=1) @ [1, 1 / 3, 1], rel=1e-4)


@pytest.mark.parametrize("config_name", ["ovr", "ovdr", "ovsgtr_owlvit"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", "scores"),
        ("protocol=published", "features"),
        ("protocol=published loss.distillation=none", "none"),
    ],
)
def test_build_loss_config_resolves_distillation_from_protocol(config_name, overrides, expected):
    config = load_config(config_name, [f"--config.{override}" for override in overrides.split()])
    loss_config = build_loss_config(config)
    assert (loss_config.distillation, loss_config.distill_weight) == (expected, 0.1)


def test_teacher_predicates_do_not_depend_on_novel_classes():
    def list_candidates(*overrides, trained_predicates=()):
        config = load_config("ovr", [f"--config.{override}" for override in overrides])
        teacher_predicates = get_teacher_predicates(config, trained_predicates)
        sampler = build_prompt_sampler(config, [], (("dog",), ("On", "near")), teacher_predicates)
        return sampler.teacher_predicates.names

    assert (
        list_candidates()
        == list_candidates("data.split=dpa")
        == list_candidates("data.novel_predicates=under")
    )
    assert len(set(list_candidates()) - set(VG150_PREDICATES)) > 250
    assert list_candidates(trained_predicates=("on", "ride", "eat")) == ("ride", "eat")
    assert list_candidates("data.teacher_predicates=near,feed", trained_predicates=("ride",)) == ("feed",)
    assert list_candidates("protocol=published") == ()
