"""Writes CSV files whose text a spreadsheet does not evaluate as a formula, a number or a date."""

import contextlib
import csv
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

_MONTH = (
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|(nov|dec)(ember)?"
)
_AUTO_CONVERTED_TEXT = re.compile(
    r"(\s|[-=+@\uff1d\uff0b\uff0d\uff20]).*"  # a formula, also after whitespace or in full-width characters
    rf"|(?=.*\d)([-+\d\s.,:/%$€£()e]|[ap]m|{_MONTH})+"  # a number, a date or a time
    r"|true|false",
    re.IGNORECASE | re.DOTALL,
)
_MIN_SCIENTIFIC_INTEGER = 10**11  # Excel saves this and larger integers as 1E+11, with six digits.

type Cell = str | float | None


@functools.lru_cache(maxsize=1 << 16)
def escape_text(text: str) -> str:
    """Returns `text`, with a leading apostrophe if a spreadsheet would not read it as text."""
    # Leading apostrophes are ignored, so that `unescape_text` can tell an added one from an original one.
    return f"'{text}" if _AUTO_CONVERTED_TEXT.fullmatch(text.lstrip("'")) else text


def unescape_text(cell: str) -> str:
    """Returns the text that `escape_text` converts to `cell`, or else `cell` itself."""
    return cell[1:] if cell.startswith("'") and escape_text(cell[1:]) == cell else cell


@contextlib.contextmanager
def open_csv_writer(path: Path, columns: Sequence[str]) -> Iterator[Callable[[Iterable[Cell]], None]]:
    """Creates a CSV file, and yields a function that writes one row. None is written as an empty cell.

    Args:
        path: The file. It starts with a byte order mark, without which Excel does not read it as UTF-8.
        columns: The header.
    """
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerow(columns)
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
        yield lambda cells: writer.writerow(map(_escape_cell, cells))


def _escape_cell(cell: Cell) -> Cell:
    if isinstance(cell, str) or (isinstance(cell, int) and abs(cell) >= _MIN_SCIENTIFIC_INTEGER):
        return escape_text(str(cell))
    return cell
