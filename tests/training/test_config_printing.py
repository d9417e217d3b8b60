"""Tests `--print-config`. `ovd` and `ovdr` are installed OvSGTR configs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from ovsgg_jax.main import main
from ovsgg_jax.registry import METHODS
from ovsgg_jax.training.config import COMMON_KEY_DESCRIPTIONS
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.config_printing import get_key_descriptions
from tests.training.config_reference import PAGE, format_page, list_config_arguments


@pytest.fixture
def print_config(tmp_path, monkeypatch, capsys):
    """Runs `--print-config` in an empty directory, and returns the value and the description by key."""
    monkeypatch.chdir(tmp_path)

    def run_and_parse(*arguments):
        assert main([*arguments, "--print-config"]) == 0
        rows = {}
        for line in filter(None, capsys.readouterr().out.splitlines()):
            assignment, _, description = line.partition("  # ")
            key, _, value = assignment.partition(" = ")
            rows[key] = ast.literal_eval(value), description
        return rows

    return run_and_parse


def test_print_config_describes_every_key_of_every_preset(print_config):
    described_keys = {method.name: set() for method in METHODS}
    for argument in list_config_arguments():
        rows, config = print_config(f"--config={argument}"), load_config(argument, [])
        sections = [value for value in config.to_dict().values() if isinstance(value, dict)]
        assert len(rows) == len(config) - len(sections) + sum(map(len, sections))
        assert [key for key, (value, text) in rows.items() if value != config[key] or not text] == []
        described_keys[config.method] |= rows.keys()
    for method_name, keys in described_keys.items():  # Every description has a key.
        assert get_key_descriptions(method_name).keys() - COMMON_KEY_DESCRIPTIONS.keys() <= keys
    assert not list(Path().iterdir())


def test_print_config_applies_overrides_and_shows_custom_keys(print_config):
    Path("mine.py").write_text(
        "from ovsgg_jax.configs import ovd\n"
        "def get_config():\n"
        "    config = ovd.get_config().unlock()\n"
        "    config.note = 'first try'\n"
        "    return config\n"
    )
    rows = print_config("--config=mine.py", "--config.optimizer.learning_rate=0.5", "--noconfig.data.flip")
    assert rows["optimizer.learning_rate"] == (0.5, "The learning rate of the detector")
    assert (rows["data.flip"][0], rows["note"]) == (False, ("first try", ""))


def test_print_config_imports_no_training_library():
    code = "import sys, ovsgg_jax.main as m; m.main(['--config=ovdr', '--print-config']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    assert "ml_collections" in modules and not {"jax", "grain", "orbax"} & set(modules)


def test_config_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == format_page(), "run: python -m tests.training.config_reference"
