"""A fake Cloud Storage server, for programs that are isolated from every other host.

`FakeBucket.run_programs` creates a network namespace that has only the loopback interface, and runs this file
in it. This file emulates the subset of the JSON API that gcsfs, TensorStore and ArrayRecord use, and
starts the programs.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

NETWORK_NAMESPACE_COMMAND = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]
# Orbax's gRPC client has no setting for another endpoint. Without it, Orbax uses HTTP.
_PRELUDE = """
from unittest import mock
mock.patch("orbax.checkpoint._src.path.gcs_utils._get_storage_control_client", lambda: None).start()
"""
_API_PATH = re.compile(r"(?:/download|/upload)?/storage/v1/b/([^/]+)(/o)?/?(.*)")


class FakeBucket:
    """gs://bucket. Each object is a file in `directory`, which has no subdirectories."""

    def __init__(self, directory):
        self.directory = Path(directory)

    def get_file(self, name):
        return self.directory / quote(name, safe="")

    def list_names(self, prefix=""):
        names = (unquote(file.name) for file in self.directory.iterdir())
        return sorted(name for name in names if name.startswith(prefix))

    def upload_directory(self, directory, prefix):
        for file in directory.rglob("*"):
            if file.is_file():
                self.get_file(f"{prefix}/{file.relative_to(directory)}").write_bytes(file.read_bytes())

    def run_programs(self, *programs):
        """Runs the Python sources `programs` concurrently, each in its own process."""
        command = [*NETWORK_NAMESPACE_COMMAND, sys.executable, "-P", __file__, self.directory, *programs]
        return subprocess.run(command, capture_output=True, text=True)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def send_reply(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.route_request(url.path, body)
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = send_reply

    def log_message(self, *_):
        pass

    def route_request(self, path, body):
        if not (match := _API_PATH.fullmatch(path)):
            self.server.unexpected_requests.append(f"{self.command} {path}")
            return 400, b"", {}
        bucket, has_objects, object_path = match.groups()
        if bucket != "bucket":
            return (401 if bucket == "private" else 404), b"", {}
        if not has_objects:
            return 200, {"kind": "storage#bucket", "name": bucket}, {}
        if path.startswith("/upload"):
            return self.receive_upload(body)
        if not object_path:
            return 200, self.list_objects(), {}
        name, *target = map(unquote, re.split(r"/(moveTo|rewriteTo)/(?:b/bucket/)?o/", object_path))
        file = self.server.bucket.get_file(name)
        if not file.exists():
            return 404, b"", {}
        if error_status := self.check_precondition(name):
            return error_status, b"", {}
        if target:
            copy = self.store_object(target[1], file.read_bytes())[1]
            if target[0] == "rewriteTo":
                return 200, {"done": True, "resource": copy}, {}
            file.unlink()
            return 200, copy, {}
        if self.command == "DELETE":
            file.unlink()
            return 204, b"", {}
        return (
            self.read_media(name) if self.query.get("alt") == "media" else (200, self.get_metadata(name), {})
        )

    def get_generation(self, name):
        file = self.server.bucket.get_file(name)
        return str(file.stat().st_mtime_ns if file.exists() else 0)

    def check_precondition(self, name):
        if self.query.get("ifGenerationMatch", self.get_generation(name)) != self.get_generation(name):
            return 412
        return 304 if self.query.get("ifGenerationNotMatch") == self.get_generation(name) else None

    def get_metadata(self, name):
        size, time = self.server.bucket.get_file(name).stat().st_size, "2027-01-01T00:00:00.000Z"
        metadata = {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(size)}
        return metadata | {"generation": self.get_generation(name), "timeCreated": time, "updated": time}

    def list_objects(self):
        prefix, items, subdirectories = self.query.get("prefix", ""), [], set()
        for name in self.server.bucket.list_names(prefix):
            if self.query.get("startOffset", "") <= name < self.query.get("endOffset", "\U0010ffff"):
                first_component, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and self.query.get("delimiter"):
                    subdirectories.add(f"{prefix}{first_component}/")
                else:
                    items.append(self.get_metadata(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(subdirectories)}

    def read_media(self, name):
        data = self.server.bucket.get_file(name).read_bytes()
        headers = {"x-goog-generation": self.get_generation(name), "x-goog-stored-content-length": len(data)}
        if not (range_match := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))) or not data:
            return 200, data, headers
        first, last = range_match.groups()
        start = int(first) if first else max(0, len(data) - int(last))
        chunk = data[start : int(last) + 1 if first and last else None]
        headers["Content-Range"] = f"bytes {start}-{start + len(chunk) - 1}/{len(data)}"
        return (206, chunk, headers) if chunk else (416, b"", {})

    def receive_upload(self, body):
        upload_type = self.query.get("uploadType")
        if upload_type == "media":
            return self.store_object(self.query["name"], body)
        if upload_type == "multipart":
            boundary = b"--" + self.headers.get_boundary().encode()
            metadata, data = (chunk.partition(b"\n\n")[2][:-1] for chunk in body.split(boundary)[1:3])
            return self.store_object(json.loads(metadata)["name"], data)
        if "upload_id" not in self.query:
            self.server.uploads[key := uuid.uuid4().hex] = json.loads(body)["name"], bytearray()
            return 200, b"", {"Location": f"http://{self.headers['Host']}{self.path}&upload_id={key}"}
        name, data = self.server.uploads[self.query["upload_id"]]
        data += body
        if self.headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        return self.store_object(name, data)

    def store_object(self, name, data):
        if error_status := self.check_precondition(name):
            return error_status, b"", {}
        self.server.bucket.get_file(name).write_bytes(data)
        return 200, self.get_metadata(name), {}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # gcsfs drops requests it no longer needs.
            super().handle_error(request, address)


def _build_environment(host, home):
    """Returns variables that point each client at the fake server, with none of the user's credentials."""
    inherited = {
        name: os.environ[name] for name in ("PATH", "PYTHONPATH", "OVSGG_CACHE") if name in os.environ
    }
    return inherited | {
        "HOME": home,
        "JAX_PLATFORMS": "cpu",
        "HF_HUB_OFFLINE": "1",
        "EPATH_USE_TF": "false",
        # gcsfs and google-cloud-storage
        "STORAGE_EMULATOR_HOST": f"http://{host}",
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "GCSFS_NO_TELEMETRY": "1",
        "NO_GCE_CHECK": "true",
        # TensorStore
        "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        # ArrayRecord
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{host}",
        # A client that still looked for credentials would query the fake server, and fail the test.
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
    }


def _serve_and_run(directory, *programs):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    server = _Server(("127.0.0.1", 0), _Handler)
    server.bucket, server.lock = FakeBucket(directory), threading.Lock()
    server.uploads, server.unexpected_requests = {}, []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as home:
        environment = _build_environment(f"127.0.0.1:{server.server_port}", home)
        processes = [
            subprocess.Popen([sys.executable, "-c", _PRELUDE + program], env=environment)
            for program in programs
        ]
        try:
            statuses = [process.wait(timeout=600) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert not server.unexpected_requests, server.unexpected_requests
    return max(statuses, key=abs)


if __name__ == "__main__":
    sys.exit(_serve_and_run(*sys.argv[1:]))
