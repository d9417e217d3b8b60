"""How the trainer sets up several processes.

`ovdr:tiny` is a small OvSGTR with novel objects and predicates (OvD+R), trained on synthetic shapes.
"""

import shutil
import socket
from unittest import mock

import jax
import pytest

from ovsgg_jax.datasets.shapes import shapes_file
from ovsgg_jax.main import main
from tests.training.runs import build_arguments, start_two_processes, wait_for_processes

CACHE_OPTION = "jax_compilation_cache_dir"
HOST_ADDRESSES = {"debian-node": "127.0.1.1", "cluster-node": "192.0.2.7"}


def resolve_host(host, _port):
    if host not in HOST_ADDRESSES:
        raise socket.gaierror
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (HOST_ADDRESSES[host], 0))]


@pytest.fixture
def initialize_mock(monkeypatch, tmp_path):
    """The mock of `jax.distributed.initialize`. Training itself is skipped."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    monkeypatch.setattr("socket.getaddrinfo", resolve_host)
    monkeypatch.setattr("ovsgg_jax.training.trainer.run_trainer", lambda *_: 0)
    previous_value = jax.config.values[CACHE_OPTION]
    jax.config.update(CACHE_OPTION, None)
    with mock.patch("jax.distributed.initialize") as initialize_mock:
        yield initialize_mock
    jax.config.update(CACHE_OPTION, previous_value)


def run_with_coordinator(coordinator):
    return main(["--config=ovdr:tiny", f"--coordinator={coordinator}", "--processes=2", "--process-id=0"])


@pytest.mark.parametrize(
    ("coordinator", "expected"),
    [
        ("127.0.0.1:1234", "127.0.0.1:1234"),
        ("[::1]:1234", "[::1]:1234"),
        ("localhost:1234", "localhost:1234"),
        ("cluster-node:1234", "cluster-node:1234"),
        ("debian-node:1234", None),
        ("unlisted-node:1234", None),
    ],
)
def test_coordinator_binds_to_address_accessible_from_other_hosts(initialize_mock, coordinator, expected):
    assert run_with_coordinator(coordinator) == 0
    assert initialize_mock.call_args.args[0] == coordinator
    assert initialize_mock.call_args.kwargs["coordinator_bind_address"] == expected


def test_coordinator_defers_to_bind_address_variable(initialize_mock, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "127.0.0.1:1234")
    assert run_with_coordinator("cluster-node:1234") == 0
    assert initialize_mock.call_args.kwargs["coordinator_bind_address"] is None


@pytest.mark.parametrize("coordinator", ["cluster-node", "cluster-node:http", "cluster-node:70000", ":1234"])
def test_coordinator_rejects_malformed_address(initialize_mock, coordinator, capsys):
    assert run_with_coordinator(coordinator) == 2
    assert "must be HOST:PORT" in capsys.readouterr().err
    initialize_mock.assert_not_called()


@pytest.mark.parametrize(("options", "workdir"), [([], "runs/ovdr-tiny"), (["--workdir=shared"], "shared")])
def test_distributed_run_caches_programs_in_workdir(initialize_mock, tmp_path, options, workdir):
    assert main(["--config=ovdr:tiny", "--distributed", *options]) == 0
    assert jax.config.values[CACHE_OPTION] == str(tmp_path.resolve() / workdir / "compiled")


def test_distributed_run_keeps_configured_compilation_cache(initialize_mock):
    jax.config.update(CACHE_OPTION, "configured")
    assert main(["--config=ovdr:tiny", "--distributed"]) == 0
    assert jax.config.values[CACHE_OPTION] == "configured"


@pytest.mark.slow
def test_second_process_reads_shared_compilation_cache(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("JAX_DEBUG_LOG_MODULES", "jax._src.compiler")
    # "shapes" is the synthetic dataset.
    train_file = shapes_file(tmp_path / "shapes", "validation")
    overrides = f"data.train={train_file}", "data.validation=", "data.test=", "steps=2"
    arguments = build_arguments("finetune:tiny", tmp_path / "run", *overrides)
    assert wait_for_processes(start_two_processes(arguments))[1] == [0, 0]
    assert capfd.readouterr().err.count("CACHE MISS for 'jit_train_step'") == 2

    for name in ("checkpoints", "model"):  # As if the run was preempted before its first checkpoint.
        shutil.rmtree(tmp_path / "run" / name)
    assert wait_for_processes(start_two_processes(arguments))[1] == [0, 0]
    assert capfd.readouterr().err.count("cache hit for 'jit_train_step'") == 2
