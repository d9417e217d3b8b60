"""Writes an evaluation report as one HTML file with embedded images."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.errors import InputError
from ovsgg_jax.evaluation import Report
from ovsgg_jax.evaluation.error_analysis import ErrorAnalysis, ImageResult, MatchType
from ovsgg_jax.evaluation.file_evaluation import EvaluationResult
from ovsgg_jax.evaluation.formatting import build_tables, format_header, format_percent
from ovsgg_jax.graphs import ClassSplit, normalize_name
from ovsgg_jax.storage.files import check_output_path, open_file_atomically
from ovsgg_jax.visualization.drawing import GraphPanels, downscale_for_drawing, draw_panels
from ovsgg_jax.visualization.gallery import format_image_title
from ovsgg_jax.visualization.templates import render_template

_GENERATOR_TAG = b'<meta name="generator" content="ovsgg evaluate">'
_MAX_CONFUSIONS = 15
_MIN_DRAWN_RELATIONS, _MAX_DRAWN_RELATIONS = 8, 20


class _PredicateRow(NamedTuple):
    name: str
    is_novel: bool
    image_count: int
    recalls: dict[str, float | str | None]  # By metric key, such as R@50.


class _ImageCard(NamedTuple):
    title: str
    result: ImageResult
    ground_truth_panels: GraphPanels
    prediction_panels: GraphPanels


def check_report_path(path: Path) -> Path:
    """Returns `path` with `~` expanded.

    Raises:
        InputError: If `path` exists and is not an earlier report. This protects all inputs, including images.
    """
    return check_output_path(
        path,
        is_directory=False,
        is_replaceable=_is_report,
        description="an earlier report",
        option="--report",
    )


def write_report(
    path: Path, description: str, result: EvaluationResult, analysis: ErrorAnalysis, split: ClassSplit
) -> None:
    """Writes the HTML report atomically.

    Args:
        path: The output file. It must be new, or an earlier report.
        description: Names the predictions and the ground truth.
        result: The metrics and warnings.
        analysis: The error analysis of the same images.
        split: Its novel classes are marked in the tables and drawings.
    """
    novel_names = split.novel_objects + split.novel_predicates
    best_cards, worst_cards = (
        [_build_image_card(image, novel_names) for image in images]
        for images in analysis.get_best_and_worst_images()
    )
    html = render_template(
        "report.html",
        description=description,
        result=result,
        header_lines=format_header(result.report).split("\n"),
        tables=build_tables(result.report),
        predicate_rows=_build_predicate_rows(result.report, split),
        has_novel_predicates=bool(split.novel_predicates),
        analysis=analysis,
        confusions=analysis.get_top_confusions(_MAX_CONFUSIONS),
        image_sections={"worst": worst_cards, "best": best_cards},
        max_drawn_relations=_MAX_DRAWN_RELATIONS,
        MatchType=MatchType,
        normalize_name=normalize_name,
        format_percent=format_percent,
    )
    with open_file_atomically(check_report_path(path)) as file:
        file.write(html.encode())


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(99).startswith(b"<!doctype html>") and _GENERATOR_TAG in file.read(300)


def _build_predicate_rows(report: Report, split: ClassSplit) -> list[_PredicateRow]:
    """Returns one row for each predicate of the vocabulary, in descending order of image count."""
    novel_keys = set(map(normalize_name, split.novel_predicates))
    recall_keys = [key for key in report if key.startswith("R@")]
    rows = []
    for key, image_count in report.items():
        if key.startswith("predicate/") and key.endswith("/images"):
            name = key.removeprefix("predicate/").removesuffix("/images")
            recalls = {recall_key: report[f"predicate/{name}/{recall_key}"] for recall_key in recall_keys}
            rows.append(
                _PredicateRow(name, normalize_name(name) in novel_keys, int(image_count or 0), recalls)
            )
    return sorted(rows, key=lambda row: -row.image_count)


def _build_image_card(result: ImageResult, novel_names: tuple[str, ...]) -> _ImageCard:
    ground_truth, prediction, relation_results = result
    image = None
    for graph in (ground_truth, prediction):  # The files may come from two machines, with different paths.
        with contextlib.suppress(InputError):
            image = image or downscale_for_drawing(load_graph_image(graph))
    # Draw the predictions for the listed ground-truth pairs, then top-ranked others up to the minimum count.
    pair_ranks = {rank for _, rank in relation_results[:_MAX_DRAWN_RELATIONS] if rank is not None}
    other_ranks = [rank for rank in range(len(prediction.relations)) if rank not in pair_ranks]
    drawn_ranks = sorted([*pair_ranks, *other_ranks[: max(_MIN_DRAWN_RELATIONS - len(pair_ranks), 0)]])
    subgraph = replace(prediction, relations=tuple(prediction.relations[rank] for rank in drawn_ranks))
    if subgraph.relations:
        # `keep` selects objects by index.
        subgraph = subgraph.keep(
            sorted(set(range(len(subgraph.objects))) - set(subgraph.get_unrelated_indices()))
        )
    panels = (
        draw_panels(graph, image, novel_names, _MAX_DRAWN_RELATIONS) for graph in (ground_truth, subgraph)
    )
    return _ImageCard(format_image_title(ground_truth, short=True), result, *panels)
