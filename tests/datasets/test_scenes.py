"""Tests the storage of text scenes: generated scene descriptions with their triplets and token ids."""

import json

import pytest
import tensorflow_datasets as tfds

from ovsgg_jax.datasets import scenes
from ovsgg_jax.datasets.scenes import Scenes, TextScene, TextTriplet, read_scenes, write_scenes
from ovsgg_jax.errors import InputError

RIDING = TextTriplet("Señor", "riding", "horse", "a tall señor", "a horse 🐎", (9, 0, 1), (9, 49407))
ON = TextTriplet("hat", "on", "Señor", "a hat", "", (9, 4, 5, 1), ())
SCENES = Scenes(
    (
        TextScene("A señor in a hat\nrides.", (9, 2, 3, 1), (RIDING, ON)),
        TextScene("Fog.", (9, 1), ()),
        TextScene("A hat.", (9, 4, 1), (ON,)),
    ),
    tokenizer="abc",
    novel_names_known=True,
    novel_predicates=("riding",),
)


@pytest.fixture
def scenes_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(scenes, "_SCENES_PER_SHARD", 2)
    write_scenes(tmp_path / "scenes", SCENES)
    return tmp_path / "scenes"


def test_read_scenes_returns_written_scenes(scenes_directory):
    assert read_scenes(scenes_directory) == SCENES


def test_write_scenes_output_is_readable_by_tfds(scenes_directory):
    source = tfds.builder_from_directory(scenes_directory).as_data_source("train")
    assert len(source) == 3
    assert source[0]["text"].decode() == SCENES.scenes[0].text
    assert list(source[0]["predicate"]) == [b"riding", b"on"]
    assert list(source[0]["lengths"]) == [4, 3, 2, 4, 0]


def test_write_scenes_rejects_nonempty_directory(scenes_directory):
    with pytest.raises(InputError, match="nothing is overwritten"):
        write_scenes(scenes_directory, SCENES)


def test_read_scenes_rejects_other_corrupt_or_newer_dataset(scenes_directory):
    with pytest.raises(InputError, match="`ovsgg augment` wrote"):
        read_scenes(scenes_directory.parent)
    next(scenes_directory.glob("*.array_record-00001")).write_bytes(b"")
    with pytest.raises(InputError, match="has 0 bytes, expected"):
        read_scenes(scenes_directory)
    (scenes_directory / "scenes.json").write_text(json.dumps({"version": "2.0.0", "bytes": {}}))
    with pytest.raises(InputError, match="has format 2"):
        read_scenes(scenes_directory)
