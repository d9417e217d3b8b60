"""Reads the official CSV files of Open Images' visual relationships, which have one row per relation."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ovsgg_jax.datasets.formats.csv_table import DELIMITERS, CsvFile, CsvHeader, stream_csv_table
from ovsgg_jax.datasets.formats.geometry import COORDINATE_DECIMALS
from ovsgg_jax.datasets.formats.grouping import RecordGroups
from ovsgg_jax.datasets.formats.image_lookup import read_image_size
from ovsgg_jax.datasets.formats.source import FileIndex
from ovsgg_jax.datasets.formats.vrd import NodeTriplet, build_graph_from_triplets
from ovsgg_jax.errors import InputError, prefix_errors
from ovsgg_jax.graphs import Node, SceneGraph
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

_COLUMNS = (
    *("ImageID", "LabelName1", "LabelName2"),
    *("XMin1", "XMax1", "YMin1", "YMax1", "XMin2", "XMax2", "YMin2", "YMax2", "RelationshipLabel"),
)
_ATTRIBUTE_PREDICATE = "is"  # Its object is an attribute, such as "wooden", with the subject's box.


def read_display_names(path: Path) -> dict[str, str]:
    """Returns the name of each label id in a class-descriptions file at `path`. A header is optional."""
    file = CsvFile(path)
    delimiter = max(DELIMITERS, key="".join(file.leading_lines).count)
    return {row.cells[0]: row.cells[1] for row in file.read_rows(0, delimiter) if row.column_count >= 2}


def read_relationship_table(
    path: Path, display_names: Mapping[str, str], files: FileIndex, dropped: Counter[str], log: ValidationLog
) -> Iterator[SceneGraph]:
    """Yields the graph of each image that has a relation between two objects.

    Args:
        path: The CSV file. An image's rows need not be consecutive.
        display_names: The class name of each label id.
        files: Contains the images, which supply the sizes.
        dropped: Receives the count of attribute rows.
        log: Receives the error of each image that is unreadable or has an invalid row.

    Raises:
        InputError: If the header lacks a column or has one twice, or the file has no relation.
    """
    if (table := stream_csv_table(path, _has_all_columns)) is None:
        raise InputError(f"{path}: found no header that has each of {', '.join(_COLUMNS)} once")
    header, rows = table
    column_indices = {name: header.columns.index(name.lower()) for name in _COLUMNS}
    image_ids: dict[str, None] = {}

    def iterate_keyed_rows() -> Iterator[tuple[str, tuple[int, list[str]]]]:
        for row in rows:
            cells = row.cells + [""] * (len(header.columns) - len(row.cells))
            if cells[column_indices["RelationshipLabel"]].lower() == _ATTRIBUTE_PREDICATE:
                dropped["attributes, which graphs do not store"] += 1
            else:
                image_ids[image_id := cells[column_indices["ImageID"]]] = None
                yield image_id, (row.line_number, cells)

    def build_graph(image_id: str) -> SceneGraph:
        image_rows, triplets = groups.get_records(image_id), []
        with prefix_errors(f"{path}, line {image_rows[0][0]}"):
            if not image_id:
                raise InputError("ImageID: the cell is empty")
            size = read_image_size(image_path := files.find_image(f"{image_id}.jpg"))
        for line_number, cells in image_rows:
            with prefix_errors(f"{path}, line {line_number}"):
                if any(cells[len(header.columns) :]):
                    raise InputError("it has more cells than the header")
                values = {name: cells[index] for name, index in column_indices.items()}
                triplets.append(_parse_triplet(values, size, display_names))
        return replace(build_graph_from_triplets(image_id, *size, triplets), image=image_path)

    groups = RecordGroups[tuple[int, list[str]]]()
    groups.add_records(iterate_keyed_rows())
    if not image_ids:
        raise InputError(f"{path} has no relation between two objects below its header")
    yield from skip_invalid(image_ids, build_graph, log)


def _has_all_columns(header: CsvHeader) -> bool:
    return all(header.columns.count(name.lower()) == 1 for name in _COLUMNS)


def _parse_triplet(
    values: Mapping[str, str], size: tuple[int, int], display_names: Mapping[str, str]
) -> NodeTriplet:
    def parse_node(node_number: int) -> Node:
        if (label := values[f"LabelName{node_number}"]) not in display_names:
            raise InputError(f"LabelName{node_number}: the class descriptions have no {label!r}")
        columns = (f"{prefix}{node_number}" for prefix in ("XMin", "YMin", "XMax", "YMax"))
        x1, y1, x2, y2 = (
            round(_parse_normalized_coordinate(column, values[column]) * dimension, COORDINATE_DECIMALS)
            for column, dimension in zip(columns, itertools.cycle(size))
        )
        return Node(display_names[label], (x1, y1, x2, y2))

    if not (predicate := values["RelationshipLabel"].replace("_", " ").strip()):
        raise InputError("RelationshipLabel: the cell is empty")
    return parse_node(1), predicate, parse_node(2)


def _parse_normalized_coordinate(column: str, text: str) -> float:
    try:
        # No valid value has a thousands separator, so a comma is a decimal mark.
        if 0 <= (value := float(text.replace(",", "."))) <= 1:
            return value
    except ValueError:
        pass
    raise InputError(f"{column}: expected a fraction of the image, from 0 to 1, not {text!r}")
