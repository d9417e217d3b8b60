"""Reads tables of image captions: CSV, TSV, and the two formats of Flickr30k."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovsgg_jax.datasets.formats.csv_table import (
    DELIMITERS,
    IMAGE_CELL_PATTERN,
    CsvFile,
    CsvHeader,
    CsvRow,
    CsvTable,
    split_csv_line,
)
from ovsgg_jax.datasets.photos import SUFFIXES
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

# Accepted column names, in order of preference. They are in lower case, without punctuation.
_IMAGE_COLUMNS = (
    *("image", "imagepath", "imagefile", "imagename", "filepath", "filename", "file", "path", "photo", "img"),
    *("imageurl", "url", "imageid"),
)
_CAPTION_COLUMNS = ("caption", "comment", "text", "description", "sentence", "title")
_IMAGE_REFERENCE = re.compile(rf"(?i)://|({'|'.join(map(re.escape, SUFFIXES))})\b")
_NUMERIC_CELL = re.compile(r"(?i)\s*([-+]?([\d.,]+e[-+]?\d+|inf(inity)?)|nan|n/?a|null|none|#[\w/]+[!?]?)")
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_WHITESPACE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u200b\ufeff]+")
_SAMPLE_LINES = 200  # The delimiter and the image column of a table without a header are inferred from these.


def read_caption_table(path: Path, log: ValidationLog | None = None) -> Iterator[tuple[str, str]]:
    """Yields (image path as written, caption) for each caption cell. A caption may be blank.

    Args:
        path: The table, with or without a header.
        log: If set, invalid rows are skipped and logged. Otherwise the first raises InputError.

    Raises:
        InputError: If the image column or the caption column cannot be identified.
    """
    file = CsvFile(path)
    if table := file.find_table(_is_caption_header):
        parser, rows = _build_parser_from_header(path, table), table.rows
    else:
        parser, rows = _infer_parser_from_rows(file)
    for pairs in skip_invalid(rows, parser.parse_row, log):
        yield from pairs


def normalize_caption(text: str) -> str:
    """Removes ANSI escape sequences from `text`, and collapses whitespace and control characters."""
    return _WHITESPACE.sub(" ", _ESCAPE_SEQUENCE.sub("", text)).strip()


@dataclass(frozen=True)
class _RowParser:
    path: Path
    delimiter: str
    image_column: int
    caption_columns: list[int]
    column_count: int

    def parse_row(self, row: CsvRow) -> list[tuple[str, str]]:
        location = f"{self.path}, line {row.line_number}"
        cells = row.cells + [""] * (self.column_count - len(row.cells))
        if row.column_count > self.column_count:
            if self.caption_columns != [self.column_count - 1] or not self._has_unquoted_caption(row):
                raise InputError(
                    f"{location}: {row.column_count} columns, not {self.column_count}. Put quotes around a "
                    f"caption that has {self.delimiter!r} in it, or name every column in a header"
                )
            cells[self.column_count - 1] = self._get_last_column(row)
        if not any(cells[index] for index in self.caption_columns) and not _IMAGE_REFERENCE.search(row.text):
            return []  # a footer, such as a row of totals
        if not cells[self.image_column]:
            raise InputError(f"{location}: the image column is empty")
        image = re.sub(r"#\d+$", "", cells[self.image_column])  # Flickr30k appends the caption's number.
        return [(image, cells[index]) for index in self.caption_columns]

    def _get_last_column(self, row: CsvRow) -> str:
        return row.text.split(self.delimiter, self.column_count - 1)[-1].strip().rstrip(f"{self.delimiter} ")

    def _has_unquoted_caption(self, row: CsvRow) -> bool:
        """Whether the extra delimiters are the punctuation of an unquoted caption, and not more columns."""
        caption = re.sub(r"(?<=\d),(?=\d{3}\b)", "", self._get_last_column(row))
        _, *continuations = caption.split(self.delimiter)
        return (
            self.delimiter != "\t"
            and not any(self.delimiter in cell for cell in row.cells)
            and not caption.startswith('"')
            and all(continuation.startswith(" ") for continuation in continuations)
            and all(map(_is_text, continuations[-1:]))
        )


def _find_image_column(header: CsvHeader) -> int | None:
    return next((header.columns.index(name) for name in _IMAGE_COLUMNS if name in header.columns), None)


def _find_caption_columns(header: CsvHeader) -> list[int]:
    """Returns the columns with the most preferred name, which may be numbered: caption_1, caption_2."""
    for name in _CAPTION_COLUMNS:
        if indices := [
            index for index, column in enumerate(header.columns) if re.fullmatch(rf"{name}s?\d*", column)
        ]:
            return indices
    return []


def _is_caption_header(header: CsvHeader) -> bool:
    return (
        _find_image_column(header) is not None
        and bool(_find_caption_columns(header))
        and not any(map(IMAGE_CELL_PATTERN.fullmatch, header.cells))
    )


def _build_parser_from_header(path: Path, table: CsvTable) -> _RowParser:
    header, rows = table
    image_column = _find_image_column(header)
    assert image_column is not None
    # A spreadsheet pads every row to the header's length, including columns without a name.
    is_rectangular = all(len(row.cells) == len(header.cells) for row in rows)
    column_count = _include_numeric_columns(rows, len(header.cells if is_rectangular else header.columns))
    return _RowParser(path, header.delimiter, image_column, _find_caption_columns(header), column_count)


def _infer_parser_from_rows(file: CsvFile) -> tuple[_RowParser, list[CsvRow]]:
    image_cell_counts = Counter(
        (delimiter, index)
        for delimiter in DELIMITERS
        for line in file.lines[:_SAMPLE_LINES]
        if delimiter in line
        for index, cell in enumerate(split_csv_line(line, delimiter))
        if IMAGE_CELL_PATTERN.fullmatch(cell)
    )
    no_table_error = InputError(
        f"{file.path}: found no table of captions. Add the header image,caption, "
        "or just two columns: an image's file name and its caption"
    )
    if not image_cell_counts or not any(map(_IMAGE_REFERENCE.search, file.leading_lines)):
        raise no_table_error
    (delimiter, image_column), _ = image_cell_counts.most_common(1)[0]
    start_index = next(index for index, line in enumerate(file.lines) if _IMAGE_REFERENCE.search(line))
    rows = file.read_rows(start_index, delimiter)
    text_columns = {
        index
        for row in rows
        for index, cell in enumerate(row.cells)
        if index != image_column and _is_text(cell)
    }
    if not text_columns:
        raise no_table_error
    caption_column = min(text_columns)
    # Text in a later column continues the caption only if the number of cells varies between rows.
    is_rectangular = len({len(row.cells) for row in rows}) == 1
    if any(is_rectangular or index < image_column for index in text_columns - {caption_column}):
        raise InputError(
            f"{file.path}: several columns could contain the captions. Add the header image,caption "
            f"and a name for each other column, and put quotes around a caption that has {delimiter!r} in it"
        )
    column_count = _include_numeric_columns(rows, max(image_column, caption_column) + 1)
    return _RowParser(file.path, delimiter, image_column, [caption_column], column_count), rows


def _include_numeric_columns(rows: Sequence[CsvRow], column_count: int) -> int:
    """Returns `column_count`, increased by any trailing numeric columns that most `rows` have."""
    extra_cells_by_row = [row.cells[column_count:] for row in rows if len(row.cells) > column_count]
    extra_cells = [cell for cells in extra_cells_by_row for cell in cells if cell]
    may_be_thousands_separator = all(re.fullmatch(r"\d{3}", cell) for cell in extra_cells) and any(
        row.column_count > column_count and row.cells[column_count - 1][-1:].isdigit() for row in rows
    )
    if (
        not extra_cells
        or 2 * len(extra_cells_by_row) <= len(rows)
        or any(map(_is_text, extra_cells))
        or may_be_thousands_separator
    ):
        return column_count
    return column_count + max(map(len, extra_cells_by_row))


def _is_text(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not _NUMERIC_CELL.fullmatch(cell)
