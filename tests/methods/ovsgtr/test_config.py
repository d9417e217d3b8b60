"""The configs reproduce the hyperparameters of the OvSGTR paper.

The configs hold out object classes ("ovd"), predicates ("ovr"), both ("ovdr") or nothing ("closed").
"""

import pytest

from ovsgg_jax.training.config_flags import load_config


@pytest.mark.parametrize(
    ("name", "size", "head", "denoising", "distillation", "epochs"),
    [
        ("closed", "swint", "frequency", 100, "none", 6),
        ("ovd", "swint", "classifier", 0, "none", 12),
        ("ovr", "swinb", "text", 100, "auto", 12),
        ("ovdr", "swinb", "text", 0, "auto", 12),
    ],
)
def test_config_matches_published_recipe(name, size, head, denoising, distillation, epochs):
    config = load_config(name, [])
    assert (config.data.split, config.model.size, config.model.head) == (name, size, head)
    assert (config.loss.denoising, config.loss.distillation) == (denoising, distillation)
    assert config.epochs == epochs
    assert config.optimizer.decay_after * epochs == pytest.approx(epochs - 1)


@pytest.mark.parametrize(("preset", "epochs", "decay_epoch"), [("swint", 12, 11), ("swinb", 25, 20)])
def test_pretraining_config_matches_published_recipe(preset, epochs, decay_epoch):
    config = load_config(f"pretrain:{preset}", [])
    assert (config.epochs, round(config.optimizer.decay_after * epochs)) == (epochs, decay_epoch)
    # `data.prompt_names` is the number of classes sampled for each image's prompt. 0 means all.
    assert (config.data.prompt_names, config.data.crop) == (80, False)
    assert (config.loss.negatives_per_edge, config.loss.denoising, config.loss.distillation) == (3, 0, "none")
