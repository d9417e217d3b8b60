"""Reads Pascal VOC: one XML file per image."""

import functools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pydantic import FiniteFloat, NonNegativeInt, TypeAdapter

from ovsgg_jax.datasets.formats.image_lookup import ImageLookup, read_image_size
from ovsgg_jax.datasets.formats.json_records import validate_record
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.splits import group_image_files
from ovsgg_jax.errors import InputError, prefix_errors
from ovsgg_jax.graphs import Node, SceneGraph
from ovsgg_jax.graphs.scene_graph import Name
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid
from ovsgg_jax.storage.files import open_text_file

# The lists in ImageSets/Main. A later one takes precedence.
_SPLIT_LISTS = {"trainval.txt": "train", "train.txt": "train", "val.txt": "validation", "test.txt": "test"}


@dataclass
class _Size:
    width: NonNegativeInt = 0  # Labeling tools write 0 if they could not read the image.
    height: NonNegativeInt = 0


@dataclass
class _Object:
    name: Name
    xmin: FiniteFloat
    ymin: FiniteFloat
    xmax: FiniteFloat
    ymax: FiniteFloat


_SIZE_SCHEMA, _OBJECT_SCHEMA = TypeAdapter(_Size), TypeAdapter(_Object)


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads the XML files in `files`. Splits come from ImageSets/Main, or else from directory names."""
    images, dropped, log = ImageLookup(files), Counter[str](), ValidationLog()

    def build_graph(path: Path) -> SceneGraph:
        root = _parse_xml(path)
        with prefix_errors(str(path)):
            image = _find_image(path, (root.findtext("filename") or "").strip(), files, images)
            size = validate_record(_SIZE_SCHEMA, _get_child_texts(root.find("size")), "size")
            width, height = (
                (size.width, size.height) if size.width and size.height else read_image_size(image)
            )
            nodes = []
            for number, element in enumerate(root.iterfind("object"), start=1):
                fields = _get_child_texts(element) | _get_child_texts(element.find("bndbox"))
                entry = validate_record(_OBJECT_SCHEMA, fields, f"object {number}")
                nodes.append(Node(entry.name, (entry.xmin, entry.ymin, entry.xmax, entry.ymax)))
        dropped["parts of objects"] += len(root.findall("object/part"))
        return SceneGraph(image, width, height, tuple(nodes))

    split_paths = _assign_splits(files, list(map(Path.absolute, files.require_files(".xml"))), dropped)
    splits = {split: skip_invalid(paths, build_graph, log) for split, paths in split_paths.items()}
    return SourceDataset("Pascal VOC", splits, dropped, log=log)


def _assign_splits(files: FileIndex, paths: list[Path], dropped: Counter[str]) -> dict[str, list[Path]]:
    read_split_lists = functools.cache(_read_split_lists)
    unlisted_paths, split_paths = [], {split: list[Path]() for split in _SPLIT_LISTS.values()}
    for path in paths:
        splits_by_stem: dict[str, str] = (
            {} if files.get_declared_split(path) else read_split_lists(path.parent.parent)
        )
        if path.stem in splits_by_stem:
            split_paths[splits_by_stem[path.stem]].append(path)
        elif splits_by_stem and files.requires_splits:
            dropped["images in no list of ImageSets/Main"] += 1
        else:
            unlisted_paths.append(path)
    for split, group in group_image_files(files, unlisted_paths).items():
        split_paths[split] += group
    return {split: group for split, group in split_paths.items() if group}


def _read_split_lists(root: Path) -> dict[str, str]:
    """Returns the split of each image that the lists under `root` name, by file stem."""
    splits_by_stem: dict[str, str] = {}
    for file_name, split in _SPLIT_LISTS.items():
        if (path := root / "ImageSets" / "Main" / file_name).is_file():
            with open_text_file(path) as lines:
                splits_by_stem |= {line.strip(): split for line in lines if line.strip()}
    return splits_by_stem


def _parse_xml(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:  # The last two: unsupported encodings.
        raise InputError(f"{path}: not valid XML ({error})") from None
    if root.tag != "annotation":
        raise InputError(f"{path}: not Pascal VOC. Its root element is <{root.tag}>, expected <annotation>")
    return root


def _get_child_texts(element: ElementTree.Element | None) -> dict[str, Any]:
    children = () if element is None else element
    return {child.tag: text for child in children if (text := (child.text or "").strip())}


def _find_image(path: Path, file_name: str, files: FileIndex, images: ImageLookup) -> str:
    """Prefers the image with the stem of `path`, because renaming files does not update <filename>."""
    stem_file_name = path.stem + (Path(file_name).suffix or ".jpg")
    for directory in (path.parent, path.parent.parent / "JPEGImages", path.parent.parent / "images"):
        if (image := directory / stem_file_name).is_file():
            return str(image)
    reference = stem_file_name if not file_name or files.match_image(stem_file_name) else file_name
    return images.resolve_reference(reference, path.parent)
