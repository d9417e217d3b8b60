"""Resolves `data.train`, `data.validation` and `data.test` to paths, and checks that the data exists.

A path is a graph file (scene graphs as JSON Lines) or a prepared dataset (an output directory of
`ovsgg prepare`).
"""

import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from etils import epath
from ml_collections import ConfigDict

from ovsgg_jax.datasets.graph_table import build_graph_table
from ovsgg_jax.datasets.reader import (
    DEFAULT_VG150_DIRECTORY,
    SPLIT_NAMES,
    SPLITS_KEY,
    is_prepared_dataset,
    is_shard_record_path,
    read_dataset_metadata,
)
from ovsgg_jax.datasets.shapes import shapes_file
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.storage.cache import get_cache_directory
from ovsgg_jax.storage.remote import get_checked_path, is_remote_path

AUTO = "auto"
"""As the path of a split: that split of `data.train`, if it is a prepared dataset that has one."""
SYNTHETIC_DATASET = "shapes"
"""As the path of a split: synthetic scenes of shapes, which the run generates."""

SplitFiles = dict[str, tuple[epath.Path, ...]]
"""The graph files or prepared datasets of each split, by split name."""


def find_split_files(data_config: ConfigDict, workdir_path: epath.Path) -> SplitFiles:
    """Returns the paths of each enabled split, and generates synthetic scenes if the config asks for them.

    Args:
        data_config: The `data` section. If any split has a path, `SYNTHETIC_DATASET` in the others means
            `AUTO`.
        workdir_path: The workdir, which stores the synthetic scenes.
    """
    settings = {split_name: data_config[split_name] for split_name in SPLIT_NAMES if data_config[split_name]}
    if set(settings.values()) - {SYNTHETIC_DATASET, AUTO}:
        settings = {
            split_name: AUTO if value == SYNTHETIC_DATASET else value
            for split_name, value in settings.items()
        }

    files: SplitFiles = {}
    for split_name, value in settings.items():
        if value == SYNTHETIC_DATASET:
            is_pretraining = split_name == "train" and uses_caption_labels(data_config)
            path = generate_shapes_file(workdir_path, "pretraining" if is_pretraining else split_name)
            files[split_name] = _parse_paths(str(path))
        elif value != AUTO:
            files[split_name] = _parse_paths(value)

    for train_path in files.get("train", ()):
        for split_name in _list_available_splits(train_path, data_config):
            if settings.get(split_name) == AUTO:
                files[split_name] = (*files.get(split_name, ()), train_path)
    return files


def _list_available_splits(train_path: epath.Path, data_config: ConfigDict) -> Sequence[str]:
    if is_prepared_dataset(train_path):
        return read_dataset_metadata(train_path)[SPLITS_KEY]
    # If the default dataset is absent, every split is missing, so that evaluation also reports how to get it.
    return SPLIT_NAMES if data_config.train == DEFAULT_VG150_DIRECTORY else ()


def _parse_paths(value: str) -> tuple[epath.Path, ...]:
    """Splits `value` at commas, unless it is itself an existing local path."""
    if "," not in value or (not is_remote_path(value) and os.path.exists(Path(value).expanduser())):  # noqa: PTH110
        return (get_checked_path(value).expanduser(),)
    paths = dict.fromkeys(path.strip() for path in value.split(",") if path.strip())
    return tuple(get_checked_path(path).expanduser() for path in paths or [value])


def uses_caption_labels(data_config: ConfigDict) -> bool:
    """Returns whether `data_config` trains on pseudo labels from image captions."""
    # Their classes do not fit in one text prompt, so such a run samples `data.prompt_names` for each image.
    return bool(data_config.get("prompt_names"))


def generate_shapes_file(workdir_path: epath.Path, split_name: str) -> Path:
    """Returns the graph file of synthetic scenes for `split_name`, generated under `workdir_path`."""
    # Thousands of small files are slow to upload, so a remote workdir uses the local cache instead.
    parent_directory = get_cache_directory() if is_remote_path(workdir_path) else Path(workdir_path)
    return shapes_file(parent_directory / SYNTHETIC_DATASET, split_name)  # generates the dataset


def describe_missing_files(files: SplitFiles) -> list[str]:
    """Returns an error message for each path in `files` that does not exist, and how to get VG150."""
    missing_paths = [
        (split_name, path) for split_name, paths in files.items() for path in paths if not path.exists()
    ]
    messages = [
        f"data.{split_name}: no file {path}; set --config.data.{split_name}=PATH to a graph file or a "
        "prepared dataset"
        for split_name, path in missing_paths
    ]
    if epath.Path(DEFAULT_VG150_DIRECTORY) in (path for _, path in missing_paths):
        messages.append(
            "VG150: `python -m ovsgg_jax.data_prep.vg150` downloads and prepares it. Or unpack the "
            "authors' vg_data.tar.gz (https://huggingface.co/JosephZ/OvSGTR) and the Visual Genome images "
            f"into DIR, and run `ovsgg prepare vg150 DIR --out {DEFAULT_VG150_DIRECTORY}`. "
            "To train with no download, use the preset `tiny`, as in --config=ovdr:tiny"
        )
    return messages


def check_images_exist(*splits: Sequence[SceneGraph]) -> None:
    """Raises InputError if a graph of any of `splits` has no image, or one that does not exist."""

    @functools.cache
    def list_file_names(directory: epath.Path) -> set[str]:
        return {file.name for file in directory.iterdir()} if directory.is_dir() else set()

    def is_present(image_path: str | None) -> bool:
        # An image inside a prepared dataset is a record of an ArrayRecord shard, and not a file.
        if not image_path or is_shard_record_path(image_path):
            return bool(image_path)
        if is_remote_path(image_path):  # One request for each directory, instead of one for each image.
            return epath.Path(image_path).name in list_file_names(epath.Path(image_path).parent)
        return os.path.isfile(image_path)  # noqa: PTH113  (pathlib is slower)

    # Listing a table's files is much faster than building its graphs, which only the error message needs.
    tables = map(build_graph_table, splits)
    if all(is_present(file) for table in tables for file in table.iterate_image_files()):
        return
    if missing_images := [graph.image for graph in itertools.chain(*splits) if not is_present(graph.image)]:
        examples = ", ".join(image_path or 'a graph with no "image"' for image_path in missing_images[:3])
        raise InputError(
            f"{len(missing_images)} images are missing, such as {examples}. "
            "Paths are relative to their graph file"
        )
