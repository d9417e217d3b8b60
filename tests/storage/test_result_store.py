"""Tests the file format and the lock of `ResultStore`, the resumable output directory of `ovsgg predict`.

The stored key "mark" is the settings hash, and "stamp" is the input's fingerprint.
"""

import json

import pytest

from ovsgg_jax import SceneGraph
from ovsgg_jax.storage.result_store import InputItem, OutputConflictError, ResultStore
from ovsgg_jax.storage.run_record import RunRecord

RECORD = RunRecord.create({"top-k": 20})


@pytest.fixture
def item(tmp_path):
    return InputItem(tmp_path / "a.jpg", "fingerprint", None, None, lambda: "content")


def test_result_store_writes_serialized_key_names(tmp_path, item):
    with ResultStore(tmp_path, RECORD) as store:
        store.append_result(item, SceneGraph(None, 9, 9), "content")
    record = json.loads((tmp_path / "graphs.settings.json").read_text())
    assert list(record) == ["settings", "inputs", "mark", "location", "graph_file_hashes", "directories"]
    line = json.loads(store.graphs_file.read_text())
    assert line["source"] == {"file": "a.jpg", "stamp": "fingerprint", "settings": record["mark"]}
    assert line["content_hash"] == "content"


def test_result_store_resumes_after_lock_is_released(tmp_path, item):
    with ResultStore(tmp_path, RECORD) as store:
        expected = store.append_result(item, SceneGraph(None, 9, 9), "content", "explanation")
        with pytest.raises(OutputConflictError, match="another run"):
            ResultStore(tmp_path, RECORD)
    with ResultStore(tmp_path, RECORD) as store:
        assert list(store) == [expected]
        assert item in store
        assert item._replace(fingerprint="edited") not in store


def test_result_store_rejects_corrupt_line(tmp_path):
    with ResultStore(tmp_path, RECORD) as store:
        store.graphs_file.write_text("{\n")
    with pytest.raises(OutputConflictError, match="line 1 is corrupt"):
        ResultStore(tmp_path, RECORD)
