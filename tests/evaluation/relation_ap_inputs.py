"""Generates synthetic inputs for the tests of relation average precision (AP).

tests/oracles/evaluation/relation_ap.json stores the reference results for them, so they must not change.
"""

import itertools
import random

from ovsgg_jax import Node, Relation, SceneGraph

OBJECTS = ("person", "horse", "cow", "giraffe")
PREDICATES = ("ride", "feed", "pet", "kiss", "no interaction")
IMAGE_SIDE = 400


def generate_graph_pairs(seed, image_count=100):
    """Yields (ground truth, prediction), with integer boxes and distinct scores.

    The images include overlapping and repeated ground truth, IoU of exactly 0.5 with box widths of both
    x2 - x1 and x2 - x1 + 1, wrong classes, repeated detections, over 100 predicted relations, scores below
    1e-5, and graphs without relations.
    """
    rng = random.Random(seed)

    def sample_index(count, skew=1):
        return int(rng.random() ** skew * count)  # Only `random` is stable across Python versions.

    def sample_node(name):
        x, y = 40 + sample_index(50), 40 + sample_index(50)
        return Node(name, (x, y, x + 40 + sample_index(60), y + 40 + sample_index(60)))

    def perturb_node(node):
        x1, y1, x2, y2 = node.box
        name = OBJECTS[sample_index(len(OBJECTS))] if rng.random() < 0.1 else node.name
        if rng.random() < 0.2:
            return Node(name, (x1, y1, 2 * x2 - x1 + sample_index(2), y2))
        return Node(name, tuple(value + sample_index(25) - 12 for value in node.box))

    for image_id in range(image_count):
        person_count = 1 + sample_index(3)
        names = ["person"] * person_count + [
            OBJECTS[sample_index(4, skew=2)] for _ in range(1 + sample_index(3))
        ]
        nodes = tuple(map(sample_node, names))
        relations = tuple(
            Relation(
                sample_index(person_count),
                PREDICATES[sample_index(len(PREDICATES), skew=2)],
                person_count + sample_index(len(nodes) - person_count),
            )
            for _ in range(sample_index(7))
        )
        source_indices = [index for index in range(len(nodes)) for _ in range(sample_index(4))]
        candidates = []
        for (subject, subject_source), (object_, object_source) in itertools.permutations(
            enumerate(source_indices), 2
        ):
            for predicate in PREDICATES:
                is_annotated = Relation(subject_source, predicate, object_source) in relations
                if rng.random() < (0.9 if is_annotated else 0.35):
                    score = rng.random() ** (1 if is_annotated else 3) * (1e-5 if rng.random() < 0.05 else 1)
                    candidates.append(Relation(subject, predicate, object_, score))
        detections = tuple(perturb_node(nodes[index]) for index in source_indices)
        yield (
            SceneGraph(None, IMAGE_SIDE, IMAGE_SIDE, nodes, relations, image_id),
            SceneGraph(None, IMAGE_SIDE, IMAGE_SIDE, detections, tuple(candidates), image_id),
        )
