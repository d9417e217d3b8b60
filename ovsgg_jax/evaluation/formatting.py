"""Formats an evaluation report as text tables.

R is recall, mR is mean recall and AP is average precision. docs/reference/metrics.md defines every key.
"""

from collections.abc import Sequence

from ovsgg_jax.errors import escape_unprintable
from ovsgg_jax.evaluation.evaluator import Report

_COLUMN_WIDTH = 11
_RELATION_AP_TABLES = (  # title, key prefix, columns
    ("Open Images, %", "openimages/", ("R50", "wmAP_rel", "wmAP_phr", "score_wtd")),
    ("HICO-DET mAP, %", "hicodet/mAP_", ("full", "rare", "non_rare")),
)

Table = list[list[str]]
"""A header row, followed by rows whose first cell is a label."""


def format_report(report: Report, *, per_predicate: bool = False) -> str:
    """Formats metrics as tables of percentages, below a header that states the protocol and split.

    Args:
        report: The result of `Evaluator.result`.
        per_predicate: Whether to add a table with the recall of each predicate.
    """
    tables = build_tables(report, per_predicate=per_predicate)
    return "\n\n".join([format_header(report), *map(_format_table, tables)])


def format_header(report: Report) -> str:
    """Returns the lines that state the protocol, split and data of `report`."""
    notes = f"\nData: {escape_unprintable(str(report['data']))}." if "data" in report else ""
    if invalid_count := report.get("invalid_records"):
        notes += f"\nInvalid records: {invalid_count}. These metrics do not cover all of the input."
    return (
        f"Protocol: {report['protocol']}. Split: {report['split']}. "
        f"Images with relations: {report['images']}.\n"
        f"Predicates in mR: {report['predicates']}, of which {report['predicates_present']} occur.{notes}"
    )


def build_tables(report: Report, *, per_predicate: bool = False) -> list[Table]:
    """Returns the non-empty tables of `report`, with the recall of each predicate if `per_predicate`."""
    k_suffixes = [key.removeprefix("R") for key in report if key.startswith("R@")]
    metrics = [key.removesuffix(k_suffixes[0]) for key in report if key.endswith(k_suffixes[0])]
    predicate_rows = [name for name in metrics if name.startswith("predicate/") and name.endswith("/R")]
    overall_rows = [name for name in metrics if "/" not in name]
    subset_rows = [name for name in metrics if "/" in name and not name.startswith("predicate/")]
    box_rows = [key.removesuffix("AP") for key in report if key.endswith("AP")]

    sections = (
        ("Recall, %", overall_rows, k_suffixes),
        ("Ground-truth subsets, %", subset_rows, k_suffixes),
        ("Predicates, %", predicate_rows if per_predicate else [], k_suffixes),
        ("Boxes, %", box_rows, ["AP", "AP50", "AP75"]),
    )
    tables = [_build_table(report, title, rows, columns) for title, rows, columns in sections if rows]
    return tables + [
        [[title, *columns], ["all", *(format_percent(report[prefix + column]) for column in columns)]]
        for title, prefix, columns in _RELATION_AP_TABLES
        if prefix + columns[0] in report
    ]


def format_percent(fraction: float | str | None) -> str:
    """Formats `fraction` as a percentage with two decimals, or as "undefined" if it is None."""
    return "undefined" if fraction is None else f"{100 * float(fraction):.2f}"


def _build_table(report: Report, title: str, rows: Sequence[str], columns: Sequence[str]) -> Table:
    """Builds a table in which the cell at (row, column) is `report[row + column]`."""
    body = (
        [_format_row_label(row), *(format_percent(report[row + column]) for column in columns)]
        for row in rows
    )
    return [[title, *columns], *body]


def _format_table(table: Table) -> str:
    # Not tabulate: importing it would add about a quarter to the startup time of `ovsgg evaluate`.
    label_width = max(len(row[0]) for row in table)
    return "\n".join(
        label.ljust(label_width) + "".join(cell.rjust(_COLUMN_WIDTH) for cell in cells)
        for label, *cells in table
    )


def _format_row_label(row: str) -> str:
    if row.startswith("predicate/"):
        return escape_unprintable(row.removeprefix("predicate/").removesuffix("/R"))
    return row.replace("/", " ").replace("_", " ").strip() or "all"
