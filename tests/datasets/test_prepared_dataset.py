"""Tests the datasets that `ovsgg prepare` writes: content, integrity checks, and use as training data."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from ovsgg_jax.datasets import records
from ovsgg_jax.datasets.reader import read_image_bytes, read_split
from ovsgg_jax.graphs import Node, Relation, SceneGraph, read_graphs, write_graphs
from ovsgg_jax.methods.ovsgtr.data.augmentation import AugmentationConfig
from ovsgg_jax.methods.ovsgtr.data.batches import OvSGTRBatchSource
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.dataset_splits import read_dataset_splits
from ovsgg_jax.training.split_files import find_split_files
from ovsgg_jax.training.vocabulary import collect_vocabulary

NODES = Node("Café table", (0.1, 10, 40, 40)), Node("cup", (20, 5.123456789, 30, 15))
PREPARE_ARGUMENTS = "prepare", "graphs", "my_train.jsonl", "test=other.jsonl", "--out", "out"


@pytest.fixture(autouse=True)
def graph_files(run_cli, monkeypatch):
    """Five training images in three shards, one with an EXIF rotation, and one test image."""
    monkeypatch.setattr(records, "IMAGES_PER_SHARD", 2)
    graphs = []
    for index, suffix in enumerate(("jpg", "png", "jpg", "webp", "jpg", "jpg")):
        image = Image.fromarray(np.random.default_rng(index).integers(256, size=(48, 64, 3), dtype=np.uint8))
        exif = Image.Exif()
        if index == 2:
            image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
        image.save(name := f"{index}.{suffix}", exif=exif)
        graphs.append(SceneGraph(name, 64, 48, NODES, (Relation(1, "on", 0),), index, ("A cup, unwashed.",)))
    write_graphs("my_train.jsonl", graphs[:5])
    write_graphs("other.jsonl", graphs[5:])


def test_prepared_dataset_matches_graphs_and_batches_of_source(run_cli):
    assert run_cli(*PREPARE_ARGUMENTS).status == 0
    Path("out").rename("moved")
    original, stored = list(read_graphs("my_train.jsonl")), list(read_split("moved", "train"))
    assert [replace(graph, image=None) for graph in stored] == [
        replace(graph, image=None) for graph in original
    ]

    def build_batches(graphs):
        augmentation = AugmentationConfig(short_side=96, long_side=160)
        source = OvSGTRBatchSource(
            graphs,
            *collect_vocabulary(graphs),
            augmentation,
            query_count=16,
            batch_size=2,
            step_count=8,
            seed=0,
        )
        return list(source.iterate_from(0, thread_count=3))

    assert jax.tree.all(jax.tree.map(np.array_equal, build_batches(stored), build_batches(original)))
    assert sorted(path.stem for path in Path("moved/samples").iterdir()) == [
        "test-1",
        *(f"train-{number}" for number in (1, 2, 3)),
    ]


def test_prepared_dataset_is_readable_by_tfds(run_cli):
    run_cli(*PREPARE_ARGUMENTS)
    builder = tfds.builder_from_directory("out")
    assert {name: split.num_examples for name, split in builder.info.splits.items()} == {
        "train": 5,
        "test": 1,
    }
    record = builder.as_data_source(split="train", decoders={"image": tfds.decode.SkipDecoding()})[4]
    assert record["image"] == Path("4.jpg").read_bytes()
    np.testing.assert_allclose(record["boxes"], [node.box for node in NODES], rtol=1e-6)
    assert (record["pairs"].tolist(), record["names"][0].decode()) == ([[1, 0]], "Café table")
    assert record["captions"][0].decode() == "A cup, unwashed."


@pytest.mark.parametrize(
    "module", ["datasets.reader", pytest.param("inference.predictor", marks=pytest.mark.slow)]
)
def test_read_split_needs_neither_records_nor_their_libraries(run_cli, module):
    run_cli(*PREPARE_ARGUMENTS)
    for shard in Path("out").glob("*.array_record-*"):
        shard.write_bytes(bytes(shard.stat().st_size))
    program = (
        f"import sys, ovsgg_jax.{module}; from ovsgg_jax.datasets.reader import read_split; "
        "print(len(list(read_split('out', 'train'))), "
        "*{'tensorflow_datasets', 'array_record', 'grain'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "5\n"


def test_prepare_lists_and_counts_unusable_images(run_cli):
    Path("0.jpg").write_bytes(Path("0.jpg").read_bytes()[:-600])
    Path("1.png").unlink()
    Image.new("RGB", (48, 64)).save("4.jpg")
    status, stdout, stderr = run_cli(*PREPARE_ARGUMENTS)
    assert status == 1 and "excluding 3 unusable images" in stdout
    assert stderr == Path("out/unusable_photos.txt").read_text()
    assert all(message in stderr for message in ("0.jpg: corrupt", "1.png: No such file", "4.jpg is 48x64"))
    assert [graph.id for graph in read_split("out", "train")] == [2, 3]


def test_prepare_rejects_nonempty_output_directory(run_cli):
    Path("out").mkdir()
    Path("out/existing.txt").write_text("existing")
    assert "nothing is overwritten" in run_cli(*PREPARE_ARGUMENTS).stderr
    assert [path.name for path in Path("out").iterdir()] == ["existing.txt"]


def test_read_split_reopens_shards_of_rewritten_dataset(run_cli):
    for color in ("red", "blue"):
        shutil.rmtree("out", ignore_errors=True)
        Image.new("RGB", (64, 48), color).save("5.jpg")
        run_cli(*PREPARE_ARGUMENTS)
        assert read_image_bytes(next(read_split("out", "test")).image) == Path("5.jpg").read_bytes()


def test_prepare_writes_nothing_if_split_is_invalid(run_cli):
    Path("other.jsonl").write_text(
        "\n" + Path("other.jsonl").read_text().replace('"object": 0', '"object": 5')
    )
    status, _, stderr = run_cli(*PREPARE_ARGUMENTS)
    assert status == 2 and "other.jsonl, line 2: relations[0].object" in stderr
    assert not list(Path().glob("out*"))
    assert "write train=other.jsonl" in run_cli(*PREPARE_ARGUMENTS[:3], "other.jsonl", "--out", "out").stderr


@pytest.mark.parametrize("name", ["out", "out/test.jsonl"])
@pytest.mark.parametrize(
    ("file", "transform", "message"),
    [
        ("metadata.json", None, "not a complete dataset"),
        ("metadata.json", lambda content: content.replace(b"1.1.0", b"2.0.0"), "has format 2.0.0"),
        ("ovsgg-train.array_record-00002", None, "00002 is missing"),
        ("test.jsonl", lambda content: b"", "test.jsonl has 0 bytes, expected"),
    ],
)
def test_evaluate_rejects_incomplete_dataset(run_cli, name, file, transform, message):
    run_cli(*PREPARE_ARGUMENTS)
    path = Path("out", file)
    path.write_bytes(transform(path.read_bytes())) if transform else path.unlink()
    status, _, stderr = run_cli("evaluate", "--truth", name, "--predictions", "other.jsonl")
    assert status == 2 and message in stderr


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ("closed", "train=out", {"train": 5, "test": 1}),
        ("closed:tiny", "train=out", {"train": 5, "test": 1}),
        ("layout", "train=out", {"train": 5, "test": 1}),
        ("closed", "train=out test=", {"train": 5}),
        ("closed", "train=out test=my_train.jsonl", {"test": 5}),
        ("closed", "train=out validation=out/test.jsonl", {"train": 5, "validation": 1, "test": 1}),
        ("closed", "train=other.jsonl", {"train": 1}),
        ("closed", "train=my_train.jsonl test=out", {"train": 5, "test": 1}),
        ("closed", "train=other.jsonl test=out", {"test": 1}),
    ],
)
def test_data_config_selects_splits_of_prepared_dataset(run_cli, config, settings, expected):
    run_cli(*PREPARE_ARGUMENTS)
    data = load_config(config, [f"--config.data.{setting}" for setting in settings.split()]).data
    dataset = read_dataset_splits(data, find_split_files(data, Path("run")))
    sizes = {split: len(getattr(dataset, split)) for split in ("train", "validation", "test")}
    assert {split: size for split, size in sizes.items() if size} == expected
