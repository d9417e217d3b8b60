"""Recognizes annotation files in other formats, to tell the user which command converts them.

A graph file is this project's own format: JSON Lines with one scene graph per line.
"""

import codecs
import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import ijson

from ovsgg_jax.errors import InputError

_HEAD_BYTES = 1 << 18
_MAX_DIRECTORY_ENTRIES = 200
_COCO_RESULTS = "coco results"
_GRAPH_KEYS = ("objects.item.name", "objects.item.box", "relations")
# Paths of JSON keys, in ijson's notation. The first that occurs in a file determines its format.
_FORMATS_BY_KEY = {
    "images.item.id": "coco",
    "images.item.file_name": "coco",
    "annotations.item.image_id": "coco",
    "categories.item.id": "coco",
    "item.category_id": _COCO_RESULTS,
    "item.data": "label-studio",
    "item.annotations.item.result": "label-studio",
    "item.objects.item.object_id": "vg",
    "item.relationships.item.predicate": "vg",
    "item.regions.item.phrase": "vg",
    "item.coco_id": "vg",
    "data.item.pan_seg_file_name": "psg",
    "data.item.segments_info": "psg",
    "annotation.item.boxes_h": "hicodet",
    "item.img_fn": "openimages",
    "filenames_all": "gqa200",
    "label_to_idx": "vg150",
    "idx_to_label": "vg150",
}
# In these formats the top-level keys are image names or ids.
_FORMATS_BY_KEY_PATTERN = {r"\d+\.objects\.\d+\.\w+": "gqa", r".+\.item\.(subject|object)\.category": "vrd"}
_FORMATS_BY_TEXT = {  # Each pattern is searched for in the start of a file that is not JSON.
    r"(?s)\A\s*<.*?\bannotation[\s>]": "voc",
    r"\A.*\bLabelName1\b": "openimages",
    r"(?m)^names\s*:": "yolo",
    r"\A\s*\d+([ \t]+[-+\d.e]+){4,}\s*(\n|\Z)": "yolo",
    r"(?i)\A(.*\n){0,10}(?=.*[,;\t|]).*(?<![a-z])(x_?min|x_?1|bbox_x|left)\b": "csv",
}
_SINGLE_FILE_FORMATS = ("coco", _COCO_RESULTS, "csv", "label-studio")


def reject_other_format(path: str | os.PathLike[str], expected: str = "a graph file") -> None:
    """Raises InputError, with the command that converts it, if `path` is in a recognized other format.

    Args:
        path: A file or a directory.
        expected: What the caller reads, for the message.
    """
    path = Path(path)
    if (
        format_name := _detect_directory_format(path) if path.is_dir() else _detect_file_format(path)
    ) is None:
        return
    is_complete_dataset = path.is_dir() or format_name in _SINGLE_FILE_FORMATS
    sources = [path if is_complete_dataset else _find_dataset_directory(path, format_name)]
    hint = "If the images are elsewhere, add their directory before --from"
    if format_name == _COCO_RESULTS:
        format_name, sources = "coco", [path, Path("INSTANCES.json")]
        hint = f"INSTANCES.json is the COCO file that lists the images and categories. {hint}"
    arguments = (f"./{source}" if str(source).startswith("-") else str(source) for source in sources)
    output_name = f"{path.absolute().stem.lstrip('-') if is_complete_dataset else format_name}.jsonl"
    command = ["ovsgg", "convert-graphs", *arguments, "--from", format_name, "--out", output_name]
    raise InputError(
        f"{path} is not {expected}, but in another format ({format_name}). Convert it with:\n"
        f"  {shlex.join(command)}\n{hint}"
    )


def detect_format(path: Path) -> str | None:
    """Returns the `--from` name for the file at `path`, or None for a graph file or an unknown format."""
    return "coco" if (format_name := _detect_file_format(path)) == _COCO_RESULTS else format_name


def _detect_file_format(path: Path) -> str | None:
    if not path.is_file():  # Reading from a pipe would consume it.
        return None
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    if head.startswith(b"\x89HDF"):
        return "vg150"
    if head.startswith((b"{", b"[")):
        # In JSON Lines, a record of another format is only an invalid record.
        return None if re.match(rb"{.*}\s*\n\s*\S", head) else _detect_json_format(head)
    text = head[:4096].decode(errors="replace").replace("\r", "")
    if "\0" in text or re.search(r"(?m)^\s*{", text):
        return None
    return next((name for pattern, name in _FORMATS_BY_TEXT.items() if re.search(pattern, text)), None)


def _detect_json_format(head: bytes) -> str | None:
    key_paths = []
    for key_path in _iterate_key_paths(head):
        if key_path in _GRAPH_KEYS:
            return None
        key_paths.append(key_path)
    if "width" in key_paths:  # It describes one image, as a graph without objects does.
        return "sgdet-annotate" if "boxes_1024" in key_paths else None
    for key_path in key_paths:
        patterns = (
            name for pattern, name in _FORMATS_BY_KEY_PATTERN.items() if re.fullmatch(pattern, key_path)
        )
        if format_name := _FORMATS_BY_KEY.get(key_path) or next(patterns, None):
            return format_name
    return None


def _iterate_key_paths(head: bytes) -> Iterator[str]:
    """Yields the distinct key paths of a JSON document, up to where it is truncated or malformed."""
    key_paths = set()
    with contextlib.suppress(ijson.JSONError, UnicodeDecodeError):
        for prefix, event, key in ijson.parse(head):
            if event == "map_key" and (key_path := f"{prefix}.{key}".lstrip(".")) not in key_paths:
                key_paths.add(key_path)
                yield key_path


def _detect_directory_format(directory: Path) -> str | None:
    """Returns the format of the first recognized file in `directory`, or one or two levels below it."""
    for pattern in ("*", "*/*", "*/*/*"):
        paths = (
            path
            for path in directory.glob(pattern)
            if path.suffix.lower() in (".json", ".yaml", ".xml", ".csv", ".h5")
        )
        for path in sorted(itertools.islice(paths, _MAX_DIRECTORY_ENTRIES)):
            if format_name := detect_format(path):
                return format_name
    return None


def _find_dataset_directory(path: Path, format_name: str) -> Path:
    """Returns the directory that contains the file at `path` together with the other files of its dataset."""
    patterns = {"yolo": ("*.yaml", "images"), "voc": ("JPEGImages",), "sgdet-annotate": ("labels.json",)}
    ancestors = (
        Path(os.path.normpath(path / relative_path)) for relative_path in ("..", "../..", "../../..")
    )
    matches = (
        ancestor
        for ancestor in ancestors
        if any(any(ancestor.glob(pattern)) for pattern in patterns.get(format_name, ()))
    )
    return next(matches, path.parent)
