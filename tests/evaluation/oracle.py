"""Loads the test oracle for evaluation: stored inputs, and the reference evaluators' outputs for them."""

import json
from functools import cache
from pathlib import Path

from ovsgg_jax.graphs import Node, Relation, SceneGraph

# Predicate classification, scene graph classification and scene graph detection.
TASKS = ("predcls", "sgcls", "sgdet")


@cache
def load_json(name):
    return json.loads((Path(__file__).parents[1] / "oracles/evaluation" / f"{name}.json").read_bytes())


def _build_graph(record, relations):
    names = load_json("ground_truth")["object_names"]
    scores = record.get("scores", [None] * len(record["boxes"]))
    objects = tuple(
        Node(names[label], tuple(box), score)
        for label, box, score in zip(record["labels"], record["boxes"], scores, strict=True)
    )
    image_path = f"/images/{record['id']}.jpg"
    return SceneGraph(image_path, record["width"], record["height"], objects, tuple(relations))


@cache
def load_ground_truth():
    predicates = load_json("ground_truth")["predicate_names"]
    graphs = []
    for record in load_json("ground_truth")["images"]:
        relations = (
            Relation(subject, predicates[label], object_) for subject, object_, label in record["relations"]
        )
        graphs.append(_build_graph(record, relations))
    return graphs


@cache
def load_predictions(task):
    predicates = load_json("ground_truth")["predicate_names"]
    records = zip(
        load_json("ground_truth")["images"], load_json(f"predictions_{task}")["images"], strict=True
    )
    graphs = []
    for ground_truth, prediction in records:
        object_scores = prediction.get("scores", [1.0] * len(ground_truth["boxes"]))
        relations = (
            Relation(
                subject, predicates[label], object_, object_scores[subject] * score * object_scores[object_]
            )
            for subject, object_, label, score in prediction["candidates"]
        )
        graphs.append(_build_graph(ground_truth | prediction, relations))
    return graphs


@cache
def build_training_graphs():
    """Returns one graph for each ground-truth triplet that the oracle does not list as zero-shot."""
    oracle = load_json("ground_truth")
    objects, predicates = oracle["object_names"], oracle["predicate_names"]
    zero_shot_triplets = {
        (objects[subject], predicates[predicate], objects[object_])
        for subject, predicate, object_ in oracle["zero_shot_triplets"]
    }
    # `triplet` returns a relation's three names.
    triplets = {graph.triplet(edge) for graph in load_ground_truth() for edge in graph.relations}
    box = (0, 0, 1, 1)
    return [
        SceneGraph(None, 2, 2, (Node(subject, box), Node(object_, box)), (Relation(0, predicate, 1),))
        for subject, predicate, object_ in triplets - zero_shot_triplets
    ]
