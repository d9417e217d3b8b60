"""Stores text scenes in the TensorFlow Datasets (TFDS) format.

A text scene is a generated scene description with its triplets. It replaces an image in the second training
stage of the DPA-SGG method. Novel predicates are those that are held out of training.

Training runs store a hash of the `repr` of these classes, so their names and fields must not change.
"""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from tensorflow_datasets.proto import tf_example_pb2

from ovsgg_jax.datasets.reader import read_verified_metadata
from ovsgg_jax.datasets.records import get_file_sizes
from ovsgg_jax.storage.files import check_output_path, write_directory_atomically
from ovsgg_jax.storage.remote import get_checked_path

_DATASET_NAME = "ovsgg_scenes"
_FORMAT_VERSION = "1.0.0"
_METADATA_FILE = "scenes.json"
_SCENES_PER_SHARD = 1 << 16
_TRIPLET_TEXT_FIELDS = ("subject", "predicate", "object", "subject_text", "object_text")


@dataclass(frozen=True)
class TextTriplet:
    """A triplet of class names, with descriptions of its subject and object and their token ids."""

    subject: str
    predicate: str
    object: str
    subject_text: str
    object_text: str
    subject_tokens: tuple[int, ...]
    object_tokens: tuple[int, ...]


@dataclass(frozen=True)
class TextScene:
    """The description of a scene, its token ids, and the triplets that it states."""

    text: str
    tokens: tuple[int, ...]
    triplets: tuple[TextTriplet, ...]


@dataclass(frozen=True)
class Scenes:
    """A dataset of text scenes.

    Attributes:
        scenes: The scenes, in stored order.
        tokenizer: The checksum of the tokenizer that produced the token ids.
        novel_names_known: Whether novel predicates may occur in the texts and labels.
        novel_predicates: The predicates whose annotations were not used for the scenes.
    """

    scenes: Sequence[TextScene]
    tokenizer: str
    novel_names_known: bool
    novel_predicates: tuple[str, ...] = ()


def write_scenes(directory: str | os.PathLike[str], scenes: Scenes) -> None:
    """Writes `scenes` atomically to `directory`, which must be new or empty."""
    with write_directory_atomically(check_output_path(directory, is_directory=True)) as temporary_directory:
        version = tfds.core.Version(_FORMAT_VERSION)
        identity = tfds.core.DatasetIdentity(_DATASET_NAME, version, str(temporary_directory), __name__)
        info = tfds.core.DatasetInfo(
            builder=identity, description="Text scenes for DPA-SGG.", features=_build_features()
        )
        writer = tfds.core.SequentialWriter(info, _SCENES_PER_SHARD, file_format="array_record")
        writer.initialize_splits(["train"])
        writer.add_examples({"train": map(_build_record, scenes.scenes)})
        writer.close_all()
        metadata = {
            "version": _FORMAT_VERSION,
            "tokenizer": scenes.tokenizer,
            "novel_names_known": scenes.novel_names_known,
            "novel_predicates": scenes.novel_predicates,
            "bytes": get_file_sizes(temporary_directory),
        }
        (temporary_directory / _METADATA_FILE).write_text(json.dumps(metadata, indent=1))


def read_scenes(folder: str | os.PathLike[str]) -> Scenes:
    """Reads the output of `ovsgg augment`.

    Args:
        folder: The dataset directory, local or in a bucket.

    Raises:
        InputError: If the dataset is incomplete, modified, or of another major version.
    """
    directory = get_checked_path(folder).expanduser()
    hint = "Specify a directory that `ovsgg augment` wrote"
    metadata = read_verified_metadata(directory / _METADATA_FILE, _FORMAT_VERSION, hint)
    shard_paths = [os.fspath(directory / name) for name in metadata["bytes"] if ".array_record-" in name]
    return Scenes(
        tuple(scene for path in shard_paths for scene in _read_shard(path)),
        metadata["tokenizer"],
        metadata["novel_names_known"],
        tuple(metadata["novel_predicates"]),
    )


def _build_features() -> tfds.features.FeaturesDict:
    return tfds.features.FeaturesDict(
        {
            "text": tfds.features.Text(),
            **{key: tfds.features.Tensor(shape=(None,), dtype=np.str_) for key in _TRIPLET_TEXT_FIELDS},
            **{key: tfds.features.Tensor(shape=(None,), dtype=np.int32) for key in ("tokens", "lengths")},
        }
    )


def _build_record(scene: TextScene) -> dict[str, Any]:
    """`tokens` concatenates the token ids of the scene and of each entity; `lengths` has their counts."""
    sequences = [scene.tokens]
    for triplet in scene.triplets:
        sequences += triplet.subject_tokens, triplet.object_tokens
    return {
        "text": scene.text,
        **{
            key: np.array([getattr(triplet, key).encode() for triplet in scene.triplets], object)
            for key in _TRIPLET_TEXT_FIELDS
        },
        "tokens": np.array([token for sequence in sequences for token in sequence], np.int32),
        "lengths": np.array([len(sequence) for sequence in sequences], np.int32),
    }


def _read_shard(path: str) -> Iterator[TextScene]:
    with ArrayRecordDataSource([path]) as source:
        yield from map(_parse_record, source.__getitems__(range(len(source))))


def _parse_record(record: bytes) -> TextScene:
    features = tf_example_pb2.Example.FromString(record).features.feature  # Faster than decoding with TFDS.
    tokens = iter(features["tokens"].int64_list.value)
    scene_tokens, *entity_tokens = (
        tuple(itertools.islice(tokens, length)) for length in features["lengths"].int64_list.value
    )
    (text,), *columns = (
        map(bytes.decode, features[key].bytes_list.value) for key in ("text", *_TRIPLET_TEXT_FIELDS)
    )
    rows = zip(*columns, entity_tokens[::2], entity_tokens[1::2], strict=True)
    return TextScene(text, scene_tokens, tuple(itertools.starmap(TextTriplet, rows)))
