"""Writes graphs and their images as a TensorFlow Datasets (TFDS) dataset of ArrayRecord files."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from ovsgg_jax.datasets.reader import DATASET_NAME, FORMAT_VERSION, get_shard_name
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.graphs.jsonl import format_graph_line

IMAGES_PER_SHARD = 2048


class RecordWriter:
    """Writes images in order, with only one in memory at a time. A TFDS builder would shuffle them on disk.

    Args:
        directory: The dataset directory, which must exist.
    """

    def __init__(self, directory: Path) -> None:
        version = tfds.core.Version(FORMAT_VERSION)
        identity = tfds.core.DatasetIdentity(DATASET_NAME, version, str(directory), __name__)
        info = tfds.core.DatasetInfo(
            builder=identity, description="Scene graphs.", features=_build_features()
        )
        self._writer = tfds.core.SequentialWriter(info, IMAGES_PER_SHARD, file_format="array_record")
        self._directory = directory.resolve()

    def write_split(self, split: str, examples: Iterable[tuple[SceneGraph, bytes]]) -> None:
        """Writes the records and the graph file of `split`. `examples` are (graph, encoded image) pairs."""
        self._writer.initialize_splits([split])
        self._writer.add_examples({split: self._generate_records(split, examples)})
        self._writer.close_splits([split])

    def _generate_records(
        self, split: str, examples: Iterable[tuple[SceneGraph, bytes]]
    ) -> Iterator[dict[str, Any]]:
        """Yields the records, and writes the graph file as a side effect."""
        with (self._directory / f"{split}.jsonl").open("w", encoding="utf-8") as graph_file:
            for index, (graph, image_bytes) in enumerate(examples):
                shard_index, record_index = divmod(index, IMAGES_PER_SHARD)
                file_name = Path(graph.image or "").name
                record_path = (
                    self._directory / get_shard_name(split, shard_index) / str(record_index) / file_name
                )
                line = format_graph_line(replace(graph, image=str(record_path)), self._directory)
                print(line, file=graph_file)
                yield self._build_record(graph, file_name, image_bytes)

    def _build_record(self, graph: SceneGraph, file_name: str, image_bytes: bytes) -> dict[str, Any]:
        text_features = {
            "names": [node.name for node in graph.objects],
            "predicates": [edge.predicate for edge in graph.relations],
            "captions": graph.captions,
        }
        pairs = [(edge.subject, edge.object) for edge in graph.relations]
        return {
            "image": io.BytesIO(image_bytes),
            "file_name": file_name,
            "id": "" if graph.id is None else str(graph.id),
            "size": np.array([graph.width, graph.height], np.int32),
            "boxes": np.array([node.box for node in graph.objects], np.float32).reshape(-1, 4),
            "pairs": np.array(pairs, np.int32).reshape(-1, 2),
            **{
                key: np.array([text.encode() for text in texts], object)
                for key, texts in text_features.items()
            },
        }


def get_file_sizes(directory: Path) -> dict[str, int]:
    """Returns the size in bytes of each file in `directory`, which `read_verified_metadata` later checks."""
    return {file.name: file.stat().st_size for file in sorted(directory.iterdir())}


def _build_features() -> tfds.features.FeaturesDict:
    def build_tensor(dtype: type, *shape: int | None) -> tfds.features.Tensor:
        return tfds.features.Tensor(shape=shape, dtype=dtype)

    text_keys = ("names", "predicates", "captions")
    return tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(),
            "file_name": tfds.features.Text(),
            "id": tfds.features.Text(),
            "size": build_tensor(np.int32, 2),
            "boxes": build_tensor(np.float32, None, 4),
            "pairs": build_tensor(np.int32, None, 2),
            **{key: build_tensor(np.str_, None) for key in text_keys},
        }
    )
