import pytest

from launch.sources import PYTHON_VERSION, SOURCE_PATHS, SourceTree, find_source_tree
from tests.launch.fake_tools import REPOSITORY_ROOT


def test_source_tree_hash_depends_only_on_source_files(tmp_path):
    def write_and_hash(name, text, pyproject=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return SourceTree({"configs": tmp_path / "configs"}, {"pyproject.toml": pyproject}).compute_hash()

    initial_hash = write_and_hash("configs/a.py", "1")
    assert write_and_hash("configs/__pycache__/a.pyc", "1") == write_and_hash("runs/log", "1") == initial_hash
    assert write_and_hash("configs/a.py", "1", pyproject="[project]") != initial_hash
    assert write_and_hash("configs/a.py", "2") != initial_hash


def test_find_source_tree_rejects_config_file_that_hosts_would_lack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").touch()
    with pytest.raises(ValueError, match=r"--config=mine\.py is not copied"):
        find_source_tree("mine.py:tiny")
    assert tuple(find_source_tree(str(tmp_path / "mine.py")).copied_paths) == SOURCE_PATHS


def test_docker_image_has_source_paths_and_project_python_version():
    patterns = (REPOSITORY_ROOT / "launch/Dockerfile.dockerignore").read_text().splitlines()
    assert "*" in patterns and {line[1:] for line in patterns if line.startswith("!")} == set(SOURCE_PATHS)
    assert (REPOSITORY_ROOT / ".python-version").read_text().strip() == PYTHON_VERSION
    assert f"FROM python:{PYTHON_VERSION}-slim" in (REPOSITORY_ROOT / "launch/Dockerfile").read_text()
