"""CSV files of triplet counts: text-only supervision, without boxes."""

import csv
from collections import Counter
from pathlib import Path

from ovsgg_jax.datasets.formats.csv_table import CsvFile
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Triplet
from ovsgg_jax.storage.files import write_file_atomically

TripletCounts = Counter[Triplet]
_COLUMNS = ["subject", "predicate", "object", "count"]


def read_triplet_counts(path: Path) -> TripletCounts:
    """Reads the table at `path`, which has the columns subject, predicate, object and count.

    Raises:
        InputError: If the file is not UTF-8, is missing that header, or has an invalid row.
    """
    table = CsvFile(path).find_table(lambda header: set(_COLUMNS) <= set(header.columns))
    if table is None:
        raise InputError(f"{path}: the header must have the columns {','.join(_COLUMNS)}")
    counts: TripletCounts = Counter()
    for row in table.rows:
        cells_by_column = dict(zip(table.header.columns, row.cells, strict=False))
        cells = [cells_by_column.get(column, "") for column in _COLUMNS]
        if row.column_count > len(table.header.columns) or not all(cells) or not cells[-1].isdecimal():
            raise InputError(
                f"{path}, line {row.line_number}: expected three names and a count in digits, "
                f"but found {row.text.strip()!r:.80}"
            )
        subject, predicate, object_, count = cells
        counts[subject, predicate, object_] += int(count)
    return +counts


def write_triplet_counts(path: Path, counts: TripletCounts) -> None:
    """Writes `counts` to `path`, most frequent first."""
    rows = [_COLUMNS, *((*triplet, count) for triplet, count in counts.most_common())]
    with (
        write_file_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file).writerows(rows)
