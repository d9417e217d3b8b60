"""Tests the server process of `ovsgg demo`: startup, shutdown, sessions, file access and real models."""

import json
import signal
import socket
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect

from ovsgg_jax.cli import demo, main
from ovsgg_jax.graphs import read_graphs
from ovsgg_jax.visualization.demo_sessions import MAX_SESSIONS, SessionStore
from ovsgg_jax.weights.folder import save_model
from tests.tiny_model import build_random_model
from tests.visualization.demo_runner import (
    FAKE_PROGRAM,
    download_graph,
    get_table_cells,
    open_demo_page,
    run_demo_server,
    run_documented_api_example,
    upload_file,
    write_edge_case_images,
)

REAL_PROGRAM = ["-c", "import sys, ovsgg_jax.cli; sys.exit(ovsgg_jax.cli.main())"]


def get_http_status(url, event=None):
    body = None if event is None else json.dumps(event).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
    except urllib.error.HTTPError as error:
        return error.code


def test_demo_server_blocks_file_access(demo_server):
    assert get_http_status(f"{demo_server.url}/config") == 200
    assert get_http_status(f"{demo_server.url}/gradio_api/file={demo_server.log_path}") == 404
    for path in (str(demo_server.log_path), f"{demo_server.url}/config"):
        file = {"path": path, "orig_name": "a.png", "meta": {"_type": "gradio.FileData"}}
        event = {"data": [file, "first", "", "", False], "fn_index": 0, "session_hash": "a"}
        assert get_http_status(f"{demo_server.url}/gradio_api/queue/join", event) == 400
    assert demo_server.log_path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGHUP])
def test_demo_server_exits_cleanly_after_running_prediction(browser, tmp_path, stop_signal):
    with (
        browser.new_page() as page,
        run_demo_server(tmp_path, FAKE_PROGRAM, stop_signal=stop_signal) as server,
    ):
        page.goto(server.url)
        page.get_by_label("Predicates").fill("slow")
        page.get_by_label("Predicates").press("Enter")
        while server.log_path.read_text().count("predicted") < 2:
            page.wait_for_timeout(20)
    assert server.log_path.read_text() == "Loading visual\npredicted\npredicted\nfinished\n"


def test_session_store_evicts_least_recently_used_session():
    store = SessionStore()
    for index in range(MAX_SESSIONS + 1):
        store.add_session(str(index), f"session {index}")
        assert store.find_session("0") == "session 0"
    assert store.find_session("1") is None
    assert store.add_session("2", "another session") == "session 2"


def test_model_labels_number_duplicate_names():
    labels = demo.build_model_labels(["a/model", "layout", "b/model/"])
    assert list(labels) == ["model #1", "layout", "model #3"]


def test_demo_reports_invalid_port_and_missing_dependency(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert main(["demo", f"--port={occupied_socket.getsockname()[1]}"]) == 2
    assert "Address already in use. Choose another --port" in capsys.readouterr().err
    assert main(["demo", "--port=70000"]) == 2
    assert "port must be 0-65535" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert main(["demo"]) == 2
    assert "pip install fastapi 'gradio>=" in capsys.readouterr().err


@pytest.mark.slow
def test_demo_matches_predict_command_for_real_models(browser, tmp_path):
    image_paths = write_edge_case_images(tmp_path)
    names, models = "cup,saucer,spoon", ["visual", str(tmp_path / "tiny")]
    save_model(build_random_model(), tmp_path / "tiny")
    with (
        run_demo_server(tmp_path, REAL_PROGRAM, *(f"--model={model}" for model in models)) as server,
        open_demo_page(browser, server) as page,
    ):
        expect(get_table_cells(page).nth(0)).to_have_text("spoon")
        api_graphs = run_documented_api_example(server, tmp_path)
        options = f"--objects={names}", "--predicates=on,next to", f"--out={tmp_path / 'out-api'}"
        assert main(["predict", str(tmp_path / "image.png"), *options]) == 0
        assert api_graphs[0].relations
        assert api_graphs == list(read_graphs(tmp_path / "out-api/graphs.jsonl"))

        page.get_by_label("Objects").fill(names)
        for model in models:
            page.get_by_label("Model").first.click()
            page.get_by_role("option", name=Path(model).name).click()
            output_directory = tmp_path / f"out-{Path(model).name}"
            options = f"--objects={names}", f"--model={model}", f"--out={output_directory}"
            assert main(["predict", *map(str, image_paths), *options]) == 0
            expected_graphs = read_graphs(output_directory / "graphs.jsonl")
            for image_path, expected in zip(image_paths, expected_graphs, strict=True):
                upload_file(page, image_path)
                assert expected.relations
                assert list(read_graphs(download_graph(page, tmp_path))) == [expected]
