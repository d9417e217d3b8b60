"""A CSV reader that detects the delimiter, and skips preamble rows above the header and repeated headers."""

import csv
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ovsgg_jax.datasets.photos import SUFFIXES
from ovsgg_jax.errors import InputError
from ovsgg_jax.storage.files import open_text_file

DELIMITERS = "\t|;,"
_MAX_TITLE_LINES = 10
_IMAGE_SUFFIX = "|".join(map(re.escape, SUFFIXES))
IMAGE_CELL_PATTERN = re.compile(rf"(?i).*({_IMAGE_SUFFIX})(#\d+|\?\S*)?")
"""A cell that contains an image's path or URL, optionally with a caption number or a query string."""


class CsvHeader(NamedTuple):
    """One line of a file, split at one delimiter, as a candidate for the header."""

    line_index: int
    delimiter: str
    cells: list[str]
    columns: list[str]  # the cells in lower case, without punctuation and without trailing empty ones


class CsvRow(NamedTuple):
    """One non-empty row. `line_number` counts from 1, and `text` is the row as it is in the file."""

    line_number: int
    cells: list[str]  # stripped, including trailing empty ones
    text: str

    @property
    def column_count(self) -> int:
        """The number of cells up to the last non-empty one."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)


class CsvTable(NamedTuple):
    """A header and the rows below it."""

    header: CsvHeader
    rows: list[CsvRow]


class CsvFile:
    """A delimited UTF-8 text file, read into memory.

    Attributes:
        path: The file.
        lines: All its lines.
        leading_lines: The lines that are searched for a header.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = list(_read_lines(path))
        self.leading_lines = self.lines[: _MAX_TITLE_LINES + 1]

    def find_table(
        self, is_header: Callable[[CsvHeader], bool], *, prefer_widest: bool = False
    ) -> CsvTable | None:
        """Finds the header among `leading_lines`, and reads the rows below it.

        Args:
            is_header: Whether a candidate has the columns that the caller needs.
            prefer_widest: Choose the accepted candidate with the most columns instead of the first. Set it if
                `is_header` accepts a single column, which a preamble row such as "Captions" also matches.

        Returns:
            The table, or None if `is_header` accepts no candidate. Rows that repeat the header, as in
            concatenated files, are omitted.

        Raises:
            InputError: As `read_rows`.
        """
        headers = list(filter(is_header, _list_header_candidates(self.leading_lines)))
        if not headers:
            return None
        header = max(headers, key=self._rank_by_column_count) if prefer_widest else headers[0]
        rows = self.read_rows(header.line_index + 1, header.delimiter)
        return CsvTable(header, [row for row in rows if not _repeats_header(row, header)])

    def read_rows(self, start_index: int, delimiter: str) -> list[CsvRow]:
        """Returns the non-empty rows from `lines[start_index]` on, split at `delimiter`.

        Raises:
            InputError: If a comma- or semicolon-separated row has invalid quoting.
        """
        lines = self.lines[start_index:]
        try:
            return list(_parse_rows(self.path, lines, start_index, delimiter))
        except InputError:
            if delimiter not in "\t|":
                raise
        # Tab- and pipe-delimited files are often unquoted, so a quote is treated as an ordinary character.
        rows = (
            CsvRow(line_number, [cell.strip() for cell in line.split(delimiter)], line)
            for line_number, line in enumerate(lines, start_index + 1)
        )
        return [row for row in rows if any(row.cells)]

    def _rank_by_column_count(self, header: CsvHeader) -> tuple[int, bool]:
        # For a line without any delimiter all candidates tie, and the first, a tab, is chosen. Commas in a
        # single-column file are then punctuation.
        return len(header.columns), header.delimiter in self.lines[header.line_index]


def stream_csv_table(
    path: Path, is_header: Callable[[CsvHeader], bool]
) -> tuple[CsvHeader, Iterator[CsvRow]] | None:
    """As `CsvFile.find_table`, but reads the rows of `path` lazily, and always rejects invalid quoting."""
    leading_lines = list(itertools.islice(_read_lines(path), _MAX_TITLE_LINES + 1))
    if (header := next(filter(is_header, _list_header_candidates(leading_lines)), None)) is None:
        return None
    start_index = header.line_index + 1
    rows = _parse_rows(
        path, itertools.islice(_read_lines(path), start_index, None), start_index, header.delimiter
    )
    return header, (row for row in rows if not _repeats_header(row, header))


def split_csv_line(line: str, delimiter: str) -> list[str]:
    """Returns the stripped cells of `line`, split at each `delimiter` outside quotes."""
    reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def normalize_column_name(cell: str) -> str:
    """Returns `cell` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", cell.lower())


def _read_lines(path: Path) -> Iterator[str]:
    with open_text_file(path) as file:
        # Concatenated files contain further byte order marks.
        yield from (line.lstrip("\ufeff") for line in file)


def _list_header_candidates(lines: Sequence[str]) -> Iterator[CsvHeader]:
    for (line_index, line), delimiter in itertools.product(enumerate(lines), DELIMITERS):
        cells = split_csv_line(line, delimiter)
        columns = list(map(normalize_column_name, cells))
        while columns and not columns[-1]:
            columns.pop()
        yield CsvHeader(line_index, delimiter, cells, columns)


def _parse_rows(path: Path, lines: Iterable[str], start_index: int, delimiter: str) -> Iterator[CsvRow]:
    """Yields the non-empty rows of `lines`, which start at the line `start_index` of `path`."""
    parsed_lines, original_lines = itertools.tee(lines)
    reader = csv.reader(parsed_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_count = 0
    try:
        for cells in reader:
            row_line_count = reader.line_num - line_count
            if row_line_count > 1 and any(_contains_rows(cell, delimiter) for cell in cells if "\n" in cell):
                raise csv.Error("a quote is not closed")
            text = "".join(itertools.islice(original_lines, row_line_count))
            if any(cells := list(map(str.strip, cells))):
                yield CsvRow(start_index + line_count + 1, cells, text)
            line_count = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start_index + line_count + 1}: {error}. Check the quotes of that row"
        ) from None


def _repeats_header(row: CsvRow, header: CsvHeader) -> bool:
    columns = map(normalize_column_name, row.cells)
    return all(map(operator.eq, columns, header.columns)) and row.column_count == len(header.columns)


def _contains_rows(cell: str, delimiter: str) -> bool:
    """Whether a multi-line `cell` contains an image file name, a sign of an unclosed quote."""
    return any(map(IMAGE_CELL_PATTERN.fullmatch, re.split(f"[\n{delimiter}]", cell)))
