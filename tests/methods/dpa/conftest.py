"""One DPA-SGG training run and its data, which the test modules of this directory share.

A scene is a short training text with its triplets.
"""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from ovsgg_jax.datasets.shapes import shapes_file
from ovsgg_jax.graphs import read_graphs, write_graphs
from ovsgg_jax.main import main
from ovsgg_jax.methods.dpa import initialization, recipe
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from tests.methods.dpa.runs import build_arguments, write_text_scenes


class BaselineRun(NamedTuple):
    workdir: Path
    stdout: str
    load_counts: dict[str, int]


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dpa")
    graphs = list(read_graphs(shapes_file(directory, "validation")))
    for name, split_graphs in {
        "train": graphs[:32],
        "validation": graphs[32:41],
        "test": graphs[41:],
    }.items():
        write_graphs(directory / f"small-{name}.jsonl", split_graphs)
    write_text_scenes(directory / "text")
    return directory


@pytest.fixture(scope="session")
def baseline_run(data_directory):
    """An uninterrupted run, during which a download would fail."""
    workdir = data_directory / "run"
    with (
        mock.patch("ovsgg_jax.weights.dual_encoder_loading.download_hub_file", side_effect=AssertionError),
        mock.patch.object(recipe, "load_dual_encoder", wraps=load_dual_encoder) as encoder_spy,
        mock.patch.object(initialization, "read_scenes", wraps=initialization.read_scenes) as scenes_spy,
        contextlib.redirect_stdout(io.StringIO()) as stdout,
    ):
        assert main(build_arguments(data_directory, workdir)) == 0
    return BaselineRun(
        workdir, stdout.getvalue(), {"encoder": encoder_spy.call_count, "scenes": scenes_spy.call_count}
    )


@pytest.fixture(scope="session")
def sample_graph(data_directory):
    return next(iter(read_graphs(data_directory / "small-test.jsonl")))
