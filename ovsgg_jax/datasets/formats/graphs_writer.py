"""Writes graph files (JSON Lines with one scene graph per line), for `ovsgg convert-graphs`."""

from ovsgg_jax.datasets.formats.writing import Outputs, WriterContext
from ovsgg_jax.graphs.jsonl import format_graph_lines


def write_files(outputs: Outputs, context: WriterContext) -> None:
    """Writes a graph file to each path of `outputs`, with image paths relative to `context.directory`."""
    for path, graphs in outputs.items():
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in format_graph_lines(graphs, context.directory))
