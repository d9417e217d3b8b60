"""Tests the splits that benchmarks/dpa.py and benchmarks/retention.py use."""

import pytest

from benchmarks.study_data import write_study_splits
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Node, Relation, SceneGraph, read_graphs, write_graphs


def write_dataset(path, image_indices):
    """Each image has four of ten frequent predicates, and one predicate of its own."""
    objects = Node("dog", (0, 0, 5, 5)), Node("cat", (5, 5, 9, 9))
    graphs = []
    for index in image_indices:
        predicates = [*(f"verb {(index + offset) % 10}" for offset in range(4)), f"rare {index}"]
        relations = tuple(Relation(0, name, 1) for name in predicates)
        graphs.append(
            SceneGraph(None, width=9, height=9, objects=objects, relations=relations, id=str(index))
        )
    write_graphs(path, graphs)


def read_ids(splits):
    return [{int(graph.id) for graph in read_graphs(path)} for path in splits[:3]]


def test_write_study_splits_partitions_images_reproducibly(tmp_path):
    write_dataset(tmp_path / "graphs_train.jsonl", range(200))
    splits, repeated_splits = (write_study_splits(tmp_path, tmp_path / name) for name in "ab")
    train, validation, test = read_ids(splits)
    assert (len(train), len(validation), len(test)) == (105, 35, 60)
    assert train | validation | test == set(range(200))
    assert read_ids(repeated_splits) == read_ids(splits)
    assert repeated_splits.novel_predicates == splits.novel_predicates
    predicates = {relation.predicate for graph in read_graphs(splits.test) for relation in graph.relations}
    assert predicates == {f"verb {index}" for index in range(10)}
    assert len(predicates.intersection(splits.novel_predicates)) == 3


def test_write_study_splits_uses_test_file(tmp_path):
    write_dataset(tmp_path / "graphs_train.jsonl", range(200))
    write_dataset(tmp_path / "graphs_test.jsonl", range(200, 205))
    train, validation, test = read_ids(write_study_splits(tmp_path, tmp_path / "splits"))
    assert (train | validation, test) == (set(range(200)), set(range(200, 205)))


def test_write_study_splits_rejects_rare_predicates(tmp_path):
    write_dataset(tmp_path / "graphs_train.jsonl", range(20))
    with pytest.raises(InputError, match="0 predicates with at least 50"):
        write_study_splits(tmp_path, tmp_path / "splits")
