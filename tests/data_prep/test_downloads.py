"""Downloading and unpacking, against a local HTTP server."""

import hashlib
import http.server
import importlib
import io
import json
import re
import tarfile
import threading
import zipfile

import numpy as np
import pytest
from PIL import Image

from data_prep import vrd
from data_prep.archives import fetch_and_unpack, run_script
from data_prep.downloads import RemoteFile, download_file
from ovsgg_jax.datasets.reader import read_split
from ovsgg_jax.errors import InputError

CONTENT = np.random.default_rng(0).bytes(10_000)


class RangeRequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        content = server.files[self.path]
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        is_resumed = server.supports_ranges and self.headers["If-Range"] == etag
        offset = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if is_resumed else 0
        server.request_offsets.append(offset)
        self.send_response(206 if is_resumed else 200)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", len(content) - offset)
        self.end_headers()
        self.wfile.write(content[offset : server.disconnect_offset])
        server.disconnect_offset = None

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.files, server.request_offsets = {"/a": CONTENT}, []
        server.supports_ranges, server.disconnect_offset = True, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("supports_ranges", "retry_content", "offset"),
    [(True, CONTENT, 3999), (False, CONTENT, 0), (True, CONTENT[::-1], 0)],
    ids=["resumes", "no range support", "file changed"],
)
def test_download_file_completes_after_interruption(server, tmp_path, supports_ranges, retry_content, offset):
    remote_file, path = RemoteFile(f"{server.url}/a"), tmp_path / "a"
    server.supports_ranges, server.disconnect_offset = supports_ranges, 4000
    with pytest.raises(InputError, match="Rerun the command to resume"):
        download_file(remote_file, path)
    assert not path.exists()
    server.files["/a"] = retry_content
    assert (
        download_file(remote_file, path).read_bytes()
        == download_file(remote_file, path).read_bytes()
        == retry_content
    )
    assert server.request_offsets == [0, offset]


def test_download_file_rejects_wrong_checksum(server, tmp_path):
    with pytest.raises(InputError, match="checksum mismatch"):
        download_file(RemoteFile(f"{server.url}/a", "0" * 64), tmp_path / "a")
    assert not (tmp_path / "a").exists()
    assert download_file(
        RemoteFile(f"{server.url}/a", hashlib.sha256(CONTENT).hexdigest()), tmp_path / "a"
    ).exists()


def test_run_script_downloads_unpacks_and_prepares(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    image = {"id": 1, "file_name": "1.jpg", "width": 8, "height": 8}
    with zipfile.ZipFile(captions := io.BytesIO(), "w") as archive:
        content = {"images": [image], "annotations": [{"image_id": 1, "caption": "Night."}]}
        archive.writestr("annotations/captions_train2017.json", json.dumps(content))
    Image.new("RGB", (8, 8)).save("1.jpg")
    with tarfile.open(fileobj=(images := io.BytesIO()), mode="w:gz") as archive:
        archive.add("1.jpg", "train2017/1.jpg")
    server.files = {"/a.zip": captions.getvalue(), "/b.tar.gz": b"<html>Please sign in</html>"}
    archives = {name[1]: RemoteFile(server.url + name) for name in server.files}

    assert run_script("coco", archives, "", []) == 2
    assert "b.tar.gz is not a valid archive" in capsys.readouterr().err
    (tmp_path / "data/downloads/b/b.tar.gz").unlink()
    server.files["/b.tar.gz"] = images.getvalue()
    assert run_script("coco", archives, "", []) == 0
    assert [graph.captions for graph in read_split("data/coco", "train")] == [("Night.",)]
    assert len(server.request_offsets) == 3


def test_scripts_use_same_key_for_shared_archive():
    archives_by_script = [
        importlib.import_module(f"data_prep.{name}").ARCHIVES
        for name in ("vg150", "vg", "gqa", "vrd", "coco")
    ]
    pairs = {pair for archives in archives_by_script for pair in archives.items()}
    assert len(pairs) == len(dict(pairs)) == len({remote_file.url for _, remote_file in pairs})


def test_fetch_and_unpack_skips_zip_member_outside_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../../outside.txt", "")
        archive.writestr("inside.txt", "")
    directory = fetch_and_unpack(
        RemoteFile((tmp_path / "a.zip").as_uri()), [tmp_path], tmp_path / "downloads"
    )
    assert (directory / "inside.txt").exists() and not (tmp_path / "outside.txt").exists()


def test_fetch_and_unpack_rejects_tar_member_outside_directory(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../../outside.txt"))
    with pytest.raises(InputError, match="not a valid archive"):
        fetch_and_unpack(RemoteFile((tmp_path / "a.tar.gz").as_uri()), [tmp_path], tmp_path / "downloads")
    assert not (tmp_path / "outside.txt").exists()


def write_vrd(directory):
    """Writes VRD's annotation files, and returns the bytes of an sg_dataset.zip with their one image."""
    directory.mkdir()
    box = {"category": 0, "bbox": [0, 4, 0, 4]}
    annotations = {"1.jpg": [{"subject": box, "predicate": 0, "object": box | {"bbox": [2, 8, 2, 8]}}]}
    for name, content in {"annotations_train": annotations, "objects": ["cup"], "predicates": ["on"]}.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("sg_dataset/sg_train_images/1.jpg", image.getvalue())
    return content.getvalue()


@pytest.fixture
def run_vrd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: pytest.fail("nothing may be downloaded"))
    return lambda *arguments: run_script("vrd", vrd.ARCHIVES, "", arguments)


def test_vrd_without_source_reports_mirror_urls(run_vrd, capsys):
    assert run_vrd() == 2
    assert re.search(r"no longer served.*--source.*https://github.com/", capsys.readouterr().err)


@pytest.mark.parametrize("is_unpacked", [False, True])
def test_vrd_reads_images_from_source(run_vrd, tmp_path, is_unpacked):
    archive = write_vrd(tmp_path / "copy")
    if is_unpacked:
        zipfile.ZipFile(io.BytesIO(archive)).extractall("copy")
    else:
        (tmp_path / "copy/sg_dataset.zip").write_bytes(archive)
    assert run_vrd("--source=copy") == 0
    (graph,) = read_split("data/vrd", "train")
    # `graph.triplet` returns the (subject, predicate, object) names of a relation.
    assert (graph.width, graph.triplet(graph.relations[0])) == (8, ("cup", "on", "cup"))
