"""The pretrained layout scorer. Tests that embed names with OWL-ViT download it, and are marked slow.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import functools
import json
import shutil

import jax
import numpy as np
import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.language.trigram_encoder import embed_trigrams
from ovsgg_jax.methods.layout.model import PRETRAINED_DIRECTORY, load_pretrained_layout
from ovsgg_jax.methods.layout.network import LayoutScorer
from ovsgg_jax.weights.folder import METADATA_FILE, load_model, save_model
from ovsgg_jax.weights.hub import resolve_model, resolve_ovsgtr_weights
from ovsgg_jax.weights.owlvit import load_owlvit

RIDER_BOX = (0.4, 0.15, 0.6, 0.65)
HORSE_BOX = (0.25, 0.35, 0.8, 0.92)
DISTANT_BOX = (0.02, 0.02, 0.08, 0.1)


@functools.partial(jax.jit, static_argnums=0)
def apply_scorer(config, params, *inputs):
    return LayoutScorer(config).apply({"params": params}, *inputs)


def compute_scores(objects, predicates, embed_texts=embed_trigrams, predicate_mask=None):
    """`objects` is a list of (class name, normalized xyxy box)."""
    model, (names, boxes) = load_pretrained_layout(), zip(*objects, strict=True)
    node_inputs = model.encode_objects(names, embed_texts), np.array(boxes), 1.3
    predicate_embeddings = model.encode_predicates(predicates, embed_texts)
    predicate_mask = np.ones(len(predicates), bool) if predicate_mask is None else np.array(predicate_mask)
    return np.asarray(
        apply_scorer(model.config, model.params, *node_inputs, predicate_embeddings, predicate_mask)
    )


def test_layout_score_is_independent_of_other_nodes_and_predicates():
    pair = [("person", RIDER_BOX), ("horse", HORSE_BOX)]
    expected = compute_scores(pair, ["riding", "nuzzling"])
    scores = compute_scores(
        [("kite", DISTANT_BOX), *pair],
        ["riding", "nuzzling", "on", "rides", "zapping", "near"],
        predicate_mask=[True] * 5 + [False],
    )
    np.testing.assert_allclose(scores[1:, 1:, :2], expected, rtol=1e-3, atol=1e-7)
    assert (scores[..., 5] == 0).all() and (scores[..., :5] > 0).all()


def test_layout_scorer_swaps_pair_for_passive_predicate():
    scores = compute_scores([("person", RIDER_BOX), ("horse", HORSE_BOX)], ["riding", "ridden by"])
    np.testing.assert_allclose(scores[..., 1], scores[..., 0].T, rtol=1e-5)


def test_layout_scorer_returns_probabilities_for_degenerate_boxes():
    boxes = [(0, 0, 0, 0), (0, 0, 1, 1), (0.5, 0, 0.5, 1), (1, 1, 1, 1)]
    scores = compute_scores([("thing", box) for box in boxes], ["on", "surfing on", "马"])
    assert ((scores >= 0) & (scores <= 1)).all()


def test_encode_predicates_embeds_only_verb_and_preposition_of_novel_predicates():
    model, embedded_texts = load_pretrained_layout(), []

    def embed_texts(texts):
        embedded_texts.extend(texts)
        return embed_trigrams(texts)

    model.encode_predicates([*model.predicates, "wears", "held by"], embed_texts)
    assert embedded_texts == []
    model.encode_predicates(["hovering above", "hovers above"], embed_texts)
    assert len(embedded_texts) == 2


def test_layout_scorer_needs_under_six_gflop_for_100_nodes():
    model = load_pretrained_layout()
    name_dim, predicate_dim = model.config.name_width, model.config.predicate_dim
    node_inputs = np.zeros((100, name_dim)), np.zeros((100, 4)), 1.0
    predicate_inputs = np.zeros((128, predicate_dim + 2)), np.ones(128, bool)
    lowered = apply_scorer.lower(model.config, model.params, *node_inputs, *predicate_inputs)
    assert lowered.cost_analysis()["flops"] < 6e9


def test_pretrained_directory_is_small_and_round_trips(tmp_path):
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.iterdir()) < 5e6
    save_model(resolve_model("layout"), tmp_path / "copy")
    for path in (tmp_path / "copy").iterdir():
        assert path.read_bytes() == (PRETRAINED_DIRECTORY / path.name).read_bytes()


def test_resolve_model_prefers_local_layout_directory_only_if_it_contains_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "layout").mkdir()
    assert resolve_model("layout") is load_pretrained_layout()
    shutil.copytree(PRETRAINED_DIRECTORY, tmp_path / "layout" / "model")
    assert resolve_model("layout") is not load_pretrained_layout()
    with pytest.raises(InputError, match="is a layout scorer"):
        resolve_ovsgtr_weights("layout")


@pytest.mark.parametrize(
    ("edit_metadata", "message"),
    [
        (lambda metadata: metadata.update(kind="future"), "upgrade"),
        (lambda metadata: metadata["phrases"].pop(), "number of phrases"),
        (lambda metadata: metadata["config"].update(hidden=8), "with the wrong shape"),
    ],
)
def test_load_model_rejects_inconsistent_layout_metadata(edit_metadata, message, tmp_path):
    path = shutil.copytree(PRETRAINED_DIRECTORY, tmp_path / "model") / METADATA_FILE
    edit_metadata(metadata := json.loads(path.read_bytes()))
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=message):
        load_model(path.parent)


@pytest.fixture(scope="module")
def owlvit():
    return load_owlvit()


@pytest.mark.slow
@pytest.mark.parametrize("rider", ["person", "man", "cowgirl"])
def test_layout_scorer_predicts_riding_for_person_on_horse(rider, owlvit):
    objects = [(rider, RIDER_BOX), ("horse", HORSE_BOX), ("bottle", DISTANT_BOX)]
    scores = compute_scores(objects, ["riding", "eating", "under", "wearing"], owlvit.embed_texts)
    assert scores[0, 1, 0] > max(0.15, 5 * scores[0, 1, 1:].max(), 5 * scores[1, 0, 0])
    assert scores[0, 2].max() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("predicates", [("above", "below"), ("hovering high above", "crouching far below")])
def test_layout_scorer_gives_antonyms_opposite_directions(predicates, owlvit):
    objects = [("lamp", (0.4, 0.05, 0.6, 0.3)), ("table", (0.2, 0.55, 0.8, 0.95))]
    scores = compute_scores(objects, predicates, owlvit.embed_texts)
    assert scores[0, 1, 0] > 5 * scores[0, 1, 1] and scores[1, 0, 1] > 5 * scores[1, 0, 0]


@pytest.mark.slow
def test_layout_scorer_does_not_relate_duplicate_detections(owlvit):
    objects = [("person", RIDER_BOX), ("man", (0.41, 0.14, 0.6, 0.63))]
    assert compute_scores(objects, load_pretrained_layout().predicates, owlvit.embed_texts).max() < 0.1
