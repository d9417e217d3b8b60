"""Parses class names from plain and numbered lists, tables, JSON and YAML. Ambiguous text is an error."""

import csv
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from ovsgg_jax.errors import InputError

_HEADER_WORDS = (
    "class|classes|label|labels|category|categories|objects?|predicates?|relations?|relationships?"
)
HEADER_PATTERN = re.compile(
    rf"(({_HEADER_WORDS}|display)[ _-]?)?names?|({_HEADER_WORDS})([ _-](class|label|list))?|id2label",
    re.IGNORECASE,
)
"""Matches the header of a column, or the key of a list, that contains names."""

_AMBIGUOUS_HEADERS = ("label", "labels", "object")  # These are also class names.
_DELIMITERS = "\t;|,"
_FULL_WIDTH_DELIMITERS = str.maketrans("\uff0c\u3001\uff1b", ",,;")
_COMMENT_LINE = re.compile(r"\s*(#|//|```|(;|%|--) +\w)")
# A line such as "-----" under a title, or under the header of a Markdown table.
_HORIZONTAL_RULE = re.compile(r"[\s|:]*[-=_.*]{3}[-=_.*\s|:]*")
_TITLE = re.compile(r".* (classes|labels|categories|predicates|names)|(my|list of) objects", re.IGNORECASE)
_PYTHON_SEQUENCE = re.compile(r"""\s*(?:\w+\s*=\s*)?[(\[](\s*['"].*)[)\]]\s*""", re.DOTALL)
_TRAILING_COMMENT = re.compile(r'\s(#(?!\d)|//\s)[^"]*$')
_NUMBER_PREFIX = re.compile(r"\(?(\d+)(\s*[.:)=-]\s+|[.:)=](?=[^\W\d])|\s+)(\S.*)")
_NUMBER_SUFFIX = re.compile(r"(\S.*?)[\s:=]+(\d+)")
_JSON_OR_YAML = re.compile(r"\A\s*[\[{]|^[\w-]+:[ \t]*([\[{]|\n\s*(- |\d+:))", re.MULTILINE)
_MARKUP = re.compile(
    r":(\s|$)|\s\.\s|^\d+\W+\D+\s\d+\W+\D"  # YAML or a numbered list on one line
    r"|^\(?[a-z]\)\s|\s\(\d+\)$"  # a lettered list, or a count after the name
    r"|[a-z]{3}\.[a-z]{3,}\.[a-z]{3}|^<.*>$|^n\d{8} |^/m/"  # periods, XML, and WordNet's or Open Images' ids
)
_QUOTES = {"'": "'", '"': '"', "\u2018": "\u2019", "\u201c": "\u201d"}
_FORMAT_HINT = "Write one name per line, and put a name in double quotes to keep it as it is."


def split_name_list(text: str, is_file: bool) -> list[str]:
    """Returns the names in a list, in order. Blank and duplicate names may remain.

    Args:
        text: The list.
        is_file: Whether `text` was read from a file. In inline text, such as a command-line value, every
            unquoted comma is a separator. In a file with one name per line, a comma may be part of a name.

    Raises:
        InputError: If `text` is ambiguous or malformed.
    """
    if "\0" in text:
        raise InputError("not UTF-8 text. Save it as UTF-8.")
    lines = text.replace("\ufeff", "").translate(_FULL_WIDTH_DELIMITERS).splitlines()
    lines = [line for line in lines if not _COMMENT_LINE.match(line)]
    uncommented_lines = [_TRAILING_COMMENT.sub("", line) for line in lines]
    if (sequence := _PYTHON_SEQUENCE.fullmatch("\n".join(uncommented_lines))) and sequence[0].lstrip()[
        0
    ] != "[":
        return _extract_names(_load_document(f"[{sequence[1]}]"))
    if _JSON_OR_YAML.search("\n".join(uncommented_lines)):
        return _extract_names(_load_document("\n".join(lines)))
    lines = _remove_title(_remove_horizontal_rules(uncommented_lines))
    quoted_names = set(re.findall(r'"([^"\n]*)"', "\n".join(lines)))
    names = _select_cells(lines, quoted_names, is_file) if lines else []
    names = [
        name if name in quoted_names else re.sub(r"^([-*+]\s+|\u2022\s*)", "", name) for name in names if name
    ]
    names = _strip_numbers(names, quoted_names, is_inline_list=not is_file and len(lines) == 1)
    if len(lines) == 1 and len(names) > 1 and names[-1] not in quoted_names:  # 'person, horse, and hat.'
        names[-1] = re.sub(r"^and\s+|(?<=[a-z]{3})\.$", "", names[-1])
    for index, name in enumerate(names):
        may_be_header = (is_file and len(lines) == 1) or (index == 0 and len(names) > 1)
        is_header = may_be_header and HEADER_PATTERN.fullmatch(name)
        is_title = len(lines) > 1 and name == lines[0].strip() and _TITLE.fullmatch(name)
        if name not in quoted_names and (
            is_title or _MARKUP.search(name) or (is_header and name.lower() not in _AMBIGUOUS_HEADERS)
        ):
            raise InputError(f"{name[:60]!r} cannot be parsed as one name. {_FORMAT_HINT}")
    return list(map(_strip_quotes, names))


def _remove_horizontal_rules(lines: Sequence[str]) -> list[str]:
    """Returns `lines` without horizontal rules, and without an underlined title."""
    is_underlined = (
        len(lines) > 1 and re.fullmatch(r"={3,}|-{3,}", lines[1]) and len(lines[1]) >= len(lines[0])
    )
    return [line for line in lines[1 if is_underlined else 0 :] if not _HORIZONTAL_RULE.fullmatch(line)]


def _remove_title(lines: Sequence[str]) -> list[str]:
    """Returns the non-blank `lines`, without a title above the list."""
    groups = [list(group) for is_blank, group in itertools.groupby(lines, _is_blank) if not is_blank]
    lines = [line for group in groups for line in group]
    if len(lines) > 1 and (lines[0].rstrip().endswith(":") or lines[0].lower().startswith("sep=")):
        return lines[1:]
    if len(groups) == 2 and len(groups[0]) < len(groups[1]):
        if any(
            HEADER_PATTERN.fullmatch(cell.strip(' "')) for cell in re.split(f"[{_DELIMITERS}]", groups[1][0])
        ):
            return groups[1]
        if len(groups[0]) <= 2 and " " in (title := groups[0][0].strip()) and not title.startswith('"'):
            raise InputError(
                f"{title[:60]!r} could be a title or a name. Remove it, or the blank line after it."
            )
    return lines


def _is_blank(line: str) -> bool:
    return not line.strip(f'{_DELIMITERS} \u00a0"')


def _select_cells(lines: Sequence[str], quoted_names: set[str], is_file: bool) -> list[str]:
    """Returns the cells that are names: every cell of a list, or one column of a table."""
    unquoted_text = re.sub(r'"[^"\n]*"', "", "\n".join(line.strip() for line in lines))
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in unquoted_text]
    # Periods separate names in Grounding DINO prompts ('cat . dog .', 'cat. dog.'), but not in 'St. Bernard'.
    for pattern, separator in (
        (r"\s\.(\s|$)", r"\s\.(?:\s|$)|\.$"),
        (r"\. .*\.$|\w{3}\. .*\w{3}\. ", r"\.(?:\s|$)"),
    ):
        if not delimiters and all(re.search(pattern, line.strip()) for line in lines):
            return [name.strip() for line in lines for name in re.split(separator, line.strip())]
    rows = [_split_row(line, delimiters) for line in lines]
    if len(rows) == 1:
        return rows[0]
    if (column := _find_name_column(rows, quoted_names)) is not None:
        return column
    rows = [[cell for cell in row if cell] for row in rows]
    text_cells = [[cell for cell in row if not _is_number(cell)] for row in rows]
    if all(len(row) > 1 and len(cells) == 1 for row, cells in zip(rows, text_cells, strict=True)):
        return [cells[0] for cells in text_cells]
    has_trailing_delimiters = all(line.rstrip().endswith(tuple(_DELIMITERS)) for line in lines[:-1])
    has_empty_last_column = len({len(row) for row in rows}) == 1 and lines[-1].rstrip().endswith(
        tuple(_DELIMITERS)
    )
    for line, row in zip(lines, rows, strict=True):
        if is_file and len(row) > 1 and (not has_trailing_delimiters or has_empty_last_column):
            raise InputError(
                f"{line.strip()[:60]!r} could be one name, several or a table's row. {_FORMAT_HINT}"
            )
    return [cell for row in rows for cell in row]


def _split_row(line: str, delimiters: Sequence[str]) -> list[str]:
    """Splits at every delimiter outside double quotes."""
    if line.count('"') % 2 and re.search(r'(^|[\t;|,])\s*"', line):
        raise InputError(f"{line.strip()[:60]!r} has an unclosed double quote.")
    line = re.sub(r'"[^"]*"|[\t;|]', lambda match: "," if match[0] in delimiters else match[0], line)
    try:
        return [cell.strip() for cell in next(csv.reader([line.strip(" ")], skipinitialspace=True))]
    except csv.Error as error:
        raise InputError(f"not a list of names ({error}).") from None


def _find_name_column(rows: Sequence[Sequence[str]], quoted_names: set[str]) -> list[str] | None:
    """Returns the cells under a header such as `name`, or None if there is no header."""
    column_count = max(map(len, rows))
    # Rows above a table's header are titles. In a single column, only the first row can be a header.
    header_index = next(
        index
        for index, row in enumerate(rows)
        if column_count == 1 or sum(map(bool, row)) > 1 or index == len(rows) - 1
    )
    if sum(map(bool, rows[header_index])) <= 1:
        header_index = 0
    header, body = rows[header_index], rows[header_index + 1 :]
    columns = {
        title: [row[index] if index < len(row) else "" for row in body]
        for index, title in enumerate(header)
        if HEADER_PATTERN.fullmatch(title)
    }
    columns = {title: cells for title, cells in columns.items() if not all(map(_is_number, cells))}
    if not columns:
        return None
    candidates = [title for title in columns if title.lower().endswith("name")] or list(columns)
    if len(candidates) > 1:
        raise InputError(
            f"the columns {' and '.join(map(repr, candidates))} could each contain the names. Keep one."
        )
    if column_count == 1 and candidates[0].lower() in _AMBIGUOUS_HEADERS:
        if candidates[0] in quoted_names and not quoted_names.issuperset(columns[candidates[0]]):
            return None
        raise InputError(
            f"the first line, {candidates[0]!r}, could be a header or a name. Remove it, or quote only it."
        )
    if any(any(row[len(header) :]) for row in body):
        raise InputError(f"a data row has more cells than the header {', '.join(header)!r}. {_FORMAT_HINT}")
    return columns[candidates[0]]


def _strip_numbers(names: list[str], quoted_names: set[str], is_inline_list: bool) -> list[str]:
    """Removes the indices of a numbered list, but not the digits of names such as '3d printer'."""
    unquoted_names = [name for name in names if name not in quoted_names]
    if (number := next(filter(_is_number, unquoted_names), None)) and not all(map(_is_number, names)):
        raise InputError(f"{number!r} could be an index, a count or a name. {_FORMAT_HINT}")
    if len(unquoted_names) == len(names) == 1:
        return [re.sub(r"^(0[.:)]?|1[.:)])\s+", "", names[0])]
    if len(unquoted_names) < 2:
        return names
    prefix_matches = [match for name in unquoted_names if (match := _NUMBER_PREFIX.fullmatch(name))]
    suffix_matches = [match for name in unquoted_names if (match := _NUMBER_SUFFIX.fullmatch(name))]
    for pairs in (
        [(match[1], match[3]) for match in prefix_matches],
        [(match[2], match[1]) for match in suffix_matches],
    ):
        indices, stripped_names = [int(index[:9]) for index, _ in pairs], [name for _, name in pairs]
        # In '2 wheeler, 3 wheeler' and 'zone 1, zone 2' the numbers distinguish the names.
        if len(pairs) < max(2, len(names) - 1) or len(set(stripped_names)) <= len(pairs) / 2:
            continue
        if len(pairs) == len(names) and min(indices) <= 1:
            return stripped_names
        if is_inline_list and not prefix_matches:  # 'boeing 747, airbus 320'
            continue
        raise InputError(f"the numbers in {', '.join(unquoted_names[:3])!r} are ambiguous. {_FORMAT_HINT}")
    return names


def _load_document(text: str) -> Any:
    import yaml

    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        # BaseLoader reads scalars as strings, so the predicate `on` does not become a boolean.
        return yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"not valid JSON or YAML ({' '.join(str(error).split())[:200]}).") from None


def _extract_names(document: Any) -> list[str]:
    """Returns the names in a list, in a mapping between indices and names, or in either under `names`."""
    if isinstance(document, dict):
        keys = [key for key in document if HEADER_PATTERN.fullmatch(key)]
        if all(_is_number(key) for key in document):
            return _extract_names([document[key] for key in sorted(document, key=float)])
        if all(_is_number(str(value)) for value in document.values()):
            return sorted(document, key=lambda name: float(document[name]))
        if len(keys := [key for key in keys if not isinstance(document[key], str)]) == 1:
            return _extract_names(document[keys[0]])
        raise InputError(
            f"expected one list of names, as under 'names', but found the keys {list(document)[:8]}."
        )
    items = document if isinstance(document, list) else [document]
    names: list[Any] = [item.get("name") if isinstance(item, dict) else item for item in items]
    for item, name in zip(items, names, strict=True):
        if not isinstance(name, str):
            raise InputError(f"expected a name, but found {item!r:.60}.")
    return names


def _strip_quotes(name: str) -> str:
    return name[1:-1] if len(name) > 1 and _QUOTES.get(name[0]) == name[-1] else name


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?\d+(\.\d+)?", text) is not None
