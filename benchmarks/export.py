"""Compares an exported archive with `predict`: its size, its time per image, and the agreement of graphs."""

import argparse
import functools
import json
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ovsgg_jax
from ovsgg_jax import cli
from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.graphs.jsonl import format_graph_line

type GraphRecord = dict[str, Any]  # a scene graph in its JSON format


def main() -> None:
    """Exports the model, runs both versions on the images, and prints their times and differences."""
    arguments = _parse_arguments()
    output_options = {"top_k": arguments.top_k}
    if arguments.min_score is not None:
        output_options["min_score"] = arguments.min_score
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in output_options.items()]

    with tempfile.TemporaryDirectory() as directory:
        archive_path, start_time = Path(directory, "scenes.zip"), time.process_time()
        if exit_status := cli.main(["export", f"--model={arguments.model}", *flags, f"--out={archive_path}"]):
            raise SystemExit(exit_status)
        print(f"\nAll times are CPU time. Export: {time.process_time() - start_time:.0f} s")
        predict_exported = runpy.run_path(str(archive_path))["predict"]
    predict_reference = functools.partial(ovsgg_jax.load(arguments.model).predict, **output_options)

    predictors = {"Exported archive": predict_exported, "predict": predict_reference}
    exported_graphs, reference_graphs = _time_interleaved(predictors, arguments.images)
    _print_agreement(
        exported_graphs, [json.loads(format_graph_line(graph, Path())) for graph in reference_graphs]
    )


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, help="two or more image files")
    parser.add_argument(
        "--model", default=ovsgg_jax.DEFAULT_MODEL, help="as in `ovsgg predict` (default: %(default)s)"
    )
    parser.add_argument("--top-k", type=int, default=20, help="as in `ovsgg predict` (default: %(default)s)")
    parser.add_argument("--min-score", type=float, help="as in `ovsgg predict`")
    arguments = parser.parse_args()
    if len(arguments.images) < 2:
        parser.error("pass at least two images, because the time of the first includes compilation")
    return arguments


def _time_interleaved(
    predictors: dict[str, Callable[[np.ndarray], Any]], image_paths: list[Path]
) -> list[list[Any]]:
    """Returns each predictor's graphs and prints its times. They alternate, so the system load is equal."""
    graphs: dict[str, list[Any]] = {name: [] for name in predictors}
    seconds: dict[str, list[float]] = {name: [] for name in predictors}
    for path in image_paths:
        pixels = np.asarray(open_image(path))
        for name, predict_graph in predictors.items():
            start_time = time.process_time()
            graphs[name].append(predict_graph(pixels))
            seconds[name].append(time.process_time() - start_time)
    for name, (first_seconds, *later_seconds) in seconds.items():
        median_seconds = statistics.median(later_seconds)
        print(f"{name}: {first_seconds:.1f} s for the first image, then a median of {median_seconds:.2f} s")
    return list(graphs.values())


def _print_agreement(exported_graphs: list[GraphRecord], reference_graphs: list[GraphRecord]) -> None:
    equal_pairs = [
        (exported, reference)
        for exported, reference in zip(exported_graphs, reference_graphs, strict=True)
        if _get_structure(exported) == _get_structure(reference)
    ]
    triplet_count = sum(len(graph["relations"]) for graph in reference_graphs)
    common_count = sum(map(_count_common_triplets, exported_graphs, reference_graphs))
    print(
        f"{len(exported_graphs)} graphs with {triplet_count} triplets; "
        f"{len(equal_pairs)} have the same objects and order"
    )
    print(f"{common_count} triplets are in both, with boxes within one pixel")
    for key, field in (("objects", "box"), ("objects", "score"), ("relations", "score")):
        differences = [
            np.subtract(actual[field], expected[field])
            for exported, reference in equal_pairs
            for actual, expected in zip(exported[key], reference[key], strict=True)
        ]
        print(f"Largest difference in the {field} of their {key}: {np.abs(differences).max(initial=0):.1e}")


def _count_common_triplets(exported: GraphRecord, reference: GraphRecord) -> int:
    reference_triplets = _list_triplets(reference)
    return sum(
        any(
            names == reference_names and np.allclose(boxes, reference_boxes, rtol=0, atol=1)
            for reference_names, reference_boxes in reference_triplets
        )
        for names, boxes in _list_triplets(exported)
    )


def _list_triplets(graph: GraphRecord) -> list[tuple[list[str], list[float]]]:
    """Returns each relation's three names, and the coordinates of its subject and object boxes."""
    triplets = []
    for relation in graph["relations"]:
        subject_node, object_node = (
            graph["objects"][relation["subject"]],
            graph["objects"][relation["object"]],
        )
        names = [subject_node["name"], relation["predicate"], object_node["name"]]
        triplets.append((names, [*subject_node["box"], *object_node["box"]]))
    return triplets


def _get_structure(graph: GraphRecord) -> tuple[list[str], list[tuple[int, str, int]]]:
    """Returns `graph` without its boxes and scores."""
    edges = [(edge["subject"], edge["predicate"], edge["object"]) for edge in graph["relations"]]
    return [node["name"] for node in graph["objects"]], edges


if __name__ == "__main__":
    main()
