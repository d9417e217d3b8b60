"""Reads the files of `ovsgg augment --texts`: scene descriptions to use instead of LLM-generated ones."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from ovsgg_jax.datasets.formats.caption_tables import normalize_caption, read_caption_table
from ovsgg_jax.datasets.formats.coco import CocoImage, read_coco_captions
from ovsgg_jax.datasets.formats.csv_table import CsvFile, CsvHeader, CsvRow
from ovsgg_jax.datasets.photos import SUFFIXES
from ovsgg_jax.datasets.reader import read_split
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Triplet
from ovsgg_jax.language.triplet_extraction import parse_bracketed_triplets

ATTRIBUTE_PREDICATE = "is"  # (ball, is, red) is an attribute, not a relation.
_TEXT_COLUMNS = ("caption", "text", "captions", "texts")
_GRAPH_COLUMN = "scenegraph"  # "scene_graph", as `CsvHeader.columns` normalizes it
_IMAGE_FILE_NAME = re.compile(rf"(?i)\w({'|'.join(map(re.escape, SUFFIXES))})\b")
_BRACKETED_GRAPH = re.compile(r"([\s,]*\([^(),]+(,[^(),]+,[^(),]+)?\))+[\s,]*")


@dataclass(frozen=True)
class SceneText:
    """The description of a scene.

    Attributes:
        triplets: The triplets with the words of `text`, or None if they have not been extracted yet.
        prompt_triplet: The triplet of class names that `text` was generated for, if any.
    """

    text: str
    triplets: tuple[Triplet, ...] | None = None
    prompt_triplet: Triplet | None = None


def read_texts(path: Path) -> list[SceneText]:
    """Reads the non-empty texts of a file.

    Args:
        path: A table with a text column, a caption file, a graph file, a prepared dataset, or a file with
            one text per line.

    Raises:
        InputError: If the file is invalid or contains no text.
    """
    if path.is_dir() or path.suffix.lower() in (".jsonl", ".ndjson"):
        scenes = [SceneText(caption) for graph in read_split(path, "train") for caption in graph.captions]
    elif path.suffix.lower() == ".json":
        caption_lists = (captions for _, captions in read_coco_captions(path, CocoImage))
        scenes = [SceneText(caption) for captions in caption_lists for caption in captions]
    else:
        scenes = _read_text_file(path)
    scenes = [scene for scene in scenes if re.search(r"\w", scene.text)]
    if not scenes:
        raise InputError(f"{path} has no texts")
    return [replace(scene, text=normalize_caption(scene.text)) for scene in scenes]


def _read_text_file(path: Path) -> list[SceneText]:
    file = CsvFile(path)
    has_table_suffix = path.suffix.lower() in (".csv", ".tsv")
    has_image_names = any(map(_IMAGE_FILE_NAME.search, file.leading_lines))

    def is_header(header: CsvHeader) -> bool:
        if not any(column in header.columns for column in _TEXT_COLUMNS):
            return False
        return _GRAPH_COLUMN in header.columns or (has_table_suffix and not has_image_names)

    if table := file.find_table(is_header, prefer_widest=True):
        return [_parse_row(row, table.header, f"{path}, line {row.line_number}") for row in table.rows]
    if has_image_names:
        return [SceneText(caption) for _, caption in read_caption_table(path)]
    if has_table_suffix:
        raise InputError(f"{path}: the header must name a column caption or text, and may name scene_graph")
    return [SceneText(line) for line in file.lines]


def _parse_row(row: CsvRow, header: CsvHeader, location: str) -> SceneText:
    if row.column_count > len(header.columns):
        raise InputError(
            f"{location}: the row has too many columns. Quote any text that contains {header.delimiter!r}"
        )
    cells = dict(zip(header.columns, row.cells, strict=False))
    text_column = next(column for column in _TEXT_COLUMNS if column in header.columns)
    return SceneText(cells.get(text_column, ""), _parse_graph_cell(cells.get(_GRAPH_COLUMN, ""), location))


def _parse_graph_cell(cell: str, location: str) -> tuple[Triplet, ...] | None:
    """Returns None for an empty `cell`, and no triplet for an object without relations, as in `( ball )`."""
    if not cell:
        return None
    if not _BRACKETED_GRAPH.fullmatch(cell):
        raise InputError(
            f"{location}: expected a graph like ( man , ride , horse ) , ( horse , is , white ), "
            f"not {cell!r:.80}"
        )
    return tuple(parse_bracketed_triplets(" ".join(cell.lower().split())))
