"""Compares the recall of a fine-tuned model with that of the untuned model (before fine-tuning)."""

from tabulate import tabulate

from ovsgg_jax.evaluation import Report
from ovsgg_jax.evaluation.formatting import format_percent


def select_overall_recalls(report: Report) -> Report:
    """Returns R@K and mR@K of `report`, for each K."""
    return {key: value for key, value in report.items() if key.startswith(("R@", "mR@"))}


def format_comparison(report: Report, untuned_report: Report) -> str:
    """Formats the overall recalls in `untuned_report` and in the fine-tuned model's `report` as a table."""
    keys = list(select_overall_recalls(report))
    rows = [
        [label, *(format_percent(recalls[key]) for key in keys)]
        for label, recalls in (("Untuned", untuned_report), ("Fine-tuned", report))
    ]
    alignments = ["left"] + ["right"] * len(keys)
    return tabulate(rows, ["Model, %", *keys], "plain", colalign=alignments, disable_numparse=True)
