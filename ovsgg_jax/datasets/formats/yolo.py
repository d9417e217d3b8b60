"""Reads YOLO labels as Ultralytics defines them: one text file per image, with normalized coordinates."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import AliasChoices, Field, TypeAdapter

from ovsgg_jax.datasets.formats.geometry import (
    compute_bounding_box,
    convert_cxcywh_to_box,
    rasterize_polygons,
)
from ovsgg_jax.datasets.formats.image_lookup import read_image_size
from ovsgg_jax.datasets.formats.json_records import validate_record
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.splits import group_image_files
from ovsgg_jax.errors import InputError, prefix_errors
from ovsgg_jax.graphs import Node, SceneGraph
from ovsgg_jax.graphs.image_identity import resolve_image_path
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid
from ovsgg_jax.storage.files import open_text_file

_CONFIG_PATTERNS = ("data.yaml", "dataset.yaml", "*.yaml", "*.yml", "classes.txt", "*.names")
_COORDINATE_TOLERANCE = 0.1  # Exported coordinates can lie slightly outside [0, 1].


@dataclass
class _Config:
    """The content of data.yaml."""

    names: dict[int, str] | list[str]
    nc: int | None = None  # the number of classes
    path: str = ""
    train: str | list[str] = ""
    validation: Annotated[
        str | list[str], Field(validation_alias=AliasChoices("val", "validation", "valid"))
    ] = ""
    test: str | list[str] = ""
    kpt_shape: list[int] = field(default_factory=list)  # keypoints per object, and values per keypoint


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads the dataset that data.yaml or classes.txt in `files` describes."""
    config_path = files.require_file(*_CONFIG_PATTERNS).absolute()
    config, log, dropped, warnings = _read_config(config_path), ValidationLog(), Counter[str](), []
    names = config.names if isinstance(config.names, dict) else dict(enumerate(config.names))
    split_images: dict[str, list[Path]] = {}
    for split in ("train", "validation", "test"):
        entries = getattr(config, split)
        for entry in [entries] if isinstance(entries, str) else entries:
            if entry.lower() in ("", "null", "~"):
                continue
            if images := _list_images(entry, config.path, config_path.parent):
                split_images.setdefault(split, []).extend(images)
            else:
                warnings.append(f"{config_path}: {split}: found no images in {entry}")
    if not split_images:
        if warnings:
            raise InputError(f"{warnings[0]}. Correct that entry, which is relative to the file's directory")
        split_images = group_image_files(
            files, (files if files.directories else FileIndex([str(config_path.parent)])).list_images()
        )

    label_paths = {image: _find_label_file(image) for images in split_images.values() for image in images}
    if not (used_paths := set(filter(None, label_paths.values()))):
        raise InputError(
            f"{config_path}: found no image with a label file. Expected labels/NAME.txt for images/NAME.jpg, "
            "or NAME.txt beside the image"
        )
    if unlabeled_images := [image for image, path in label_paths.items() if path is None]:
        warnings.append(
            f"{len(unlabeled_images):,} images have no label file, and so no objects. "
            f"The first is {unlabeled_images[0]}"
        )
    dropped["label files with no image"] = sum(
        path not in used_paths and path.name != "classes.txt"
        for directory in {path.parent for path in used_paths}
        for path in directory.glob("[!.]*.txt")
    )

    def build_graph(image: Path) -> SceneGraph:
        width, height = read_image_size(str(image))
        nodes = []
        for location, line in _read_lines(label_path) if (label_path := label_paths[image]) else ():
            with prefix_errors(location):
                nodes.append(
                    _parse_label(line.split(), names, math.prod(config.kpt_shape or [0]), width, height)
                )
        dropped["keypoint lists, which graphs do not store"] += len(nodes) if config.kpt_shape else 0
        return SceneGraph(str(image), width, height, tuple(nodes))

    splits = {split: skip_invalid(images, build_graph, log) for split, images in split_images.items()}
    return SourceDataset("YOLO", splits, dropped, warnings=warnings, log=log)


def _read_config(path: Path) -> _Config:
    with open_text_file(path) as file:
        if path.suffix.lower() not in (".yaml", ".yml"):
            # A blank line is retained, because the line numbers are the class indices.
            return _Config([line.strip() for line in file.read().rstrip().split("\n")])
        try:
            content = yaml.load(file, yaml.BaseLoader)  # It reads the class names `no` and `007` as strings.
        except yaml.YAMLError as error:
            raise InputError(f"{path}: not valid YAML ({' '.join(str(error).split())})") from None
    config = validate_record(TypeAdapter(_Config), content, str(path))
    if config.nc not in (None, len(config.names)):
        raise InputError(f"{path}: nc is {config.nc}, but there are {len(config.names)} names")
    return config


def _list_images(entry: str, root: str, config_directory: Path) -> list[Path]:
    """Returns the images in `entry`, a directory or a text file of image paths that data.yaml names."""
    # `root` is often a path on another machine. Roboflow writes ../train/images for train/images.
    candidates = (
        Path(resolve_image_path(relative_path, directory))
        for directory in (config_directory / root, config_directory)
        for relative_path in (entry.removeprefix("../"), entry)
    )
    if (path := next(filter(Path.exists, candidates), None)) is None:
        return []
    if path.is_dir():
        return FileIndex([str(path)]).list_images()
    return [Path(resolve_image_path(line, path.parent)) for _, line in _read_lines(path)]


def _find_label_file(image: Path) -> Path | None:
    sibling = os.path.splitext(image)[0] + ".txt"  # noqa: PTH122  (pathlib is several times slower)
    in_labels_directory = f"{os.sep}labels{os.sep}".join(sibling.rsplit(f"{os.sep}images{os.sep}", 1))
    return next(map(Path, filter(os.path.isfile, (in_labels_directory, sibling))), None)


def _read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yields the location and the stripped text of each non-blank line."""
    with open_text_file(path) as file:
        for line_number, line in enumerate(file, start=1):
            if text := line.strip("\ufeff \t\n"):
                yield f"{path}, line {line_number}", text


def _parse_label(
    tokens: Sequence[str], names: Mapping[int, str], keypoint_value_count: int, width: int, height: int
) -> Node:
    """Parses `CLASS CX CY W H [KEYPOINTS] [SCORE]` or `CLASS X1 Y1 X2 Y2 X3 Y3 ... [SCORE]`."""
    try:
        class_index, *values = map(float, tokens)
    except ValueError:
        raise InputError(f"expected numbers separated by spaces, found {' '.join(tokens)!r:.80}") from None
    if not (class_index.is_integer() and (name := names.get(int(class_index), "").strip())):
        raise InputError(f"class {tokens[0]} has no name. There are {len(names)} names, numbered from 0")
    if len(values) - keypoint_value_count < 4 or (
        keypoint_value_count and len(values) - keypoint_value_count > 5
    ):
        raise InputError(f"expected {4 + keypoint_value_count} numbers after the class, found {len(values)}")
    del values[4 : 4 + keypoint_value_count]
    if len(values) == 6 and tokens[-1].isdecimal() and values[-1] >= 1:
        raise InputError("this is a triangle, or a box with a score and a track id. Remove the track ids")
    if not all(-_COORDINATE_TOLERANCE <= value <= 1 + _COORDINATE_TOLERANCE for value in values):
        raise InputError(f"expected normalized coordinates, from 0 to 1, found {' '.join(tokens[1:])!r:.80}")
    score = values.pop() if len(values) % 2 else None
    pixels = [value * (height if index % 2 else width) for index, value in enumerate(values)]
    if len(pixels) == 4:
        return Node(name, convert_cxcywh_to_box(*pixels), score)
    mask = rasterize_polygons([pixels], width, height)
    return Node(name, compute_bounding_box(pixels[::2], pixels[1::2]), score, mask=mask)
