"""`ovsgg augment` with a real server and encoder. The LLM is tiny, so text quality is not tested.

`--towers` names the image and text encoders. A scene is a generated training text.
"""

import contextlib
import re
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from ovsgg_jax.cli import main
from ovsgg_jax.datasets.scenes import read_scenes
from ovsgg_jax.graphs import read_graphs, write_graphs
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT
from tests.training.runs import read_losses, run_main_subprocess

LLM_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOVEL_PREDICATES = "under,behind,near"


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        port = port_probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", LLM_NAME]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    log_path = tmp_path / "server.log"
    with log_path.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 600
            while not is_port_open(port):
                assert server.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_port_open(port):
    with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.mark.slow
def test_augment_output_of_real_server_trains_dpa(wordnet, real_data, server_url, tmp_path, capsys):
    train_file = real_data / "spatial_robot/graphs_train.jsonl"
    command = ["augment", str(train_file), "--novel-predicates", NOVEL_PREDICATES, "--towers", OWLVIT]
    command += ["--llm-url", server_url, "--llm-model", LLM_NAME, "--llm-concurrency", "2", "--budget", "10"]
    assert main([*command, "--out", str(tmp_path / "scenes")]) == 0
    assert main([*command, "--out", str(tmp_path / "second")]) == 0
    output = capsys.readouterr().out
    print(output)
    first_counts, second_counts = re.findall(r"(\d+) answered, (\d+) reused", output)
    assert int(first_counts[0]) > 10 and second_counts == ("0", first_counts[0])

    scenes = read_scenes(tmp_path / "scenes")
    assert scenes == read_scenes(tmp_path / "second")

    # One image per predicate suffices for a few training steps.
    graphs = list(read_graphs(train_file))
    graphs_by_predicate = {relation.predicate: graph for graph in graphs for relation in graph.relations}
    subset_file = tmp_path / "subset.jsonl"
    write_graphs(subset_file, {graph.image: graph for graph in graphs_by_predicate.values()}.values())
    settings = [
        f"data.train={subset_file}",
        f"data.novel_predicates={NOVEL_PREDICATES}",
        f"data.augmentation={tmp_path / 'scenes'}",
    ]
    settings += ["steps=2", "text.steps=6", "log_every=1", "batch_size=4"]
    log = run_main_subprocess(
        "--config=dpa:owlvit",
        f"--workdir={tmp_path / 'run'}",
        *(f"--config.{setting}" for setting in settings),
    )
    print(log)
    text_stage_losses = read_losses(log)[2:]
    assert len(text_stage_losses) == 6 and np.isfinite(text_stage_losses).all() and min(text_stage_losses) > 0
