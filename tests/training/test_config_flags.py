"""Tests `load_config`. `ovdr` and `closed` are installed OvSGTR configs, and `swint` is the Swin-T preset."""

import re
from pathlib import Path

import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.training.config_flags import list_overridden_keys, load_config


@pytest.fixture(autouse=True)
def directory_outside_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["ovdr", "configs/ovdr.py", "./configs/ovdr.py"])
def test_load_config_finds_installed_config(name):
    assert load_config(f"{name}:swint", []).name == "ovdr-swint"


def test_load_config_prefers_existing_file():
    Path("configs").mkdir()
    Path("configs/ovdr.py").write_text("from ovsgg_jax.configs.closed import get_config")
    assert load_config("configs/ovdr.py:swint", []).name == "closed-swint"


@pytest.mark.parametrize("name", ["custom/ovdr.py", "ovdr.py", "/absent/configs/ovdr.py"])
def test_load_config_rejects_other_missing_paths(name):
    with pytest.raises(InputError, match="neither a file nor"):
        load_config(name, [])


def test_load_config_applies_each_form_of_override():
    overrides = ["--config.steps", "3", "--noconfig.data.flip", "--config.model.recompute", "--config.seed=2"]
    config = load_config("ovdr", overrides)
    assert (config.steps, config.data.flip, config.model.recompute, config.seed) == (3, False, True, 2)
    assert config.is_locked


@pytest.mark.parametrize("key", ["data.trian", "absent.train", "steps.count", ""])
def test_load_config_rejects_unknown_key(key):
    with pytest.raises(InputError, match=f"unknown config key '{key}'"):
        load_config("ovdr", [f"--config.{key}=1"])


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [("def get_config(:", "SyntaxError"), ("", "get_config"), ("def get_config(): pass", "not a ConfigDict")],
)
def test_load_config_reports_invalid_config_file(source, expected_message):
    Path("custom.py").write_text(source)
    with pytest.raises(InputError, match=expected_message):
        load_config("custom.py", [])


@pytest.mark.parametrize(
    ("flag", "expected_keys"),
    [
        ("--config.learning_rate", ["optimizer.learning_rate", "optimizer.relation_learning_rate"]),
        ("--config.lr", ["optimizer.learning_rate"]),
        ("--config.data.trian", ["data.train"]),
        ("--config.data.batch_size", ["batch_size"]),
        ("--config.data.val", ["data.validation", "validate_every"]),
        ("--batch-size", ["batch_size"]),
        ("--config.xyzzy", []),
    ],
)
def test_load_config_suggests_nearest_keys(flag, expected_keys):
    with pytest.raises(InputError, match="--print-config") as error_info:
        load_config("ovdr", [f"{flag}=1"])
    assert re.findall(r"--config\.([\w.]+)", str(error_info.value)) == expected_keys


def test_list_overridden_keys_covers_every_flag_syntax():
    Path("flags.txt").write_text("--config.seed=3\n")
    overrides = [
        "--noconfig.evaluation.box_ap",
        "-config.steps=7",
        "--config.batch_size",
        "2",
        "--flagfile=flags.txt",
    ]
    config = load_config("ovdr", overrides)
    assert (config.evaluation.box_ap, config.steps, config.batch_size, config.seed) == (False, 7, 2, 3)
    assert list_overridden_keys(overrides) == ["evaluation.box_ap", "steps", "batch_size", "seed"]
