"""The batches of fine-tuning."""

import numpy as np
import pytest

from ovsgg_jax.methods.finetune.batches import FineTuneSampler
from ovsgg_jax.methods.visual.data import PredicateLabel, build_pair_table
from ovsgg_jax.training.config_flags import load_config
from tests.methods.visual.test_batches import NAMES, NODES, TOKENS, build_graph


def test_sampler_balances_images_and_weights_pairs_without_bias():
    graphs = [
        build_graph(NODES, (0, "near", 1)),  # 1 of 6 pairs is related.
        build_graph(NODES, (0, "near", 2)),  # The image is unreadable.
        build_graph(NODES[:2], (0, "near", 1), (1, "near", 0)),  # 2 of 2
        build_graph(NODES * 10, (0, "near", 1)),  # 1 of 870, more than the table keeps
    ]
    tokens, labels = iter([TOKENS, None, 2 * TOKENS, 3 * TOKENS]), {"near": PredicateLabel(0)}
    table = build_pair_table(graphs, tokens, NAMES, labels, np.random.default_rng(0))
    config = load_config("finetune", ["--config.batch_size=3", "--config.loss.pairs_per_image=10000"])
    batch = FineTuneSampler(table, np.eye(3), config)[0]

    # Each image's tokens were multiplied by its number, which the class token's first entry therefore equals.
    image_numbers, is_related = batch.features[:, -1, 0], batch.labels[:, 0]
    assert [np.sum(image_numbers == number) for number in (1, 2, 3)] == [10_000] * 3
    related_fractions = [is_related[image_numbers == number].mean() for number in (1, 2, 3)]
    assert related_fractions == pytest.approx([0.5, 1, 0.5], abs=0.02)
    assert np.average(is_related, weights=batch.weights) == pytest.approx(4 / 878, rel=0.05)
    assert (batch.weights * is_related).mean() == pytest.approx(1, rel=0.05)
