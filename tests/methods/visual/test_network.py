"""The visual scorer's scores, with the packaged weights and random image tokens.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
Actions are the predicates that have a binary classifier, such as "holding". An actor is an action's subject.
"""

import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import expit

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.language.predicates import parse_predicate
from ovsgg_jax.methods.layout.network import LayoutScorer
from ovsgg_jax.methods.visual.data import build_pair_table, label_predicates_by_canonical_form
from ovsgg_jax.methods.visual.network import ImageBranch, PairInputs, VisualScorer, standardize_tokens
from ovsgg_jax.methods.visual.regions import PairRegions
from ovsgg_jax.weights.hub import resolve_model
from tests.unoptimized_jit import unoptimized_jit

NAMES = ("horse", "hat", "person")
PIXEL_BOXES = np.array([[40, 40, 180, 95], [90, 2, 110, 12], [80, 10, 120, 70]])
BOXES, ASPECT_RATIO = PIXEL_BOXES / np.float32([200, 100, 200, 100]), np.float32(2)
PREDICATES = ("riding", "on", "ridden by", "giving a ride to", "supporting", "astride", "not riding", "suing")


@pytest.fixture(scope="module")
def model():
    return resolve_model("visual")


@pytest.fixture(scope="module")
def name_embeddings(model):
    """Random embeddings, of which only the last is of an actor class."""
    name_dim = model.config.layout.name_width
    noise = np.random.default_rng(0).normal(size=(3, name_dim))
    direction = model.params["actor_weights"][:-1]
    noise -= np.outer(noise @ direction, direction) / (direction @ direction)
    return (noise + np.outer([-8, -8, 8], direction) / (direction @ direction)).astype(np.float32)


@pytest.fixture(scope="module")
def tokens(model):
    statistics = model.params["token_statistics"]
    noise = np.random.default_rng(1).normal(size=(1 + 4**2, model.config.image_dim))
    return (statistics["mean"] + statistics["scale"] * noise).astype(np.float32)


@pytest.fixture(scope="module")
def compute_scores(model, name_embeddings):
    apply_scorer = unoptimized_jit(VisualScorer(model.config).apply)

    def compute_scores(predicates, tokens):
        inputs = name_embeddings, BOXES, ASPECT_RATIO, model.encode_predicates(predicates, None), tokens
        return np.asarray(apply_scorer({"params": model.params}, *inputs))

    return compute_scores


def test_scorer_without_image_matches_layout_scorer(compute_scores, name_embeddings):
    layout, predicates = resolve_model("layout"), ["riding", "on", "worn by", "kicking"]
    inputs = (
        name_embeddings,
        BOXES,
        ASPECT_RATIO,
        layout.encode_predicates(predicates, None),
        np.ones(4, bool),
    )
    expected = unoptimized_jit(LayoutScorer(layout.config).apply)({"params": layout.params}, *inputs)
    np.testing.assert_allclose(compute_scores(predicates, None), expected, rtol=1e-4)


def test_scorer_matches_branch_on_training_features(model, compute_scores, name_embeddings, tokens):
    """Training pools the tokens and then projects them. Inference does so in the opposite order."""
    nodes = tuple(Node(name, tuple(box)) for name, box in zip(NAMES, PIXEL_BOXES.tolist(), strict=True))
    graph, riding = (
        SceneGraph(None, 200, 100, nodes, (Relation(2, "riding", 0),)),
        parse_predicate("riding")[0],
    )
    table = build_pair_table(
        [graph],
        iter([tokens]),
        NAMES,
        label_predicates_by_canonical_form([graph], [riding]),
        np.random.default_rng(0),
    )
    (subjects, objects), boxes = table.name_indices.T, table.boxes_xyxy
    pairs = PairInputs(
        name_embeddings[subjects], boxes[:, 0], name_embeddings[objects], boxes[:, 1], table.aspect_ratios
    )
    features = standardize_tokens(model.params["token_statistics"], table.features[table.feature_indices])

    @unoptimized_jit
    def run_networks(params):
        branch = ImageBranch(model.config).bind({"params": params["branch"]})
        layout = LayoutScorer(model.config.layout).bind({"params": params["layout"]})
        regions = branch.project_regions(PairRegions(*features.swapaxes(0, 1)))
        return branch(pairs, regions), layout.encode_pairs(*pairs)[0]

    (correction, action_logits), logits = jax.device_get(run_networks(model.params))
    config, layout_scores = model.config, compute_scores(PREDICATES, None)[subjects, objects]
    probabilities = dict(zip(map(str, model.actions), expit(action_logits).T, strict=True))
    board_sports = "skateboarding on", "surfing on", "skiing on", "snowboarding on"
    action_scores = np.minimum(probabilities["riding"] + 0.7 * sum(map(probabilities.get, board_sports)), 1)
    expected_riding = action_scores**config.action_weight * layout_scores[:, 0] ** (1 - config.action_weight)
    correction_factors = expit(logits + config.correction_weight * correction) / expit(logits)
    # The action classifiers apply only to a subject of an actor class.
    is_actor = subjects == NAMES.index("person")
    expected_riding = np.where(
        is_actor, config.action_scale * expected_riding, layout_scores[:, 0] * correction_factors
    )
    expected_on = layout_scores[:, 1] * correction_factors
    scores = compute_scores(PREDICATES, tokens)[subjects, objects]
    assert len(scores) == 6
    # The training features are float16.
    np.testing.assert_allclose(scores[:, 0], expected_riding, rtol=5e-3)
    np.testing.assert_allclose(scores[:, 1], expected_on, rtol=5e-3)


@pytest.mark.parametrize("has_image", [False, True])
def test_scorer_derives_passives_inverses_and_paraphrases(has_image, compute_scores, tokens):
    all_scores = compute_scores(PREDICATES, tokens if has_image else None)
    scores = dict(zip(PREDICATES, np.moveaxis(all_scores, -1, 0), strict=True))
    riding = scores["riding"]
    assert ((riding > 0) & (riding < 1)).all() and not np.allclose(riding, riding.T, atol=0)
    np.testing.assert_allclose(scores["ridden by"], riding.T, rtol=1e-5)
    np.testing.assert_allclose(scores["astride"], 0.98 * riding, rtol=1e-5)
    np.testing.assert_allclose(scores["giving a ride to"], 0.98 * riding.T, rtol=1e-5)
    np.testing.assert_allclose(scores["supporting"], 0.98 * scores["on"].T, rtol=1e-5)
    assert not scores["not riding"].any() and not scores["suing"].any()


def test_scorer_is_independent_of_other_predicates(compute_scores, tokens):
    other_predicates = ("holding", "under", "wearing", "near", "sitting on", "eating", "on", "riding")
    expected = compute_scores(PREDICATES, tokens)[..., [1, 0]]
    np.testing.assert_allclose(compute_scores(other_predicates, tokens)[..., -2:], expected, rtol=1e-5)


def test_model_rejects_changed_image_encoder(model):
    with pytest.raises(InputError, match="random"):
        dataclasses.replace(model, image_encoder="random").load_image_encoder()
