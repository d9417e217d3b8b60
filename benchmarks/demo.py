"""Measures the latency of `ovsgg demo` in headless Chromium: `python -m benchmarks.demo`."""

import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

from ovsgg_jax.datasets.photos import sample_photo as get_sample_image_path

_OVSGG_EXECUTABLE = Path(sys.executable).with_name("ovsgg")
_REPEAT_COUNT = 9


def main() -> None:
    """Starts the demo server, and prints the median latency of each interaction."""
    start_time = time.perf_counter()
    with (
        subprocess.Popen(
            [_OVSGG_EXECUTABLE, "demo", "--port=0"], stdout=subprocess.PIPE, text=True
        ) as server,
        tempfile.TemporaryDirectory() as image_directory,
    ):
        try:
            url = next(iter(server.stdout or ())).split()[1]
            timings = {"Server start-up": [time.perf_counter() - start_time]}
            with sync_playwright() as playwright:
                page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
                page.goto(url)
                _wait_for_result(page, get_sample_image_path().name)
                for size in ((600, 400), (4200, 2800)):
                    timings[f"Upload to result, {size}"] = _time_uploads(page, Path(image_directory), size)
                timings["Threshold change to result"] = _time_threshold_changes(page)
        finally:
            server.terminate()
    for name, seconds in timings.items():
        print(f"{name:<34} {statistics.median(seconds):5.2f} s")


def _wait_for_result(page: Page, text: str, is_present: bool = True) -> None:
    """Waits until the presence of `text` in the result equals `is_present`, and its images have loaded."""
    page.wait_for_function(
        """([text, isPresent]) => document.querySelector("#result")?.textContent.includes(text) === isPresent
            && [...document.querySelectorAll("#result img")].every(image => image.complete)""",
        arg=[text, is_present],
    )


def _time_uploads(page: Page, image_directory: Path, size: tuple[int, int]) -> list[float]:
    paths = [image_directory / f"{size[0]}-{index}.jpg" for index in range(2)]
    for path in paths:
        Image.open(get_sample_image_path()).resize(size).save(path, quality=95)
    alternating_paths = itertools.cycle(paths)

    def upload_image() -> None:
        path = next(alternating_paths)
        page.set_input_files("input[type=file]", path)
        _wait_for_result(page, path.name)

    return timeit.repeat(upload_image, number=1, repeat=_REPEAT_COUNT)


def _time_threshold_changes(page: Page) -> list[float]:
    thresholds = itertools.cycle(("0.9", "0"))

    def change_threshold() -> None:
        threshold = next(thresholds)
        page.get_by_role("slider").fill(threshold)
        _wait_for_result(page, "The threshold hides", is_present=threshold != "0")

    return timeit.repeat(change_threshold, number=1, repeat=_REPEAT_COUNT)


if __name__ == "__main__":
    main()
