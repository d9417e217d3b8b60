"""The stochastic parts of OvSGTR's loss, which test_loss_oracle.py cannot check, and its optimizer."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.methods.ovsgtr.config import build_base_config
from ovsgg_jax.methods.ovsgtr.frequency_bias import compute_frequency_bias
from ovsgg_jax.methods.ovsgtr.losses import denoising
from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.methods.ovsgtr.losses.edges import compute_pair_capacity, sample_pairs
from ovsgg_jax.methods.ovsgtr.optimizer import build_ovsgtr_optimizer
from ovsgg_jax.models.inputs import PADDING, Targets
from ovsgg_jax.ops.boxes import convert_cxcywh_to_xyxy
from tests.tiny_model import OBJECTS, PREDICATES, build_random_model

BOX_CAPACITY = 12
sample_pairs_jit = jax.jit(sample_pairs, static_argnums=(0, 4))


@pytest.mark.parametrize(("pairs_per_image", "negatives_per_edge"), [(64, 0), (0, 3)])
@settings(max_examples=40)
@given(box_count=st.integers(0, BOX_CAPACITY), density=st.floats(0, 1), seed=st.integers(0, 99))
def test_sample_pairs_selects_all_positives_and_configured_negative_count(
    pairs_per_image, negatives_per_edge, box_count, density, seed
):
    config = LossConfig(pairs_per_image=pairs_per_image, negatives_per_edge=negatives_per_edge)
    rng, shape = np.random.default_rng(seed), (BOX_CAPACITY, BOX_CAPACITY)
    box_mask = np.arange(BOX_CAPACITY) < box_count
    is_candidate = np.outer(box_mask, box_mask) & ~np.eye(BOX_CAPACITY, dtype=bool)
    is_positive = is_candidate & (rng.random(shape) < density)
    edges = np.where(is_positive, 1, PADDING)
    pairs = jax.device_get(sample_pairs_jit(config, edges, box_mask, rng.random(shape), BOX_CAPACITY**2))

    sample_counts = np.zeros(shape, int)
    np.add.at(sample_counts, (pairs.subjects[pairs.valid_mask], pairs.objects[pairs.valid_mask]), 1)
    edge_count = is_positive.sum()
    requested_count = max(1, 3 * edge_count if negatives_per_edge else 64 - edge_count) if edge_count else 0
    assert (is_positive <= sample_counts).all()
    assert (sample_counts <= is_candidate).all()
    assert pairs.negative_mask.sum() == min(requested_count, is_candidate.sum() - edge_count)
    assert pairs.valid_mask.sum() <= compute_pair_capacity(config, box_count, edge_count)


def test_build_noised_queries_applies_noise_and_isolates_groups():
    model = build_random_model()
    boxes = np.array(
        [[0.3, 0.4, 0.1, 0.2], [0.6, 0.6, 0.2, 0.1], [0.5, 0.3, 0.1, 0.1], [0, 0, 0, 0]], np.float32
    )

    @jax.jit
    def build_queries(targets, prompt, key):
        assignment = denoising.assign_denoising_queries(targets, 400, follow_published_code=False)
        return assignment, denoising.build_noised_queries(
            assignment, targets, prompt, model.config.detector, False, key
        )

    targets, prompt = Targets(boxes, np.array([2, 0, 1, PADDING]), 3), model.build_prompt(OBJECTS, PREDICATES)
    assignment, queries = jax.device_get(build_queries(targets, prompt, jax.random.key(0)))

    assert (assignment.group_count, assignment.valid_mask.sum()) == (133, 798)
    assert np.bincount(assignment.target_indices + 1).tolist() == [401, 133, 133, 133]
    assert 0.7 < np.mean(queries.labels == np.array([3, 1, 2])[assignment.source_indices]) < 0.8
    assert (queries.boxes[:, 2:] > 0).all()

    source_boxes = boxes[assignment.source_indices]
    shifts = np.abs(convert_cxcywh_to_xyxy(queries.boxes) - convert_cxcywh_to_xyxy(source_boxes))
    relative_shifts = np.asarray(shifts) / np.tile(source_boxes[:, 2:] / 2, 2)
    positive_shifts = relative_shifts[~assignment.is_negative & (queries.boxes[:, 2:] > 0.01).all(axis=1)]
    assert positive_shifts.max() < 1.001
    assert 0.45 < positive_shifts.mean() < 0.55
    assert relative_shifts[assignment.is_negative].mean() > 0.9

    # Neither the queries that exist at inference nor other groups attend to a denoising query.
    assert not queries.attention_mask[800:, :800].any()
    assert queries.attention_mask[:, 800:].all()
    assert np.flatnonzero(queries.attention_mask[7, :800]).tolist() == list(range(6, 12))


def test_optimizer_uses_published_learning_rates_and_decay():
    model_params = build_random_model().params
    # These are real parameter paths. Leaving out the others shortens compilation.
    decoder_layers = {
        name: model_params["detector"]["decoder"]["layers"][name] for name in ("image_norm", "relation_norm")
    }
    params = jax.tree.map(
        np.zeros_like,
        {"detector": {"decoder": {"layers": decoder_layers}}, "edge_head": model_params["edge_head"]},
    )
    optimizer = build_ovsgtr_optimizer(build_base_config("ovdr", "swint").optimizer, 12)
    state, update, learning_rates = jax.jit(optimizer.init)(params), jax.jit(optimizer.update), []
    gradients = jax.tree.map(np.ones_like, params)
    for _ in range(12):
        updates, state = jax.device_get(update(gradients, state, params))
        layers = updates["detector"]["decoder"]["layers"]
        modules = layers["image_norm"], layers["relation_norm"], updates["edge_head"]["layer_0"]
        learning_rates.append([-module["bias"].ravel()[0] for module in modules])
    np.testing.assert_allclose(learning_rates, [[1e-5, 1e-4, 1e-4]] * 11 + [[1e-6, 1e-5, 1e-5]], rtol=1e-3)


def test_compute_frequency_bias_counts_relations_and_overlapping_pairs():
    nodes = Node("a", (0, 0, 5, 5)), Node("b", (4, 4, 9, 9)), Node("b", (20, 20, 30, 30))
    graph = SceneGraph(None, 40, 40, nodes, (Relation(0, "q", 1), Relation(0, "q", 2)))
    probabilities = np.exp(compute_frequency_bias([graph], ("a", "b"), ("p", "q")).reshape(3, 3, 3)) - 1e-3
    np.testing.assert_allclose(probabilities[1, 2], [2 / 4, 0, 2 / 4], atol=1e-6)
    np.testing.assert_allclose(probabilities[2, 1], [1, 0, 0], atol=1e-6)
