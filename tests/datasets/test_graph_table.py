"""Compares `GraphTable`, the columnar store of graphs, with plain loops over the same graphs."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

from ovsgg_jax.datasets import graph_table
from ovsgg_jax.datasets.graph_table import build_graph_table, concatenate_tables
from ovsgg_jax.graphs import ClassSplit, Node, Relation, SceneGraph, normalize_name
from ovsgg_jax.training.annotation_checksum import compute_annotation_checksum
from ovsgg_jax.training.annotation_filter import crop_graph, filter_training_graphs

OBJECTS = ("cat", "Cat", "dog", "café", "tennis_ball", "tennis ball", "on")
PREDICATES = ("on", "ON", "near", "next to")
IMAGES = (
    None,
    "a.jpg",
    "/data/é\udcff.jpg",
    "gs://bucket/b.png",
    "/data/ovsgg-train.array_record-00003/7/c.jpg",
)
SEEDS = range(8)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(graph_table, "GRAPHS_PER_CHUNK", 3)


def generate_graphs(seed, count=20):
    """Some graphs are empty, and some boxes are clipped or have no area. Odd seeds have unrounded boxes."""
    rng = np.random.default_rng(seed)

    def sample_value(values):
        return values[rng.integers(len(values))]

    def generate_box():
        corners = np.sort(rng.uniform(-40, 110, (2, 2)), axis=0).ravel()
        return tuple((corners if seed % 2 else corners.round(1)).tolist())

    graphs = []
    for _ in range(count):
        nodes = tuple(Node(sample_value(OBJECTS), generate_box()) for _ in range(rng.integers(7)))
        pairs = rng.integers(len(nodes), size=(rng.integers(9), 2)).tolist() if nodes else []
        edges = tuple(Relation(subject, sample_value(PREDICATES), object_) for subject, object_ in pairs)
        identifiers = {"id": sample_value((None, 7, "7", "é", 10**30)), "frame": sample_value((None, 0, 5))}
        graphs.append(SceneGraph(sample_value(IMAGES), 100, 60, nodes, edges, **identifiers))
    return graphs


def filter_graph(graph):
    graph = graph.without(["CAT"], ["near"])  # `without` removes classes.
    edges = tuple(edge for edge in graph.relations if edge.subject != edge.object)
    return crop_graph(dataclasses.replace(graph, relations=edges), (0, 0, graph.width, graph.height))


@pytest.mark.parametrize("seed", SEEDS)
def test_graph_table_returns_its_graphs_exactly(seed):
    graphs = generate_graphs(seed)
    table = concatenate_tables([build_graph_table(graphs[:7]), build_graph_table(graphs[7:])])
    assert list(table) == graphs == [table[index] for index in range(-len(table), 0)]
    assert table[3:17:4] == graphs[3:17:4]
    with pytest.raises(IndexError):
        table[len(graphs)]
    mask = np.arange(len(graphs)) % 7 > 3  # It empties some chunks.
    assert table.select_graphs(mask)[:] == [graphs[index] for index in np.flatnonzero(mask)]


@pytest.mark.parametrize("seed", SEEDS)
def test_filtered_table_has_graphs_and_statistics_of_filtered_list(seed):
    graphs = generate_graphs(seed)
    table, _ = filter_training_graphs(graphs, ClassSplit("custom", ("CAT",), ("near",)), False, seed=0)
    expected = [graph for graph in map(filter_graph, graphs) if graph.relations]
    assert expected and list(table) == expected

    weights = np.array([len(name) for name in table.names])
    for kind, name_lists in (
        ("objects", [[node.name for node in graph.objects] for graph in expected]),
        ("predicates", [[edge.predicate for edge in graph.relations] for graph in expected]),
    ):
        counts = Counter(name for names in name_lists for name in names)
        assert list(table.count_names(kind).items()) == list(counts.items())
        assert table.count_items(kind).tolist() == [len(names) for names in name_lists]
        class_counts = [len(set(map(normalize_name, names))) for names in name_lists]
        assert table.count_distinct_classes(kind).tolist() == class_counts
        weight_sums = [sum(map(len, set(names))) for names in name_lists]
        assert table.sum_name_weights(kind, weights).tolist() == weight_sums
    pair_counts = [len({(edge.subject, edge.object) for edge in graph.relations}) for graph in expected]
    assert table.count_related_pairs().tolist() == pair_counts
    # Masks, chunk boundaries and name indices all differ between these two tables.
    checksums = {compute_annotation_checksum(build_graph_table(source), None) for source in (table, expected)}
    assert len(checksums) == 1


def test_annotation_checksum_depends_on_annotations_and_not_on_paths():
    nodes = Node("cat", (0, 0, 5, 5)), Node("cat", (1, 1, 6, 6))
    graph = SceneGraph("a.jpg", 10, 10, nodes, (Relation(0, "on", 1),))
    changes = [
        {"image": "b.jpg"},
        {"objects": (Node("dog", (0, 0, 5, 5)), nodes[1])},
        {"objects": (Node("cat", (0, 0, 5, 5.001)), nodes[1])},
        {"relations": (Relation(0, "in", 1),)},
        {"relations": (Relation(1, "on", 0),)},
    ]
    original, moved, *changed = (
        compute_annotation_checksum(build_graph_table([graph, dataclasses.replace(graph, **change)]), None)
        for change in [{}, *changes]
    )
    assert moved == original and len({original, *changed}) == 1 + len(changed)
