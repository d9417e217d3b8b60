"""Every option of every entry point has help text."""

import argparse
import contextlib
import runpy
import sys

import pytest

from ovsgg_jax import cli, main, tables

SCRIPT_MODULES = [f"launch.{name}" for name in ("local", "slurm", "tpu_vm", "xpk")]
SCRIPT_MODULES += ["data_prep.layout", "data_prep.vg150"]


@contextlib.contextmanager
def assert_complete_help(monkeypatch):
    """Asserts that the `with` block prints the help of one parser, which documents all its options."""
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser: parsers.append(parser))
    with pytest.raises(SystemExit):
        yield
    (parser,) = parsers
    assert [action.dest for action in parser._actions if not action.help] == []
    assert parser.format_help().startswith("usage:")


@pytest.mark.parametrize("name", [command.__name__.rpartition(".")[2] for command in cli.COMMANDS])
def test_subcommand_help_documents_every_option(name, monkeypatch):
    with assert_complete_help(monkeypatch):
        cli.main([name.replace("_", "-"), "--help"])


@pytest.mark.parametrize("module", [main, tables])
def test_training_help_documents_every_option(module, monkeypatch):
    with assert_complete_help(monkeypatch):
        module.main(["--help"])


@pytest.mark.parametrize("name", SCRIPT_MODULES)
def test_script_help_documents_every_option(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    monkeypatch.delitem(sys.modules, name, raising=False)  # runpy warns if the module is already imported.
    with assert_complete_help(monkeypatch):
        runpy.run_module(name, run_name="__main__")
