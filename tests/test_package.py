import importlib.metadata
import itertools
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from ovsgg_jax.extras import EXTRAS

ROOT = Path(__file__).parents[1]


def test_ci_runs_test_command_of_readme():
    (command,) = re.findall(r"^.*&& pytest$", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def test_source_imports_only_declared_libraries():
    def normalize_requirement(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = itertools.chain(project["dependencies"], *EXTRAS.values(), ["pillow-heif"])  # for HEIC
    declared = set(map(normalize_requirement, requirements))
    sources = "\n".join(path.read_text(encoding="utf-8") for path in ROOT.glob("ovsgg_jax/**/*.py"))
    modules = {
        a or b for a, b in re.findall(r"^ *(?:import (\w+)|from (\w+)\S* import )", sources, re.MULTILINE)
    }
    providers = importlib.metadata.packages_distributions()
    undeclared = {
        module
        for module in modules - sys.stdlib_module_names - {"ovsgg_jax"}
        if not declared.intersection(map(normalize_requirement, providers.get(module, [module])))
    }
    assert len(modules) > 30 and not undeclared


def test_predictor_imports_no_training_library():
    training_libraries = {
        "clu",
        "grain",
        "ml_collections",
        "orbax",
        "tensorflow_datasets",
        "torch",
        "transformers",
    }
    code = "import sys, ovsgg_jax.inference.predictor, ovsgg_jax.weights.hub; print(*sys.modules)"
    assert not training_libraries & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_extras_table_matches_pyproject():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {extra: tuple(packages) for extra, packages in declared.items() if extra != "dev"} == EXTRAS


def test_install_instructions_never_use_pypi_name():
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("ovsgg_jax/**/*.py")]
    pypi_install_pattern = re.compile(r"install \W?ovsgg|ovsgg[-_]jax\[")
    assert [path for path in files if pypi_install_pattern.search(path.read_text(encoding="utf-8"))] == []
