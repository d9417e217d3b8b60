"""The initial frequency bias of the closed-set relation classifier."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from ovsgg_jax.graphs import Names, SceneGraph, normalize_name

_PROBABILITY_EPSILON = 1e-3


def compute_frequency_bias(
    graphs: Iterable[SceneGraph], objects: Names, predicates: Names
) -> Float[np.ndarray, "class_pairs classes"]:
    """Returns the log frequency of each predicate, given the classes of its subject and object.

    Labels count from 1. Column 0 means no relation, and counts the pairs whose boxes overlap, or all pairs of
    an image in which none do.

    Args:
        graphs: The training annotations.
        objects: The object classes, in the order of their labels.
        predicates: The predicates, in the order of their labels.
    """
    object_labels = {normalize_name(name): label for label, name in enumerate(objects, start=1)}
    predicate_labels = {normalize_name(name): label for label, name in enumerate(predicates, start=1)}
    counts = np.zeros((len(objects) + 1, len(objects) + 1, len(predicates) + 1), np.float32)
    counts[..., 0] = 1
    for graph in graphs:
        labels = np.array([object_labels[normalize_name(node.name)] for node in graph.objects])
        for relation in graph.relations:
            predicate_label = predicate_labels[normalize_name(relation.predicate)]
            counts[labels[relation.subject], labels[relation.object], predicate_label] += 1

        boxes_xyxy = np.array([node.box for node in graph.objects])
        is_distinct = ~np.eye(len(labels), dtype=bool)
        starts_before_end = (boxes_xyxy[:, None, :2] < boxes_xyxy[:, 2:]).all(axis=-1)
        overlaps = starts_before_end & starts_before_end.T & is_distinct
        subject_indices, object_indices = np.nonzero(overlaps if overlaps.any() else is_distinct)
        np.add.at(counts[..., 0], (labels[subject_indices], labels[object_indices]), 1)
    probabilities = counts / counts.sum(axis=-1, keepdims=True)
    return np.log(probabilities + _PROBABILITY_EPSILON).reshape(-1, counts.shape[-1])
