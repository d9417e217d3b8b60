"""Removes leaks from the training data: images that are also validation or test images."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from ovsgg_jax.datasets.graph_table import GraphTable
from ovsgg_jax.datasets.leaks import describe_leak, find_leaks
from ovsgg_jax.datasets.reader import get_graph_file, is_split_file, read_dataset_metadata
from ovsgg_jax.graphs import SceneGraph

GraphsByFile = Mapping[tuple[str, epath.Path], Sequence[SceneGraph]]
"""Graphs by split name and by the path that they were read from."""


def remove_leaks(
    files: Sequence[Sequence[SceneGraph]], held_out_files: Sequence[Sequence[SceneGraph]]
) -> tuple[list[SceneGraph], Counter[str]]:
    """Removes the graphs whose image is also held out.

    Args:
        files: The graphs to filter, as one sequence for each file.
        held_out_files: The held-out graphs, in the same form.

    Returns:
        The remaining graphs, and the number of removed graphs by reason.
    """
    reasons = find_leaks(files, held_out_files)
    graphs = [graph for graph, reason in zip(itertools.chain(*files), reasons, strict=True) if reason is None]
    return graphs, _count_leaks(reasons)


def remove_training_leaks(train: GraphTable, graphs_by_file: GraphsByFile) -> tuple[GraphTable, Counter[str]]:
    """Like `remove_leaks`, for the training files. The files of all other splits are held out.

    Args:
        train: The concatenation of the training files.
        graphs_by_file: The files of all splits.
    """
    train_files = [graphs for (split_name, _), graphs in graphs_by_file.items() if split_name == "train"]
    held_out_files = [graphs for (split_name, _), graphs in graphs_by_file.items() if split_name != "train"]
    if not train_files or not held_out_files or _is_known_disjoint(graphs_by_file):
        return train, Counter()
    reasons = find_leaks(train_files, held_out_files)
    return train.select_graphs(np.array([reason is None for reason in reasons], bool)), _count_leaks(reasons)


def _count_leaks(reasons: Sequence[str | None]) -> Counter[str]:
    return Counter(map(describe_leak, filter(None, reasons)))


def _is_known_disjoint(graphs_by_file: GraphsByFile) -> bool:
    """Returns whether all files are splits of one dataset, which `ovsgg prepare` has already compared."""
    files = [(split_name, get_graph_file(path, split_name)) for split_name, path in graphs_by_file]
    return (
        len({file.parent for _, file in files}) == 1
        and all(is_split_file(file) and (name == "train") == (file.stem == "train") for name, file in files)
        and bool(read_dataset_metadata(files[0][1].parent).get("disjoint_splits"))
    )
