"""Commands of release 0.1.0 that need the edge head on OWL-ViT. tests/compatibility resumes its workdir.

The edge head is OvSGTR's relation classifier. `start` is the config key of the initial checkpoint.
"""

import shlex
from pathlib import Path

import pytest

from ovsgg_jax.main import main
from ovsgg_jax.weights.folder import save_model
from tests.random_models import build_edge_head_model
from tests.training.runs import write_shapes


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_suggested_arguments(message):
    return shlex.split(message.split("python -m ovsgg_jax.main")[-1])


@pytest.mark.parametrize(
    ("flag", "replacement"),
    [
        ("--config.data.max_boxes=50", "data.max_boxes: loss.pairs_per_image sets"),
        ("--noconfig.model.image_features", "model.image_features: the model also scores graphs that have"),
        ("--config.teacher=runs/my teacher", "teacher: predicates that are absent from data.train keep"),
    ],
)
def test_removed_key_names_replacement_and_edge_head_command(flag, replacement, capsys):
    assert main(["--config", "configs/finetune.py:tiny", flag, "--workdir", "my run"]) == 2
    message = capsys.readouterr().err
    assert replacement in message
    assert parse_suggested_arguments(message) == ["--config=ovsgtr_owlvit:tiny", "--workdir=my run", flag]


@pytest.mark.parametrize("method", ["finetune", "ovsgtr_owlvit"])
def test_default_workdir_of_edge_head_is_named_in_command(method, capsys):
    Path("runs/finetune-owlvit").mkdir(parents=True)
    Path("runs/finetune-owlvit/config.json").write_text(f'{{"method": "{method}"}}')
    assert main(["--config=finetune", "--mode=eval"]) == 2
    expected = ["--config=ovsgtr_owlvit", "--workdir=runs/finetune-owlvit", "--mode=eval"]
    assert parse_suggested_arguments(capsys.readouterr().err) == expected


def test_edge_head_as_start_names_its_config(tmp_path, capsys):
    save_model(build_edge_head_model(), "head")
    train_path = write_shapes(tmp_path, train=2)["train"]
    assert main(["--config=finetune", "--config.start=head", f"--config.data.train={train_path}"]) == 2
    assert "replace --config=finetune with --config=ovsgtr_owlvit" in capsys.readouterr().err
