"""The columns of a CSV file of graphs, and the parsing of their cells."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ovsgg_jax.datasets.formats.csv_table import CsvHeader, normalize_column_name
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.relation_table import RELATION_COLUMNS
from ovsgg_jax.storage.csv_cells import unescape_text

XYXY_COLUMNS = ("x1", "y1", "x2", "y2")
XYWH_COLUMNS = ("bbox_x", "bbox_y", "bbox_width", "bbox_height")
RELATION_TABLE_COLUMNS = ("graph", *RELATION_COLUMNS)
"""The columns of a table with one row per relation. `graph` distinguishes graphs of the same image."""
BOX_TABLE_COLUMNS = (
    *RELATION_TABLE_COLUMNS[: RELATION_TABLE_COLUMNS.index("subject")],
    "name",
    *XYXY_COLUMNS,
    *XYWH_COLUMNS,
    "score",
    "id",
    "track_id",
)
"""The columns of a table with one row per box."""

_CORNER_SYNONYMS = {
    "x1": ("xmin", "left"),
    "y1": ("ymin", "top"),
    "x2": ("xmax", "right"),
    "y2": ("ymax", "bottom"),
}
# The normalized headers that each column accepts, in order of precedence. Others accept only their own name.
_HEADERS = {
    "image": ("image", "imagepath", "filepath", "path", "filename", "imagename", "file"),
    "width": ("imagewidth", "width"),
    "height": ("imageheight", "height"),
    "name": ("labelname", "classname", "categoryname", "name", "label", "class", "category"),
    "predicate": ("predicate", "relation", "relationship"),
    "score": ("score", "confidence", "conf"),
    **{
        f"{prefix}{corner}": tuple(prefix.rstrip("_") + name for name in (corner, *synonyms))
        for prefix in ("", "subject_", "object_")
        for corner, synonyms in _CORNER_SYNONYMS.items()
    },
}
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234: thousands or decimal separator?
_DECIMAL = re.compile(r"-?\d+([.,])\d+")


class CsvColumns(NamedTuple):
    """The cell index of each recognized column of a file, by its canonical name, such as "subject_x1"."""

    indices: Mapping[str, int]

    @property
    def has_relations(self) -> bool:
        return "subject" in self.indices


def match_columns(header: CsvHeader) -> CsvColumns | None:
    """Returns the columns of `header` if it has those that a relation table or a box table requires."""

    def find_indices(names: Sequence[str]) -> dict[str, int]:
        return {
            name: header.columns.index(matches[0])
            for name in names
            if (
                matches := [
                    text
                    for text in _HEADERS.get(name, [normalize_column_name(name)])
                    if text in header.columns
                ]
            )
        }

    relation_indices, box_indices = find_indices(RELATION_TABLE_COLUMNS), find_indices(BOX_TABLE_COLUMNS)
    if {"graph", "image", "image_id"}.isdisjoint(box_indices):
        return None
    corner_columns = (f"{role}_{corner}" for role in ("subject", "object") for corner in XYXY_COLUMNS)
    if relation_indices.keys() >= {"subject", "predicate", "object", *corner_columns}:
        return CsvColumns(relation_indices)
    if any(box_indices.keys() >= {"name", *box_columns} for box_columns in (XYXY_COLUMNS, XYWH_COLUMNS)):
        return CsvColumns(box_indices)
    return None


def find_decimal_marks(cells: Sequence[str]) -> set[str]:
    """Returns the characters that are certainly decimal marks in `cells`, as in 0,5 but not in 1,234."""
    return {
        match[1]
        for cell in cells
        if (match := _DECIMAL.fullmatch(cell)) and not _AMBIGUOUS_NUMBER.fullmatch(cell)
    }


class CsvRecord(NamedTuple):
    """The non-empty cells of one row, by column name. Each getter returns None for an empty cell."""

    cells: Mapping[str, str]
    decimal_mark: str | None  # "." or ",", or None if it cannot be inferred from the file

    def get_text(self, column: str) -> str | None:
        """Returns the cell of `column` without the leading apostrophe that marks text in a spreadsheet."""
        return unescape_text(self.cells[column]) if column in self.cells else None

    def get_identifier(self, column: str) -> int | str | None:
        """Returns the cell of `column` as an integer, or as text if it is escaped or has another form."""
        # pandas writes 7.0 in a column that has missing values.
        match = re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0)?", self.cells.get(column, ""))
        return int(match[1]) if match else self.get_text(column)

    def get_number(self, column: str) -> float | None:
        """Returns the cell of `column` as a finite number, which may have a decimal comma."""
        if (cell := self.cells.get(column)) is None:
            return None
        if (self.decimal_mark is None or self.decimal_mark not in cell) and _AMBIGUOUS_NUMBER.fullmatch(cell):
            raise InputError(f"{column}: {cell} may have a thousands separator. Save the numbers without one")
        try:
            if math.isfinite(number := float(cell.replace(",", "."))):
                return number
        except ValueError:
            pass
        raise InputError(f"{column}: expected a number, found {cell!r:.60}")

    def get_integer(self, column: str, minimum: int = 0) -> int | None:
        """Returns the cell of `column` as an integer of at least `minimum`."""
        if (number := self.get_number(column)) is None:
            return None
        if not number.is_integer() or number < minimum:
            raise InputError(
                f"{column}: expected an integer of at least {minimum}, found {self.cells[column]}"
            )
        return int(number)
