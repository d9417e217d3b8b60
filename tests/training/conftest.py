from pathlib import Path

import pytest

from tests.training.runs import run_main_subprocess, write_shapes

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


@pytest.fixture(scope="session")
def tiny_workdir(tmp_path_factory):
    """The output directory of a small OvSGTR run. It takes minutes, so only slow tests use it."""
    workdir = tmp_path_factory.mktemp("tiny")
    run_main_subprocess(
        f"--config={CONFIG_DIRECTORY / 'ovdr.py'}:tiny", f"--workdir={workdir}", HF_HUB_OFFLINE="1"
    )
    return workdir


@pytest.fixture(scope="session")
def small_train_file(tmp_path_factory):
    """A graph file of 40 synthetic scenes."""
    # "shapes" is the synthetic dataset.
    return write_shapes(tmp_path_factory.mktemp("shapes"), train=40)["train"]
