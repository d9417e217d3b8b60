"""For every method, `min_score` filters a single ranking and changes no score.

The layout scorer predicts relations from class names and boxes, without pixels. The edge head is OvSGTR's
relation classifier.
"""

import runpy

import numpy as np
import pytest

from ovsgg_jax import cli
from ovsgg_jax.graphs.schema import build_graph
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.weights.folder import save_model
from tests.inference.graph_assertions import assert_is_thresholded
from tests.random_models import build_dpa_model, build_edge_head_model, build_layout_model, build_random_image
from tests.tiny_model import build_random_model


@pytest.mark.parametrize(
    "build_model",
    [
        build_layout_model,
        build_edge_head_model,
        pytest.param(build_dpa_model, marks=pytest.mark.slow),
        pytest.param(build_random_model, marks=pytest.mark.slow),
    ],
    ids=["layout", "finetuned", "dpa", "ovsgtr"],
)
def test_min_score_filters_one_ranking(build_model):
    predictor, rng = Predictor(build_model()), np.random.default_rng(0)
    for distinct in (False, True) * 2:
        image = rng.integers(256, size=(8, 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        options = {"top_k": int(rng.integers(5, 200)), "predicates_per_pair": int(rng.integers(1, 3))}
        full_graph = predictor.predict(image, min_score=0, distinct=distinct, **options)
        scores = [relation.score for relation in full_graph.relations]
        assert scores
        for min_score in [*rng.choice(scores, 3), *rng.random(2, np.float32), 1]:
            graph = predictor.predict(image, min_score=float(min_score), distinct=distinct, **options)
            assert_is_thresholded(graph, full_graph, min_score)


@pytest.mark.slow
def test_min_score_filters_one_ranking_in_exports(tmp_path):
    def export_and_predict(min_score):
        path = tmp_path / f"{min_score}.zip"
        arguments = [f"--model={tmp_path}/model", f"--min-score={min_score}", f"--out={path}"]
        assert cli.main(["export", *arguments]) == 0
        return build_graph(runpy.run_path(str(path))["predict"](build_random_image(40, 60)))

    save_model(build_layout_model(), tmp_path / "model")
    full_graph = export_and_predict(0)
    min_score = full_graph.relations[9].score
    assert_is_thresholded(export_and_predict(min_score), full_graph, min_score)
