"""Writes class frequencies as CSV that is safe to open in a spreadsheet and valid as a class list.

`read_names` parses such lists for options such as `ovsgg predict --objects`.
"""

import csv
import re
from collections import Counter
from pathlib import Path

from ovsgg_jax.graphs.name_lists import HEADER_PATTERN

_PLAIN_NAME = re.compile(r"[^\W\d_]+([ '-][^\W\d_]+)*")
# The first characters of formulas, and the quotes that `read_names` would strip.
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'", '"', "\u2018", "\u201c")


def write_name_counts(path: Path, counts: Counter[str]) -> None:
    """Writes each name in `counts` and its count to `path`, most frequent first.

    A name that a spreadsheet would evaluate is enclosed in apostrophes, which `read_names` removes. Any name
    other than plain words is also quoted, so that it is not parsed as a comment, an index or a header.
    """
    with path.open("w", encoding="utf-8", newline="") as file:
        plain_writer, quoting_writer = csv.writer(file), csv.writer(file, quoting=csv.QUOTE_STRINGS)
        plain_writer.writerow(("name", "count"))
        for name, count in counts.most_common():
            is_plain = _PLAIN_NAME.fullmatch(name) and not HEADER_PATTERN.fullmatch(name)
            writer = plain_writer if is_plain else quoting_writer
            writer.writerow((f"'{name}'" if name.startswith(_ESCAPED_PREFIXES) else name, count))
