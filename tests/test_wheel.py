"""The wheel has every file of the package, and its launchers and download scripts need no checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from launch.sources import SOURCE_PATHS
from tests.launch.fake_tools import REPOSITORY_ROOT, FakeCluster
from tests.launch.test_tpu_vm import add_fake_tpu_programs

pytestmark = pytest.mark.xdist_group("wheel")
TRAINER_ARGUMENTS = ["--config=configs/custom.py:tiny", "--workdir=gs://bucket/run"]


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory).as_posix() for path in paths}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The unpacked wheel, built from only the paths that the launchers copy."""
    directory = tmp_path_factory.mktemp("wheel")
    (source := directory / "source").mkdir()
    subprocess.run(["cp", "-R", *SOURCE_PATHS, source], cwd=REPOSITORY_ROOT, check=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", source], cwd=directory, check=True)
    (wheel,) = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    shutil.rmtree(source)
    return directory / "site"


@pytest.fixture
def cluster(site_directory, tmp_path):
    cluster = FakeCluster(tmp_path / "a b's")
    cluster.use_installed_package(site_directory)
    (cluster.directory / "configs").mkdir()
    (cluster.directory / "configs/custom.py").write_text("from ovsgg_jax.configs.ovdr import get_config\n")
    (cluster.directory / "configs/unrelated.py").touch()
    yield cluster
    cluster.stop_trainers()


def assert_complete_source_tree(directory, site_directory):
    package_files = {f"ovsgg_jax/{name}" for name in list_files(site_directory / "ovsgg_jax")}
    assert list_files(directory) == package_files | {
        "pyproject.toml",
        "LICENSE",
        "NOTICE",
        "configs/custom.py",
    }
    actual, expected = (
        tomllib.loads((root / "pyproject.toml").read_text())["project"]
        for root in (directory, REPOSITORY_ROOT)
    )
    assert list(map(Requirement, actual["dependencies"])) == list(map(Requirement, expected["dependencies"]))
    extras = expected["optional-dependencies"]
    assert actual["optional-dependencies"] == {name: extras[name] for name in ("cloud", "convert", "tpu")}


def test_wheel_contains_all_package_files(site_directory):
    expected = list_files(REPOSITORY_ROOT / "ovsgg_jax")
    for name in ("configs", "data_prep", "launch"):
        expected |= {f"{name}/{file}" for file in list_files(REPOSITORY_ROOT / name)}
    assert list_files(site_directory / "ovsgg_jax") == expected
    assert [path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"] == ["ovsgg_jax"]


def test_installed_scripts_import_nothing_from_checkout(site_directory, tmp_path):
    paths = [*REPOSITORY_ROOT.glob("data_prep/[!_]*.py"), *REPOSITORY_ROOT.glob("launch/[!_]*.py")]
    modules = ", ".join(f"ovsgg_jax.{path.parent.name}.{path.stem}" for path in paths)
    code = f"import {modules}; print(*(module.__file__ for module in ({modules})), sep='\\n')"
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert [Path(line).parents[2] for line in output.splitlines()] == [site_directory] * len(paths)


@pytest.mark.skipif(not shutil.which("setsid"), reason="the worker's scripts are for Linux")
def test_installed_tpu_vm_launcher_copies_package_and_config(cluster, site_directory):
    add_fake_tpu_programs(cluster)
    cluster.launch_job("tpu_vm", "--tpu=pod", "--zone=a", "--", *TRAINER_ARGUMENTS, via_dry_run=True)
    expected_arguments = ["-m", "ovsgg_jax.main", *TRAINER_ARGUMENTS, "--distributed"]
    assert cluster.wait_for_trainer()["arguments"] == expected_arguments
    assert_complete_source_tree(cluster.directory / "ovsgg-launch/code", site_directory)


def test_installed_xpk_launcher_builds_image_of_package_and_config(cluster, site_directory):
    cluster.add_program("docker", '[[ $1 == push ]] || cp -R "${*: -1}" "$CLUSTER_ROOT/context"')
    cluster.add_program("xpk")
    options = "--cluster=pods", "--workload=run", "--tpu-type=v6e-8", "--repository=registry.invalid/ovsgg"
    cluster.launch_job("xpk", *options, "--", *TRAINER_ARGUMENTS)
    assert f"--file={site_directory}/ovsgg_jax/launch/Dockerfile" in cluster.get_calls("docker")[0]
    assert_complete_source_tree(cluster.directory / "context", site_directory)
