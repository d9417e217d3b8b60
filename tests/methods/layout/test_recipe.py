"""Tests of the layout scorer's training data, batches and training runs.

The layout scorer predicts relations from class names and boxes, without pixels. A phrase is a predicate's
canonical form. The config key `wording` refers to text-only triplets, and `strangers` to negative pairs whose
boxes are from two images.
"""

from collections import Counter

import numpy as np
import pytest

from ovsgg_jax.datasets.triplet_counts import write_triplet_counts
from ovsgg_jax.graphs import ClassSplit, Node, Relation, SceneGraph, write_graphs
from ovsgg_jax.language.trigram_encoder import embed_trigrams
from ovsgg_jax.main import main
from ovsgg_jax.methods.layout.batches import UNRELATED, PairSampler
from ovsgg_jax.methods.layout.data import build_training_data
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.weights.hub import resolve_model
from tests.training.runs import have_equal_weights, interrupt_after_checkpoint, read_metrics

GRAPH = SceneGraph(
    None,
    200,
    100,
    (Node("person", (10, 10, 50, 90)), Node("Horse", (90, 30, 190, 90)), Node("hat", (20, 5, 40, 20))),
    (Relation(0, "left of", 1), Relation(2, "worn by", 0), Relation(0, "has", 2)),
)
TEXT_TRIPLETS = Counter(
    {
        ("man", "rides", "pony"): 9,
        ("man", "wear", "scarf"): 9,
        ("kid", "feeding", "race horses"): 9,
        ("man", "has", "typo"): 1,
    }
)


def build_data(class_split, config=None):
    config = config or load_config("layout:tiny", [])
    return build_training_data([GRAPH], [], TEXT_TRIPLETS, class_split, embed_trigrams, config)


def test_build_training_data_removes_all_variants_of_novel_classes():
    full_data = build_data(ClassSplit("closed"))
    base_data = build_data(ClassSplit("custom", ("horse",), ("wears",)))
    variants = {"horse", "pony", "donkey", "race horses"}
    assert variants <= set(full_data.object_names.texts)
    assert "typo" not in full_data.object_names.texts
    assert variants.isdisjoint(base_data.object_names.texts)
    assert {"wearing", "donning"} <= set(full_data.phrase_words.texts) - set(base_data.phrase_words.texts)
    assert list(map(str, base_data.phrases)) == ["having"]


def test_pair_sampler_keeps_labels_correct_and_weights_unbiased():
    config = load_config("layout:tiny", ["--config.batch_size=4000", "--config.noise.synonyms=0"])
    config.mix.update(strangers=0.0, duplicates=0.0)
    data = build_data(ClassSplit("closed"), config)
    batch = PairSampler(data, config)[0]
    labels = np.array([*map(str, data.phrases), "none"])[batch.labels]
    names = np.array(data.object_names.texts)[batch.name_indices]
    train_mask, unrelated_mask = batch.dataset_indices == 0, batch.labels == UNRELATED
    weights = batch.relatedness_weights

    assert (names[train_mask & (labels == "wearing")] == ["person", "hat"]).all()
    # The data has no "right of", so these pairs are never flipped.
    left_of_boxes = batch.boxes_xyxy[labels == "on left of"]
    assert len(left_of_boxes) and (left_of_boxes[:, 0, 0] < left_of_boxes[:, 1, 0]).all()
    assert "person" not in names[unrelated_mask & (weights > 0), 0]
    # Two of the graph's six ordered pairs are related, one of them by two predicates.
    related_fraction = weights[train_mask & ~unrelated_mask].sum() / weights[train_mask].sum()
    assert related_fraction == pytest.approx(1 / 3, abs=0.02)


@pytest.mark.slow
def test_tiny_preset_learns_without_download(tmp_path, monkeypatch):
    monkeypatch.setattr("ovsgg_jax.weights.dual_encoder_loading.download_hub_file", None)
    monkeypatch.setattr("ovsgg_jax.datasets.shapes.SPLIT_SIZES", {"train": 200, "validation": 3, "test": 20})
    assert main(["--config=layout:tiny", f"--workdir={tmp_path}"]) == 0
    metrics = read_metrics(tmp_path)
    assert metrics["task"] == "predcls" and metrics["R@20"] > 0.95
    assert resolve_model(tmp_path).predicates == ("above", "below", "left of", "right of")


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graphs("graphs.jsonl", [GRAPH])
    write_triplet_counts(tmp_path / "triplets.csv", TEXT_TRIPLETS)
    overrides = ["data.train=graphs.jsonl", "data.extra=graphs.jsonl", "data.wording=triplets.csv"]
    overrides += ["data.validation=", "data.test=", "steps=6", "checkpoint_every=3"]
    arguments = ["--config=layout:tiny", *(f"--config.{override}" for override in overrides)]
    assert main([*arguments, "--workdir=uninterrupted"]) == 0
    with interrupt_after_checkpoint():
        assert main([*arguments, "--workdir=resumed"]) == 130
    assert main([*arguments, "--workdir=resumed"]) == 0
    assert have_equal_weights(resolve_model("uninterrupted").params, resolve_model("resumed").params)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=layout"], "python -m ovsgg_jax.data_prep.layout"),
        (["--config=layout:huge"], "unknown preset 'huge'"),
        (["--config=layout:tiny", "--config.mix.wording=0.9"], "mix must sum to at most 0.9"),
        (["--config=layout:tiny", "--config.mix.unrelated=0.0"], "at least one unrelated pair"),
        (["--config=layout:tiny", "--config.model.hidden=0"], "at least 1"),
    ],
)
def test_training_rejects_invalid_config(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
