import functools
import http.server
import logging
import re
import socket
import threading
from unittest import mock

import huggingface_hub
import pytest

from ovsgg_jax.cli import main
from ovsgg_jax.errors import InputError
from ovsgg_jax.weights.download import download_hub_file


def test_download_uses_network_only_for_uncached_file(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--model"
    for name, content in {"refs/main": "abc", "snapshots/abc/config.json": "{}"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(content)

    with mock.patch("huggingface_hub.hf_hub_download", side_effect=ConnectionError("no\nroute")):
        assert (
            download_hub_file("owner/model", "config.json", "the model")
            == repository / "snapshots/abc/config.json"
        )
        with pytest.raises(
            InputError, match=r"^cannot download vocab.json \(ConnectionError\).*download the model$"
        ):
            download_hub_file("owner/model", "vocab.json", "the model")


def test_download_suppresses_retry_warnings(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Skips the client's retry delays.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    logger, records = logging.getLogger("huggingface_hub"), []
    monkeypatch.setattr(logger, "handlers", [mock.Mock(level=0, handle=records.append)])
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        download_file = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=endpoint, cache_dir=tmp_path
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
        with pytest.raises(InputError, match="Check the connection"):
            download_hub_file("owner/model", "config.json", "the model")
    logger.warning("a later warning")
    assert [record.getMessage() for record in records] == ["a later warning"]


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """A fake hub on loopback, for the real client. It responds to every request with its `status`."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Skips the client's retry delays.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)  # Overrides the environment.
    with http.server.HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download_file = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "remedy"), [(429, "rate limit.*HF_TOKEN"), (401, "HF_TOKEN"), (503, "later")]
)
def test_predict_reports_hub_status(hub_server, tmp_path, capsys, status, remedy):
    hub_server.status = status
    assert main(["predict", "--sample", "--model=ovsgtr-ovd-swint-mega", f"--out={tmp_path / 'out'}"]) == 2
    error = capsys.readouterr().err
    assert re.search(f"status {status}.*{remedy}", error)
    assert "connection" not in error


def test_download_offline_names_environment_variable(hub_server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="not cached, and HF_HUB_OFFLINE is set"):
        download_hub_file(
            "owner/model", "model.safetensors", "the model", fallback_files=["pytorch_model.bin"]
        )
