"""The demo's HTTP server. It makes no outbound connections, serves no user files, and deletes uploads."""

import contextlib
import json
import os
import re
import signal
import socket
import tempfile
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI, Request, Response

from ovsgg_jax.visualization.demo import Demo
from ovsgg_jax.visualization.demo_api import add_api_routes
from ovsgg_jax.visualization.demo_models import MAX_UPLOAD_MEGABYTES, DemoModels

# The routes of the API and the page. Gradio's other routes serve files, fetch URLs and store run histories.
_ALLOWED_ROUTES = re.compile(
    r"/(|api/(models|predict)|config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+"
    r"|gradio_api/(info|app_id|upload|upload_progress|queue/join|queue/data))"
)
# Prevents browsers from sending requests to other hosts.
_CONTENT_SECURITY_POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'"
_STOP_SIGNALS = [member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_MAX_EVENT_BYTES = 1 << 20


def serve_demo(models: DemoModels, listener: socket.socket) -> None:
    """Serves `models` on the socket `listener` until the process receives SIGINT, SIGTERM or SIGHUP."""
    for stop_signal in _STOP_SIGNALS:
        if signal.getsignal(stop_signal) is not signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(stop_signal, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="ovsgg-demo-") as upload_directory,
        contextlib.suppress(KeyboardInterrupt),
    ):
        os.environ["GRADIO_TEMP_DIR"] = upload_directory  # Gradio has no parameter for this directory.
        application = _build_application(models, Path(upload_directory))
        server = uvicorn.Server(uvicorn.Config(application, log_level="warning"))
        # In the main thread, uvicorn would install signal handlers that wait for all connections to close.
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        host, port = listener.getsockname()[:2]
        print(f"Open http://{f'[{host}]' if ':' in host else host}:{port}  (Ctrl+C stops it)", flush=True)
        thread.join()
        raise OSError("the server exited unexpectedly")
    models.close()


def _build_application(models: DemoModels, upload_directory: Path) -> FastAPI:
    application = FastAPI(openapi_url=None)
    add_api_routes(application, models)

    @application.middleware("http")
    async def filter_request(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if not _ALLOWED_ROUTES.fullmatch(path := request.scope["path"]):
            return Response(status_code=404)
        if path.endswith("/queue/join") and not await _is_event_allowed(request, upload_directory):
            return Response(status_code=400)
        response = await call_next(request)
        response.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
        return response

    return gr.mount_gradio_app(
        application,
        Demo(models).build_interface(),
        "/",
        theme=gr.themes.Base(font=gr.themes.Font("system-ui"), font_mono=gr.themes.Font("monospace")),
        max_file_size=MAX_UPLOAD_MEGABYTES << 20,
        footer_links=[],
        show_error=False,  # An exception's message may contain paths on the server.
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        mcp_server=False,
        pwa=False,
    )


async def _is_event_allowed(request: Request, upload_directory: Path) -> bool:
    """Returns whether the event in `request` is within `_MAX_EVENT_BYTES` and has only allowed paths.

    A path must be inside `upload_directory`, since Gradio would download a file whose path is a URL.
    """

    def validate_path(record: dict[str, Any]) -> None:
        if "path" in record and not Path(record["path"]).resolve().is_relative_to(upload_directory.resolve()):
            raise ValueError(f"path {record['path']!r} is outside {upload_directory}")

    try:
        if int(request.headers["content-length"]) > _MAX_EVENT_BYTES:
            return False
        json.loads(await request.body(), object_hook=validate_path)
    except (KeyError, TypeError, ValueError):
        return False
    return True
