import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.visualization.demo_runner import FAKE_PROGRAM, run_demo_server


@pytest.fixture(scope="module")
def browser():
    if not (executable := next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)):
        pytest.skip("install Chromium, and put it on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="package")
def demo_server(tmp_path_factory):
    """A demo server with two fake models."""
    options = "--model=/private/first", "--model=second"
    with run_demo_server(tmp_path_factory.mktemp("demo"), FAKE_PROGRAM, *options) as server:
        yield server
