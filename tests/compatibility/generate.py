"""Writes v0.1.0.tar.xz: an example of each file format of release 0.1.0, and the results that it computes.

It must run on that release (commit 947f67e) with its locked dependencies. From a checkout of that commit:

    PYTHONPATH=. python PATH/TO/generate.py /tmp/ovsgg-0.1.0

The archive's expected.json lists each command line, with the results that no other file holds.

The layout scorer predicts relations from class names and boxes, without pixels. `--towers` names the image
and text encoders. Imported names and config keys are those of that release. The config "ovdr" trains OvSGTR
with novel objects and predicates.
"""

import contextlib
import dataclasses
import io
import json
import os
import re
import runpy
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from PIL import Image
from tokenizers import BertWordPieceTokenizer, Tokenizer

from ovsgg_jax import cli
from ovsgg_jax import main as trainer
from ovsgg_jax.datasets import shapes
from ovsgg_jax.datasets.scenes import read_scenes
from ovsgg_jax.graphs import read_graphs, write_graphs
from ovsgg_jax.inference import sources
from ovsgg_jax.weights.folder import save_model
from tests.language.chat_server import chat_server
from tests.tiny_model import random_model

ARCHIVE = Path(__file__).resolve().with_name("v0.1.0.tar.xz")
MODIFICATION_TIME = 1_700_000_000  # Results record it in nanoseconds, and tar keeps whole seconds exactly.
INTERRUPTED_STEP = 2
OBJECTS, PREDICATES = tuple(shapes.OBJECTS), ("above", "below", "left of", "right of")
COMMON_SETTINGS = "data.train=prepared data.validation= data.test= log_every=1"
METHOD_SETTINGS = {
    "layout": "layout:tiny steps=4 batch_size=16 data.novel_predicates=below",
    "finetune": "finetune:tiny steps=4 batch_size=4",
    "dpa": "dpa:tiny steps=3 text.steps=2 batch_size=4 data.augmentation=scenes model.layout=models/layout",
    # batch_size=0 is the default of the full-size presets, which this release resolves to 4 for each device.
    # `start` is the initial checkpoint, and `compare_every` the interval of teacher comparisons.
    "ovsgtr": "ovdr:tiny steps=4 batch_size=0 start=models/ovsgtr compare_every=0 optimizer.warmup_steps=0",
}


def run_command(entry_point, arguments, expected_status=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = entry_point(arguments)
    assert status == expected_status, (arguments, output.getvalue())
    return output.getvalue()


def write_inputs():
    with mock.patch.dict(shapes.SCENES, train=12, test=2):
        # "shapes" is the synthetic dataset.
        graph_files = [str(shapes.shapes_file(Path("shapes"), split)) for split in ("train", "test")]
    for image in Path("shapes").rglob("*.png"):
        os.utime(image, (MODIFICATION_TIME, MODIFICATION_TIME))
    # `triplet` returns a relation's three names.
    captioned = [
        dataclasses.replace(graph, objects=(), relations=(), captions=(caption,))
        for graph in read_graphs("shapes/test.jsonl")
        for caption in ["A {} is {} a {}.".format(*graph.triplet(graph.relations[0]))]
    ]
    write_graphs("shapes/captions.jsonl", captioned)
    run_command(cli.main, ["prepare", "graphs", *graph_files, "--out=prepared"])


def write_ovsgtr_model():
    """Random weights that compress well: 8 significant bits, and zeros for the tokens that never occur."""
    words = sorted({word for name in OBJECTS + PREDICATES for word in name.split()})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?", *words]
    tokenizer = BertWordPieceTokenizer({token: index for index, token in enumerate(tokens)})

    def quantize_weights(array):
        array = array.astype(jax.numpy.bfloat16).astype(np.float32)
        if len(array) > 10_000:
            array[len(tokens) :] = 0
        return array

    model = random_model()
    model = dataclasses.replace(
        model,
        params=jax.tree.map(quantize_weights, model.params),
        tokenizer=Tokenizer.from_str(tokenizer.to_str()),
        objects=OBJECTS,
        predicates=PREDICATES,
        long_side=64,
        novel=("below",),
        # `repertoire` is the stored key of the trained predicates.
        repertoire=PREDICATES,
    )
    save_model(model, "models/ovsgtr")


def answer_request(messages):
    """Returns the fake language model's reply to the chat `messages`."""
    instruction, user_prompt = messages[0]["content"], messages[-1]["content"]
    if instruction.startswith("List"):
        return "({}, {}, {})".format(*re.match(r"A (.*) is (.*) a (.*?)\.", user_prompt).groups())
    subject, predicate, object_ = re.search(r"\((.*?), (.*?), (.*?)\)", user_prompt).groups()
    if instruction.startswith("Say"):
        return f"Subject: a small {subject}\nObject: a flat {object_}"
    if subject == "?":
        subject, object_ = re.search(r"one of: (.*)", user_prompt)[1].split(", ")[:2]
    return f"A {subject} is {predicate} a {object_}. It is day {user_prompt.split()[-1]}."


def write_language_outputs():
    commands = {
        "augment": "augment prepared --out=scenes --towers=random-clip --novel-predicates=below "
        "--allow-novel-names --gamma=1 --budget=12",
        "captions": "captions shapes/captions.jsonl --out=labels --detector=random --min-score=0",
    }
    with chat_server(answer_request) as server:
        options = [f"--llm-url={server.url}", "--llm-model=test"]
        commands = {name: command.split() + options for name, command in commands.items()}
        for arguments in commands.values():
            run_command(cli.main, arguments)
    return commands


def write_workdir(method):
    """Stops a run midway, and records what this release computes when it resumes a copy of that run."""
    config, *settings = f"{METHOD_SETTINGS[method]} {COMMON_SETTINGS}".split()
    arguments = [f"--config={config}", *(f"--config.{setting}" for setting in settings)]
    stop_signal = contextlib.nullcontext(lambda step: step == INTERRUPTED_STEP)
    with mock.patch("ovsgg_jax.training.loop.stop_signal", return_value=stop_signal):
        run_command(trainer.main, [*arguments, f"--workdir=workdirs/{method}"], expected_status=143)
    resumed = shutil.copytree(f"workdirs/{method}", f"resumed/{method}")
    output = run_command(trainer.main, [*arguments, f"--workdir={resumed}"])
    if method != "ovsgtr":
        shutil.copytree(f"{resumed}/model", f"models/{method}")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    return {"arguments": [*arguments, f"--workdir=workdirs/{method}"], "losses": losses}


def write_predictions():
    inputs = {
        "ovsgtr": "shapes/test",
        "finetune": "shapes/test",
        "layout": "shapes/test.jsonl --given-objects",
        "dpa": "prepared --given-objects",
    }
    commands = {}
    for method, source in inputs.items():
        command = f"predict {source} --model=models/{method} --top-k=5 --min-score=0 --no-draw"
        commands[method] = command.split()
        run_command(cli.main, [*commands[method], f"--out=predictions/{method}"])
    return commands


def write_export():
    run_command(
        cli.main, ["export", "--model=models/finetune", "--top-k=5", "--min-score=0", "--out=export.zip"]
    )
    return runpy.run_path("export.zip")["predict"](np.asarray(Image.open("shapes/test/0.png")))


def normalize_member(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = MODIFICATION_TIME
    return member


def main(directory):
    directory.mkdir()
    os.chdir(directory)
    os.environ["OVSGG_CACHE"] = str(directory / "cache")
    with mock.patch.object(sources, "content_digest", wraps=sources.content_digest) as digest:
        write_inputs()
        write_ovsgtr_model()
        expected = {"directory": str(directory), **write_language_outputs()}
        expected["scenes"] = dataclasses.asdict(read_scenes("scenes"))
        expected["training"] = {method: write_workdir(method) for method in METHOD_SETTINGS}
        expected["predict"] = write_predictions()
        expected["export"] = write_export()
    # Some stored digests cover absolute paths. Their inputs let a test recompute them for its own directory.
    expected["digest_inputs"] = list(dict.fromkeys(call.args[0].decode() for call in digest.call_args_list))
    Path("expected.json").write_text(json.dumps(expected, indent=1))

    shutil.rmtree("resumed")
    for path in filter(Path.is_dir, list(Path("cache").iterdir())):
        shutil.rmtree(path)
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=normalize_member)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
