"""The weights that fuse DPA-SGG's branches: their tuning, and their override in evaluation.

The local branch compares each box with learned prompts, and the name branch with the predicate's name alone.
conftest.py defines the fixtures.
"""

import dataclasses
from unittest import mock

import numpy as np
import pytest

from ovsgg_jax.errors import SkippedInputLog
from ovsgg_jax.graphs import Relation
from ovsgg_jax.main import main
from ovsgg_jax.methods.dpa import fusion_tuning, recipe
from ovsgg_jax.methods.dpa.image_encoding import encode_images
from ovsgg_jax.methods.dpa.network import BranchScores
from ovsgg_jax.methods.dpa.region_encoder import RegionEncoder
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from ovsgg_jax.weights.hub import resolve_model
from tests.methods.dpa.runs import build_arguments


@pytest.mark.parametrize("informative_branch", ["name", "local"])
def test_tune_fusion_weights_name_branch_only_if_informative(baseline_run, sample_graph, informative_branch):
    """One branch favors the annotated predicate, and the other favors the wrong one."""
    graph = dataclasses.replace(sample_graph.keep([0, 1]), relations=(Relation(0, "on", 1),))
    region_encoder = RegionEncoder("random-clip", load_dual_encoder("random-clip"), np.float32, True)
    (image,) = encode_images([graph], region_encoder, SkippedInputLog())
    cosines = np.resize(np.float32([0.1, 0] if informative_branch == "name" else [0, 0.1]), (16, 2))
    local_cosines = np.stack([cosines[:, ::-1]] * 2, axis=1)
    scores = BranchScores(np.zeros(2, np.float32), local_cosines, name_cosines=cosines)
    with mock.patch.object(fusion_tuning, "score_images", return_value=[(image, scores)]):
        model = fusion_tuning.tune_fusion(resolve_model(baseline_run.workdir), None, [image], ("on", "under"))
    # The log odds are 4 w from the name branch and 1.6 (1 - w) from the local one, which tie at w = 0.29.
    assert model.fusion.name_weight == {"name": 0.35, "local": 0}[informative_branch]


def test_evaluation_override_disables_name_branch(baseline_run):
    model = resolve_model(baseline_run.workdir)
    config = load_config("dpa:tiny", ["--config.model.name_branch=False"])
    apply_overrides = recipe.DpaRecipe.apply_evaluation_overrides
    assert apply_overrides(model, config, []).fusion.name_weight is not None
    assert apply_overrides(model, config, ["model.name_branch"]).fusion == dataclasses.replace(
        model.fusion, name_weight=None
    )


def test_evaluation_rejects_model_override_in_training_workdir(data_directory, baseline_run, capsys):
    assert (
        main(
            [*build_arguments(data_directory, baseline_run.workdir, "model.local_weight=0.1"), "--mode=eval"]
        )
        == 2
    )
    assert "model.local_weight is part of the trained model" in capsys.readouterr().err
