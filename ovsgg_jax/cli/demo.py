"""Serve a web page and an HTTP API that predict scene graphs for uploaded images."""

import argparse
import importlib.util
import logging
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import ovsgg_jax
from ovsgg_jax.errors import InputError
from ovsgg_jax.extras import build_missing_extra_error

_LOGGER = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `ovsgg demo` to `parser`."""
    parser.epilog = "Open the printed URL in a browser, and press Ctrl+C to stop. Requires the 'demo' extra."
    parser.add_argument(
        "--model",
        action="append",
        metavar="M",
        help="name of a published model, or path of a model directory, a training workdir or a .pth "
        f"checkpoint; repeat it to offer several models (default: {ovsgg_jax.DEFAULT_MODEL})",
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="address to listen on; 0.0.0.0 accepts connections from other machines, without authentication "
        "(default: %(default)s, this machine only)",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=7860,
        metavar="N",
        help="port to listen on; 0 selects a free port (default: %(default)s)",
    )


def run_subcommand(arguments: argparse.Namespace) -> int:
    """Runs `ovsgg demo` with `arguments`, and returns the exit status."""
    if importlib.util.find_spec("gradio") is None:
        raise build_missing_extra_error("demo", "the demo needs Gradio")

    # Bind first, so that a port in use is reported before Gradio and the models load.
    with create_listening_socket(arguments.host, arguments.port) as server_socket:
        from ovsgg_jax.visualization.demo_models import DemoModels
        from ovsgg_jax.visualization.demo_server import serve_demo

        sources = list(dict.fromkeys(arguments.model or [ovsgg_jax.DEFAULT_MODEL]))
        _LOGGER.info("Loading %s", ", ".join(sources))
        predictors = dict(zip(build_model_labels(sources), map(ovsgg_jax.load, sources), strict=True))
        serve_demo(DemoModels(predictors), server_socket)
    return 0


def create_listening_socket(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on `host` and `port`. Port 0 selects any free port.

    Raises:
        InputError: If `host` is empty, or the address cannot be bound.
    """
    if not host:  # An empty host would bind to every interface.
        raise InputError("--host is empty. Specify an address, such as 127.0.0.1.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise InputError(
            f"cannot listen on {host}, port {port}: {reason.partition(' (')[0].rstrip('.')}. "
            "Choose another --port or --host; --port 0 selects any free port."
        ) from None


def build_model_labels(sources: Sequence[str]) -> Iterator[str]:
    """Yields a display name for each of `sources` that does not reveal its parent directories.

    Duplicate names get their position on the command line as a suffix.
    """
    names = [Path(source).absolute().name for source in sources]
    for number, name in enumerate(names, start=1):
        yield name if names.count(name) == 1 else f"{name} #{number}"
