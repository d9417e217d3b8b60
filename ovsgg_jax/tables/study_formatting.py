"""Formats the results of DPA-SGG's ablation study as Markdown tables.

R is recall, and mR is mean recall. A restricted protocol ranks only the base or only the novel predicates,
and the standard protocol ranks all of them together.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from ovsgg_jax.evaluation import Report
from ovsgg_jax.graphs import Names
from ovsgg_jax.tables.bootstrap import BootstrapEvaluator, format_interval, format_mean_and_std
from ovsgg_jax.tables.formatting import format_markdown_table

PROTOCOL_TITLES = {"restricted-base": "Base", "restricted-novel": "Novel", "standard": "All"}
_K_VALUES = 20, 50, 100

EvaluatorsByProtocol = dict[str, BootstrapEvaluator]
ReportsByProtocol = dict[str, Report]


def format_recall_table(results: Mapping[str, Sequence[ReportsByProtocol]], protocols: Sequence[str]) -> str:
    """Formats the mean over seeds of each row of `results`, with R and mR for each of `protocols`."""

    def format_cell(runs: Sequence[ReportsByProtocol], protocol: str, metric: str) -> str:
        values = 100 * np.array([[run[protocol][f"{metric}@{k}"] or 0 for k in _K_VALUES] for run in runs])
        means = [f"{mean:.1f}" for mean in values.mean(axis=0)]
        if len(runs) > 1 and metric == "R":
            means[0] += f" ±{values[:, 0].std(ddof=1):.1f}"
        return " / ".join(means)

    columns = list(itertools.product(protocols, ("R", "mR")))
    header = ["Model", *(f"{PROTOCOL_TITLES[protocol]} {metric}" for protocol, metric in columns)]
    rows = [[label, *(format_cell(runs, *column) for column in columns)] for label, runs in results.items()]
    return format_markdown_table(header, rows)


def format_comparison_table(
    results: Mapping[str, Sequence[EvaluatorsByProtocol]],
    baseline_label: str,
    base_predicates: Names,
    novel_predicates: Names,
) -> str:
    """Formats each row's recall, and its differences from a baseline with their bootstrap intervals.

    Args:
        results: By row label, the evaluators of each seed, for all of `PROTOCOL_TITLES`.
        baseline_label: The row that the others are compared with.
        base_predicates: The predicates of the base metrics.
        novel_predicates: The predicates of the novel metrics.
    """

    def resample_metrics(evaluators: EvaluatorsByProtocol) -> list[np.ndarray]:
        return [
            *evaluators["restricted-base"].resample_recalls(base_predicates),
            *evaluators["restricted-novel"].resample_recalls(novel_predicates),
            evaluators["standard"].resample_recalls(novel_predicates).mean_recall,
        ]

    samples = {label: np.array(list(map(resample_metrics, runs))) for label, runs in results.items()}
    rows = []
    for label, seed_samples in samples.items():
        base_gain, _, _, novel_gain, _ = seed_samples.mean(axis=0) - samples[baseline_label].mean(axis=0)
        gains = [
            "" if label == baseline_label else format_interval(gain, signed=True)
            for gain in (base_gain, novel_gain)
        ]
        rows.append([label, *map(format_mean_and_std, seed_samples[..., 0].T), *gains])
    titles = "Base R", "Base mR", "Novel R", "Novel mR", "Novel mR in All", "Δ base R", "Δ novel mR"
    return format_markdown_table(["Model", *titles], rows)
