"""How the trainer loads a run's inputs. No model is compiled.

`ovdr:tiny` is a small OvSGTR with novel objects and predicates (OvD+R), trained on synthetic shapes. `start`
is its initial model.
"""

from unittest import mock

import pytest
from etils import epath

from ovsgg_jax.datasets import shapes
from ovsgg_jax.errors import InputError
from ovsgg_jax.training import trainer
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.weights.folder import save_model
from tests.tiny_model import OBJECTS, build_random_model


@pytest.fixture
def run_training(monkeypatch):
    """Replaces the pre-training run with one that only saves a random model."""
    monkeypatch.setitem(shapes.SPLIT_SIZES, "pretraining", 4)
    run_training = mock.Mock(side_effect=lambda _, path: save_model(build_random_model(), path / "model"))
    monkeypatch.setattr(trainer, "run_training", run_training)
    return run_training


def load_inputs(train_file, workdir, is_resuming=False):
    config = load_config("ovdr:tiny", [f"--config.data.train={train_file}", "--config.seed=3"])
    return trainer.load_run_inputs(trainer.get_recipe_class(config), config, epath.Path(workdir), is_resuming)


def test_load_run_inputs_uses_pretraining_run_as_start_and_teacher(run_training, small_train_file, tmp_path):
    initial_weights = load_inputs(small_train_file, tmp_path).initial_weights
    config, workdir = run_training.call_args.args
    assert (config.name, config.steps, config.seed) == ("pretrain-tiny", 1400, 3)
    assert config.data.train == str(tmp_path / "shapes/pretraining.jsonl")
    assert str(workdir) == str(tmp_path / "pretraining")
    assert initial_weights.start is initial_weights.teacher
    assert initial_weights.start.objects == OBJECTS


def test_load_run_inputs_skips_pretraining_when_resuming(run_training, small_train_file, tmp_path):
    assert load_inputs(small_train_file, tmp_path, is_resuming=True).initial_weights.start is None
    run_training.assert_not_called()


def test_load_run_inputs_reports_missing_data_before_pretraining(run_training, tmp_path):
    with pytest.raises(InputError, match=r"data\.train: no file"):
        load_inputs(tmp_path / "absent.jsonl", tmp_path)
    run_training.assert_not_called()
    assert not list(tmp_path.iterdir())
