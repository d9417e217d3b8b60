"""Formats a table of reproduced and published results as Markdown, with the source of each row."""

from collections.abc import Iterator, Sequence

from tabulate import tabulate

from ovsgg_jax.evaluation import Report
from ovsgg_jax.evaluation.formatting import format_percent
from ovsgg_jax.tables.plan import JobPlanner, exclude_runtime_keys
from ovsgg_jax.tables.table import Column, Row, Table

TINY_NOTE = "--tiny is a smoke test on synthetic shapes. Its results are not comparable to the paper."
PUBLISHED_NOTE = "The published results are copied from the paper."


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Formats `header` and `rows` as a Markdown table, with each cell's text unchanged."""
    return tabulate(rows, header, tablefmt="github", disable_numparse=True)


def format_table(table: Table, reports: Sequence[Report | None], planner: JobPlanner) -> str:
    """Formats a table with its title, its comparability warnings and its notes.

    Args:
        table: The table to format.
        reports: The metrics of each row, or None if it has no results.
        planner: Provides the config overrides, and the existing models that replace training runs.
    """
    header = ["", "Source"]
    header += [f"{column.title}@{'/'.join(map(str, column.k_values))}" for column in table.columns]
    rows = []
    for row, report in zip(table.rows, reports, strict=True):
        cells = ["" if report is None else _format_cell(report, column) for column in table.columns]
        rows.append([row.label, _describe_provenance(row, report, planner), *cells])
        if row.published and not planner.is_tiny:
            rows.append(["", "published", *row.published.split()])

    finished_reports = [report for report in reports if report is not None]
    notes = list(dict.fromkeys(line for report in finished_reports for line in _describe_evaluations(report)))
    if planner.is_tiny:
        warnings = [TINY_NOTE]
    else:
        warnings = [
            f"NOT COMPARABLE with the published results: {deviation}."
            for deviation in _describe_deviations(table, finished_reports, planner)
        ]
        notes += [PUBLISHED_NOTE, table.paper.note, *table.notes]
    return "\n".join(
        [f"{table.title}. Recall in %.", *warnings, "", format_markdown_table(header, rows), "", *notes]
    )


def _describe_provenance(row: Row, report: Report | None, planner: JobPlanner) -> str:
    model = planner.get_replacement_model(row.run)
    if report is None:
        return "no released checkpoint" if planner.use_released and not model else "not run yet"
    if model:
        return f"evaluation of {model}"
    initial_model = planner.get_replacement_model(row.run.pretraining_run) if row.run.pretraining_run else ""
    return f"reproduced from {initial_model}" if initial_model else "reproduced"


def _format_cell(report: Report, column: Column) -> str:
    return "/".join(format_percent(report.get(key)) for key in column.metric_keys)


def _describe_evaluations(report: Report) -> Iterator[str]:
    """Yields one line per task in `report`, with the protocol and the data that the report records."""
    for prefix in (key.removesuffix("task") for key in report if key.rpartition("/")[2] == "task"):
        task, protocol, split, image_count = (
            report[prefix + key] for key in ("task", "protocol", "split", "images")
        )
        data = f" of {report['data']}" if "data" in report else ""
        yield f"Evaluation: {task}, protocol {protocol}, split {split}, on {image_count:,} images{data}."


def _describe_deviations(table: Table, reports: Sequence[Report], planner: JobPlanner) -> Iterator[str]:
    """Yields each way in which the data or the config of `reports` differs from the paper's."""
    expected_data = table.paper.split_descriptions[table.split_name]
    if any(report.get("data") != expected_data for report in reports):
        yield f"the paper evaluates on {expected_data}"
    changes = [
        f"{key}={value}"
        for key, value in exclude_runtime_keys(planner.user_overrides).items()
        if table.paper.default_overrides.get(key) != value
    ]
    if changes:
        yield f"the config was changed by {' '.join(changes)}"
