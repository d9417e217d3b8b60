"""Helpers that start `ovsgg demo` in a subprocess, and use its page and its HTTP API."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from ovsgg_jax.datasets.photos import sample_photo
from ovsgg_jax.graphs import read_graphs

FAKE_PROGRAM = [Path(__file__).with_name("fake_demo.py")]
DEMO_GUIDE = Path(__file__).parents[2] / "docs/guides/demo.md"
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def run_demo_server(directory, program, *options, stop_signal=signal.SIGTERM):
    (temp_directory := directory / "tmp").mkdir()
    # A user may have set these variables for other Gradio applications. The demo must ignore them.
    gradio_environment = {
        "GRADIO_SHARE": "true",
        "GRADIO_ANALYTICS_ENABLED": "True",
        "GRADIO_ALLOWED_PATHS": str(directory),
    }
    with (
        (log_path := directory / "log").open("w") as log_file,
        subprocess.Popen(
            [sys.executable, *program, "demo", "--port=0", *options],
            env=os.environ | gradio_environment | {"TMPDIR": str(temp_directory)},
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line.startswith("Open http://127.0.0.1:"), log_path.read_text()
            yield SimpleNamespace(url=line.split()[1], log_path=log_path, temp_directory=temp_directory)
            process.send_signal(stop_signal)
            assert process.wait(60) == 0
            assert not list(temp_directory.glob("ovsgg-demo-*"))
        finally:
            process.kill()


@contextlib.contextmanager
def open_demo_page(browser, server):
    """Opens the demo. The test fails on an HTTP error, a request to another origin, or a CSP violation."""
    violations = []

    def record_http_error(response):
        # Gradio polls the upload progress even for a file that the client rejected as too large.
        if response.status >= 400 and "/upload_progress" not in response.url:
            violations.append(response.url)

    with browser.new_context() as context:
        page = context.new_page()
        page.route(
            lambda url: not url.startswith(f"{server.url}/"),
            lambda route: (violations.append(route.request.url), route.abort()),
        )
        page.on(
            "console", lambda line: "Content Security Policy" in line.text and violations.append(line.text)
        )
        page.on("response", record_http_error)
        page.goto(server.url)
        expect(page.locator("#result h2")).to_have_text("coffee.png")
        yield page
    assert not violations
    assert "connection" not in server.log_path.read_text()


def upload_file(page, path):
    page.set_input_files("input[type=file]", path)
    expect(page.locator("#result")).to_contain_text(path.name)


def download_graph(page, directory):
    with page.expect_download() as event:
        page.get_by_text("Download JSON").click()
    event.value.save_as(file := directory / "download.jsonl")
    return file


def get_table_cells(page):
    return page.locator("#result td")


def write_edge_case_images(directory):
    image, exif = Image.open(sample_photo()), Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90° clockwise for display.
    image.rotate(90, expand=True).save(directory / "été #1 (a&b).jpg", exif=exif)
    image.convert("CMYK").save(directory / "cmyk.jpg")
    Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257).save(directory / "16-bit.tif")
    image.putalpha(Image.linear_gradient("L").resize(image.size).point(lambda alpha: min(4 * alpha, 255)))
    image.save(directory / "alpha.png")
    return sorted(directory.glob("*.*"))


def run_documented_api_example(server, directory):
    (command,) = re.findall(r"^curl .*?[^\\]$", DEMO_GUIDE.read_text(), re.MULTILINE | re.DOTALL)
    shutil.copy(sample_photo(), directory / "image.png")
    command = command.replace("http://127.0.0.1:7860", server.url)
    subprocess.run(command, shell=True, check=True, cwd=directory, env=os.environ | {"no_proxy": "*"})
    return list(read_graphs(directory / "image.jsonl"))
