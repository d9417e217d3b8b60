import shutil

import pytest

from tests.cases.commands import INPUTS_DIRECTORY


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def copy_input_files(tmp_path):
    """A function that copies a named subdirectory of inputs/ into the working directory."""
    return lambda name: shutil.copytree(INPUTS_DIRECTORY / name, tmp_path, dirs_exist_ok=True)
