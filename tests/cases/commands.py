"""Helpers that run the commands in the test process, and write their input files.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from PIL import Image

from ovsgg_jax import cli
from ovsgg_jax import main as trainer
from ovsgg_jax.errors import TerminationRequested
from ovsgg_jax.registry import METHODS

INPUTS_DIRECTORY = Path(__file__).with_name("inputs")
PERSON, HORSE = {"name": "person", "box": [470, 30, 600, 400]}, {"name": "horse", "box": [90, 110, 630, 470]}
RIDING = {"subject": 0, "predicate": "riding", "object": 1}


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        return json.loads(self.stdout)


def run_command(*arguments, entry_point=cli.main):
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        status = entry_point(list(map(str, arguments)))
    return CommandResult(status, stdout.getvalue(), stderr.getvalue())


def run_evaluate(*options, ground_truth="truth.jsonl", predictions="predictions.jsonl"):
    return run_command(
        "evaluate", f"--truth={ground_truth}", f"--predictions={predictions}", "--json", *options
    )


def run_prepare(*sources):
    return run_command("prepare", "graphs", *sources, "--out=prepared")


def run_trainer(*settings, config="layout:tiny", options=()):
    flags = (f"--config.{setting}" for setting in settings)
    return run_command(f"--config={config}", "--workdir=run", *options, *flags, entry_point=trainer.main)


def start_training(*settings, config="layout:tiny"):
    """Runs the trainer until parameter initialization. Returns its result, and its recipe or None.

    A recipe is the object that holds a training method's data, model and loss.
    """
    recipes = []

    def record_recipe(recipe, initial_weights):
        recipes.append(recipe)
        raise TerminationRequested

    # These steps would download models, or run the pre-training.
    skipped_steps = ("load_resources", "prepare_pretraining", "load_initial_weights")
    patches = dict.fromkeys(skipped_steps, lambda *_: None) | {"initialize_params": record_recipe}
    with contextlib.ExitStack() as stack:
        for method in METHODS:
            stack.enter_context(mock.patch.multiple(method.import_recipe_class(), **patches))
        result = run_trainer(*settings, config=config)
    return result, recipes[0] if recipes else None


def make_record(image="a.jpg", **fields):
    return {
        "image": image,
        "width": 640,
        "height": 480,
        "objects": [PERSON, HORSE],
        "relations": [RIDING],
    } | fields


def write_records(path, *records):
    """Writes a JSONL file. Each of `records` is a dict, or a string that is written verbatim."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    lines = (record if isinstance(record, str) else json.dumps(record) for record in records)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", errors="surrogateescape")


def write_random_image(path, seed, size=(320, 240)):
    """Writes a smooth random image that depends on `seed`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(path)
