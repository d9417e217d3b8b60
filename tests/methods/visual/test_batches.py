"""The visual scorer's pair table and batches.

The visual scorer, the default model, predicts relations from image features, class names and boxes. Actions
are the predicates that have a binary classifier, and relatedness is whether a pair has any relation. A "wrong
name" negative is a related pair in which one class is replaced at random.
"""

import numpy as np
import pytest

from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.language.predicates import parse_predicate
from ovsgg_jax.methods.visual.batches import VisualSampler
from ovsgg_jax.methods.visual.data import build_pair_table, label_predicates_by_canonical_form
from ovsgg_jax.training.config_flags import load_config

NAMES = ("person", "horse", "hat")
# On a 2x2 grid, each box is one patch.
NODES = tuple(map(Node, NAMES, [(0, 0, 50, 50), (50, 0, 100, 50), (0, 50, 50, 100)]))
TOKENS = np.eye(5, dtype=np.float16)


def build_graph(nodes, *relations):
    return SceneGraph(None, 100, 100, nodes, tuple(Relation(*relation) for relation in relations))


def build_table(graphs, predicates, tokens=None):
    canonical_forms = [parse_predicate(name)[0] for name in predicates]
    image_tokens = iter(tokens or [TOKENS] * len(graphs))
    labels = label_predicates_by_canonical_form(graphs, canonical_forms)
    return build_pair_table(graphs, image_tokens, NAMES, labels, np.random.default_rng(0))


def sample_batch(train_graph, action_graph, predicate, corrupted_fraction=0.0):
    """Returns a batch without noise, in which name embeddings are one-hot and `predicate` is the action."""
    config = load_config("visual", ["--config.batch_size=1000"])
    config.noise.update(boxes=0.0, synonyms=0.0)
    config.mix.wrong_names = corrupted_fraction
    config.data.actions = "actions.jsonl" if action_graph else ""
    table = build_table([train_graph, action_graph] if action_graph else [train_graph], [predicate, "near"])
    train_pair_count, actions = (table.image_indices == 0).sum(), [parse_predicate(predicate)[0]]
    return VisualSampler(table, train_pair_count, NAMES, np.eye(3), actions, config)[0]


def test_build_pair_table_reverses_passives_and_skips_unreadable_images():
    graph = build_graph(NODES, (1, "ridden by", 0), (0, "near", 1), (2, "near", 2))
    table = build_table([graph] * 3, ["riding", "near"], [TOKENS, None, 2 * TOKENS])
    labels = table.labels.toarray()
    is_related = labels.any(axis=1)
    assert table.image_indices.tolist() == [0] * 6 + [2] * 6
    assert table.name_indices[is_related].tolist() == [[0, 1]] * 2 and labels[is_related].all()
    features = table.features[table.feature_indices[is_related]]
    subject, object_, union, _, image = features[0]
    expected = [TOKENS[1], TOKENS[2], (TOKENS[1] + TOKENS[2]) / 2, TOKENS[0]]
    np.testing.assert_allclose([subject, object_, union, image], expected, atol=1e-3)
    np.testing.assert_allclose(features[1], 2 * features[0], atol=1e-3)


def test_build_pair_table_weights_sampled_pairs():
    table = build_table([build_graph(NODES * 10, (0, "near", 1))], ["near"])
    assert len(table.weights) == 1 + 256
    assert table.weights.sum() == pytest.approx(30 * 29)


def test_sampler_weights_are_unbiased():
    batch = sample_batch(build_graph(NODES, (0, "riding", 1)), None, "riding")
    for weights in (batch.relatedness_weights, batch.action_weights):
        assert np.average(batch.is_related, weights=weights) == pytest.approx(1 / 6)


def test_sampler_accepts_data_without_unrelated_pairs():
    batch = sample_batch(build_graph(NODES[:2], (0, "near", 1), (1, "near", 0)), None, "riding")
    assert batch.is_related.tolist() == [True] * 1000 and (batch.relatedness_weights == 1).all()


def test_sampler_excludes_action_graphs_from_relatedness_loss():
    batch = sample_batch(build_graph(NODES, (0, "near", 2)), build_graph(NODES, (0, "riding", 1)), "riding")
    is_riding = batch.action_labels[:, 0]
    assert is_riding.any() and (batch.name_embeddings[is_riding].argmax(axis=-1) == [0, 1]).all()
    assert not batch.relatedness_weights[is_riding].any() and (batch.action_weights[is_riding] == 1).all()


def test_sampler_weights_only_dissimilar_replacement_classes():
    batch = sample_batch(build_graph(NODES, (0, "riding", 1)), None, "riding", corrupted_fraction=0.1)
    has_true_names = (batch.name_embeddings[-100:].argmax(axis=-1) == [0, 1]).all(axis=1)
    assert not batch.is_related[-100:].any() and 0 < has_true_names.sum() < 100
    np.testing.assert_array_equal(batch.action_weights[-100:], ~has_true_names)


@pytest.mark.parametrize(
    ("predicate", "has_action_file", "is_flipped"),
    [("riding", True, True), ("left of", True, False), ("west of", False, False)],
)
def test_sampler_flips_boxes_only_if_labels_stay_valid(predicate, has_action_file, is_flipped):
    graph = build_graph(NODES, (0, predicate, 1))
    batch = sample_batch(graph, graph if has_action_file else None, predicate)
    assert batch.boxes_xyxy[batch.is_related, 0, 0].any() == is_flipped
