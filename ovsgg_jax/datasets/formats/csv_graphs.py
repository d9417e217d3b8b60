"""Reads graphs from a CSV file with one row per box, or with one row per relation."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ovsgg_jax.datasets.formats.csv_columns import (
    XYWH_COLUMNS,
    XYXY_COLUMNS,
    CsvColumns,
    CsvRecord,
    find_decimal_marks,
    match_columns,
)
from ovsgg_jax.datasets.formats.csv_table import CsvHeader, stream_csv_table
from ovsgg_jax.datasets.formats.geometry import convert_xywh_to_box
from ovsgg_jax.datasets.formats.grouping import RecordGroups
from ovsgg_jax.datasets.formats.image_lookup import ImageLookup, read_image_size
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.splits import chain_files, group_dataset_files
from ovsgg_jax.errors import InputError, prefix_errors
from ovsgg_jax.graphs import Node, Relation, SceneGraph, normalize_name
from ovsgg_jax.graphs.image_identity import PathCanonicalizer
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

_LOGGER = logging.getLogger(__name__)
_KEY_COLUMNS = ("image", "image_id", "frame")  # Rows with equal values here and in `graph` form one graph.


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads the CSV files in `files`."""
    images, log = ImageLookup(files), ValidationLog()
    split_paths = group_dataset_files(files, files.require_files(".csv", ".tsv"))
    return SourceDataset("CSV", chain_files(split_paths, lambda path: _read_file(path, images, log)), log=log)


def _read_file(path: Path, images: ImageLookup, log: ValidationLog) -> Iterator[SceneGraph]:
    if (table := stream_csv_table(path, lambda header: match_columns(header) is not None)) is None:
        raise InputError(
            f"{path}: found no header. Expected the columns image, name, x1, y1, x2 and y2; or image, "
            "subject, predicate, object, subject_x1 to subject_y2, and object_x1 to object_y2"
        )
    header, rows = table
    columns = match_columns(header)
    assert columns is not None
    indices, has_relations = columns.indices, columns.has_relations
    _check_unused_columns(path, header, columns)
    # If the delimiter is a comma, the decimal mark must be a period.
    keys, decimal_marks = dict[str, None](), {"."} if header.delimiter == "," else set()

    def iterate_keyed_rows() -> Iterator[tuple[str, tuple[int, list[str]]]]:
        key_indices = [indices[name] for name in _KEY_COLUMNS if name in indices]
        first_graph_numbers: dict[str, str] = {}
        for row in rows:
            cells = row.cells + [""] * (len(header.columns) - len(row.cells))
            key = PathCanonicalizer.normalize_path("\0".join(cells[index] for index in key_indices))
            # A row with an empty `graph` cell belongs to the first graph of its image.
            graph_number = cells[indices["graph"]] if "graph" in indices else ""
            if graph_number and first_graph_numbers.setdefault(key, graph_number) != graph_number:
                key += f"\0{graph_number}"
            keys[key] = None
            if header.delimiter != ",":
                decimal_marks.update(find_decimal_marks(cells))
            yield key, (row.line_number, cells)

    groups = RecordGroups[tuple[int, list[str]]]()
    groups.add_records(iterate_keyed_rows())
    if not keys:
        raise InputError(f"{path} has no rows below its header")
    decimal_mark = decimal_marks.pop() if len(decimal_marks) == 1 else None

    def build_graph(key: str) -> SceneGraph:
        records = []
        for line_number, cells in groups.get_records(key):
            location = f"{path}, line {line_number}"
            if any(cells[len(header.columns) :]):
                raise InputError(
                    f"{location}: it has more cells than the header's {len(header.columns)}. Check its quotes"
                )
            values = {name: cells[index] for name, index in indices.items() if cells[index]}
            records.append((location, CsvRecord(values, decimal_mark)))
        nodes, relations = _read_relation_rows(records) if has_relations else (_read_box_rows(records), ())
        declared_size = _read_size(records)
        location, record = records[0]
        with prefix_errors(location):
            reference, image_id = record.get_text("image"), record.get_identifier("image_id")
            if record.cells.keys().isdisjoint(("graph", "image", "image_id")):
                raise InputError("the image column is empty. Repeat the image in every row")
            image: str | None
            if "image" not in indices and image_id is not None:  # Many tables name the file by its id.
                image = images.resolve_reference(str(image_id), path.parent)
                image = image if declared_size is None or Path(image).is_file() else None
            else:
                image = images.resolve_reference(reference, path.parent) if reference else None
            if not (size := declared_size or (read_image_size(image) if image else None)):
                raise InputError("the row has neither an image, nor a width and a height")
            frame, timestamp = record.get_integer("frame"), record.get_number("timestamp")
            return SceneGraph(image, *size, nodes, relations, image_id, frame=frame, timestamp=timestamp)

    yield from skip_invalid(keys, build_graph, log)


def _check_unused_columns(path: Path, header: CsvHeader, columns: CsvColumns) -> None:
    """Warns about unused columns. Raises InputError if one has the same name as a used column."""
    used_indices = set(columns.indices.values())
    unused_indices = [
        index for index, name in enumerate(header.columns) if name and index not in used_indices
    ]
    for index in unused_indices:
        if header.columns.index(header.columns[index]) in used_indices:
            raise InputError(f"{path}: two columns are named {header.cells[index]!r}. Rename or remove one")
    if unused_indices:
        _LOGGER.warning(
            "Warning: %s: ignoring the columns %s",
            path,
            ", ".join(header.cells[index] for index in unused_indices),
        )


def _read_size(records: Sequence[tuple[str, CsvRecord]]) -> tuple[int, int] | None:
    """Returns the image size, on which all rows that state one must agree."""
    size: tuple[int, int] | None = None
    for location, record in records:
        with prefix_errors(location):
            width, height = record.get_integer("width", 1), record.get_integer("height", 1)
            if not (width and height):
                continue
            size = size or (width, height)
            if size != (width, height):
                raise InputError(
                    f"width, height: {width}x{height}, but an earlier row of this image has "
                    f"{size[0]}x{size[1]}. These columns are the size of the image"
                )
    return size


def _read_node(record: CsvRecord, name_column: str, prefix: str) -> Node | None:
    """Returns the object in `name_column` and the columns with `prefix`, or None if they are all empty."""
    is_xywh = not prefix and "x1" not in record.cells and "bbox_x" in record.cells
    box_columns = XYWH_COLUMNS if is_xywh else [prefix + corner for corner in XYXY_COLUMNS]
    name = record.get_text(name_column)
    values = [value for column in box_columns if (value := record.get_number(column)) is not None]
    if name is None and not values:
        return None
    if name is None or len(values) < len(box_columns):
        empty_column = next(column for column in (name_column, *box_columns) if column not in record.cells)
        raise InputError(f"{empty_column}: the cell is empty")
    x1, y1, x2, y2 = convert_xywh_to_box(*values) if is_xywh else values
    identifiers = record.get_identifier(f"{prefix}id"), record.get_identifier(f"{prefix}track_id")
    return Node(name, (x1, y1, x2, y2), record.get_number(f"{prefix}score"), *identifiers)


def _read_box_rows(records: Sequence[tuple[str, CsvRecord]]) -> tuple[Node, ...]:
    nodes = []
    for location, record in records:
        with prefix_errors(location):
            nodes.append(_read_node(record, "name", ""))
    return tuple(filter(None, nodes))


def _normalize_node(node: Node) -> Node:
    return replace(node, name=normalize_name(node.name))


def _read_relation_rows(
    records: Sequence[tuple[str, CsvRecord]],
) -> tuple[tuple[Node, ...], tuple[Relation, ...]]:
    """Returns the objects and relations in the `records` of one graph.

    `subject_index` and `object_index` identify objects across rows. An object without an index is merged
    with the first equal object.
    """
    indexed_nodes: dict[int, Node] = {}
    unindexed_nodes: list[Node] = []
    edges = []

    def add_node(record: CsvRecord, role: str) -> int | Node | None:
        if (node := _read_node(record, role, f"{role}_")) is None:
            return None
        if (index := record.get_integer(f"{role}_index")) is None:
            unindexed_nodes.append(node)
            return _normalize_node(node)
        if indexed_nodes.setdefault(index, node) != node:
            raise InputError(
                f"{role}: an earlier row has another name, box, score or id for the index {index}. "
                "Edit an object in all its rows"
            )
        return index

    for location, record in records:
        with prefix_errors(location):
            subject, object_ = add_node(record, "subject"), add_node(record, "object")
            if predicate := record.get_text("predicate"):
                if subject is None or object_ is None:
                    raise InputError(f"the predicate {predicate!r} needs a subject and an object")
                edges.append((subject, predicate, object_, record.get_number("score")))

    nodes, node_indices = list[Node](), dict[int | Node, int]()
    for index, node in sorted(indexed_nodes.items()):
        node_indices[index] = len(nodes)
        node_indices.setdefault(_normalize_node(node), len(nodes))
        nodes.append(node)
    for node in unindexed_nodes:
        if node_indices.setdefault(_normalize_node(node), len(nodes)) == len(nodes):
            nodes.append(node)
    relations = (
        Relation(node_indices[subject], predicate, node_indices[object_], score)
        for subject, predicate, object_, score in edges
    )
    return tuple(nodes), tuple(relations)
