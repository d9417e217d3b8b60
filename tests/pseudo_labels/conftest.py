import functools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ovsgg_jax.detectors.base import ClassScores
from ovsgg_jax.errors import InputError
from ovsgg_jax.pseudo_labels import pipeline
from tests.cli.runner import run_cli

# The output of `FakeDetector` for every image: normalized boxes, each with its score for each noun.
DETECTIONS = [
    ((0.2, 0.0, 0.6, 0.7), {"man": 0.6, "person": 0.7}),
    ((0.1, 0.4, 0.9, 1.1), {"horse": 0.8}),
    ((0.3, 0.0, 0.5, 0.1), {"hat": 0.25}),
    ((0.0, 0.9, 1.0, 1.0), {"beach": 0.24}),
]


class FakeDetector:
    """Implements the part of `Detector` that grounding uses."""

    def __init__(self):
        self.checksum = "first"
        self.image_count = 0
        self.interrupt_after = None  # the `image_count` at which to raise KeyboardInterrupt

    def check_class_name(self, name):
        if len(name) > 30:
            raise InputError("too long")

    def precompute_class_embeddings(self, names):
        pass

    def build_scoring_inputs(self, image, names):
        if self.image_count == self.interrupt_after:
            raise KeyboardInterrupt
        self.image_count += 1
        scores = [[scores_by_name.get(name, 0) for name in names] for _, scores_by_name in DETECTIONS]
        return ClassScores(np.array([box for box, _ in DETECTIONS]), np.array(scores))

    def score_classes(self, batch):
        return batch


@pytest.fixture
def detector(monkeypatch):
    fake = FakeDetector()
    monkeypatch.setattr(pipeline, "load_grounding_detector", lambda *_: fake)
    return fake


@pytest.fixture
def image_files(tmp_path, monkeypatch):
    """images/0.png to images/5.png in the working directory: random textures of 100x50 pixels."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    paths = [Path(f"images/{index}.png") for index in range(6)]
    for seed, path in enumerate(paths):
        noise = np.random.default_rng(seed).integers(256, size=(12, 24, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((100, 50)).save(path)
    return paths


@pytest.fixture
def run_captions(image_files, capsys):
    """Runs `ovsgg captions` in the directory that contains `image_files`."""
    return functools.partial(run_cli, capsys, "captions")
