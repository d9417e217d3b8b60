"""Prediction with an archive from `ovsgg export`, from an image file to 100 triplets."""

import contextlib
import runpy
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from ovsgg_jax import cli

_ARCHIVE_FILE_NAME = "scenes.zip"


def write_archive(directory: Path, model_directory: Path) -> None:
    """Exports `model_directory`, with VG150's classes, to an archive in `directory`."""
    options = "--objects=vg150", "--predicates=vg150", "--top-k=100", "--min-score=0"
    arguments = ["export", f"--model={model_directory}", *options, f"--out={directory / _ARCHIVE_FILE_NAME}"]
    with contextlib.redirect_stdout(None):
        if exit_status := cli.main(arguments):
            raise RuntimeError(f"ovsgg export exited with status {exit_status}")


def build_archive_workload(archive_directory: Path, image_directory: Path) -> Callable[[], object]:
    """Returns a workload that runs the archive of `write_archive` on each JPEG file of `image_directory`."""
    predict_graph = runpy.run_path(str(archive_directory / _ARCHIVE_FILE_NAME))["predict"]
    return lambda: [predict_graph(Image.open(path)) for path in image_directory.glob("*.jpg")]
