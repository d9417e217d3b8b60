"""Writes graphs as a CSV file with one row per relation."""

from collections.abc import Iterator

from ovsgg_jax.datasets.formats.csv_columns import RELATION_TABLE_COLUMNS
from ovsgg_jax.datasets.formats.writing import Outputs, WriterContext
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.graphs.jsonl import make_path_relativizer
from ovsgg_jax.graphs.relation_table import NODE_FIELDS, get_node_values
from ovsgg_jax.storage.csv_cells import Cell, open_csv_writer

_EMPTY_NODE_CELLS = (None,) * len(NODE_FIELDS)


def write_files(outputs: Outputs, context: WriterContext) -> None:
    """Writes a CSV file to each path of `outputs`. `context` sets the directory of relative image paths."""
    get_image_path = make_path_relativizer(context.image_root or context.directory)
    for path, graphs in outputs.items():
        with open_csv_writer(path, RELATION_TABLE_COLUMNS) as write_row:
            for index, graph in enumerate(graphs):
                context.count_dropped(graph, "captions", "masks")
                image = graph.image and get_image_path(graph.image)
                graph_cells = index, image, graph.id, graph.frame, graph.timestamp, graph.width, graph.height
                for cells in _generate_rows(graph):
                    write_row(graph_cells + cells)


def _generate_rows(graph: SceneGraph) -> Iterator[tuple[Cell, ...]]:
    """Yields the relation and object cells of each row of `graph`.

    There is one row per relation, and one per object that is in no relation. An empty graph has one row.
    """
    node_cells = [get_node_values(index, node) for index, node in enumerate(graph.objects)]
    for edge in graph.relations:
        # `triplet` returns a relation's three names.
        yield *graph.triplet(edge), edge.score, *node_cells[edge.subject], *node_cells[edge.object]
    for index in graph.get_unrelated_indices():
        yield graph.objects[index].name, None, None, None, *node_cells[index], *_EMPTY_NODE_CELLS
    if not graph.objects:
        yield None, None, None, None, *_EMPTY_NODE_CELLS, *_EMPTY_NODE_CELLS
