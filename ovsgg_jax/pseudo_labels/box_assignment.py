"""Assigns detected boxes to caption triplets, and builds one scene graph per image."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from ovsgg_jax.datasets.formats.captions import CaptionedImage
from ovsgg_jax.graphs import Node, Relation, SceneGraph, Triplet
from ovsgg_jax.graphs.box_iou import compute_iou_matrix

_MAX_CANDIDATES_PER_NOUN = 8
_NMS_IOU_THRESHOLD = 0.5  # between boxes of the same noun
_MERGE_IOU_THRESHOLD = 0.7  # between boxes of any nouns that have no relation with each other
_MAX_SUBJECT_OBJECT_IOU = 0.85  # Related objects can almost coincide, such as a pizza and its plate.
_CONTACT_PREDICATE = re.compile(r"\b(on|in|inside|holding|carrying|wearing|riding)$")
_DISTANCE_SCALE = 0.1  # A gap of this fraction of the image size divides a pair's score by e.


def select_candidate_boxes(
    noun: str,
    boxes_xyxy: Float[np.ndarray, "queries 4"],
    scores: Float[np.ndarray, "queries"],
    min_score: float,
) -> list[Node]:
    """Returns the top-scoring boxes of a noun after non-maximum suppression.

    Args:
        noun: The name of the returned nodes.
        boxes_xyxy: The detector's boxes, normalized to the image size. They are clipped to [0, 1].
        scores: The score of each box for `noun`.
        min_score: Boxes with a lower score are dropped.
    """
    top_queries = np.argsort(-scores, kind="stable")[:_MAX_CANDIDATES_PER_NOUN]
    nodes = [
        Node(noun, tuple(boxes_xyxy[query].clip(0, 1).tolist()), float(scores[query]))
        for query in top_queries
        if scores[query] >= min_score
    ]
    overlaps = np.triu(compute_iou_matrix(nodes, nodes, inclusive=False) > _NMS_IOU_THRESHOLD, k=1)
    return [
        node for node, is_suppressed in zip(nodes, overlaps.any(axis=0), strict=True) if not is_suppressed
    ]


def assign_boxes(triplets: Sequence[Triplet], candidates: Mapping[str, list[Node]]) -> SceneGraph:
    """Assigns each triplet its best pair of subject and object boxes.

    Pairs are scored jointly, because the top box of each noun often belongs to a different instance: the
    top "racket" may be in the hand of another player than the top "player".

    Args:
        triplets: The relations to ground. Those without a valid pair are dropped.
        candidates: The result of `select_candidate_boxes` for each noun.

    Returns:
        A graph of size 1x1, that is, with normalized boxes.
    """
    node_indices: dict[Node, int] = {}
    relations = []
    for subject_name, predicate, object_name in triplets:
        subjects, objects = candidates[subject_name], candidates[object_name]
        pair_scores = _score_pairs(subjects, predicate, objects)
        if not pair_scores.any():
            continue
        row, column = np.unravel_index(pair_scores.argmax(), pair_scores.shape)
        subject_index = node_indices.setdefault(subjects[row], len(node_indices))
        object_index = node_indices.setdefault(objects[column], len(node_indices))
        relations.append(Relation(subject_index, predicate, object_index))
    return SceneGraph(None, 1, 1, tuple(node_indices), tuple(relations))


def build_pseudo_label(
    captioned_image: CaptionedImage, image_size: tuple[int, int], normalized_graph: SceneGraph
) -> SceneGraph:
    """Converts grounded triplets to a training graph.

    Args:
        captioned_image: Supplies the path, id and captions.
        image_size: The width and height in pixels.
        normalized_graph: A graph of size 1x1.

    Returns:
        A graph in pixels, without empty boxes, duplicates, or objects that are in no relation.
    """

    def scale_to_pixels(node: Node) -> Node:
        x1, y1, x2, y2 = (np.clip(node.box, 0, 1) * (*image_size, *image_size)).round(1).tolist()
        return Node(node.name, (x1, y1, x2, y2), round(node.score or 0, 3))

    nodes = tuple(map(scale_to_pixels, normalized_graph.objects))
    graph = SceneGraph(
        captioned_image.image,
        *image_size,
        nodes,
        normalized_graph.relations,
        captioned_image.id,
        captioned_image.captions,
    )
    boxes = (node.box for node in nodes)
    # `keep` selects objects by index.
    graph = graph.keep(index for index, (x1, y1, x2, y2) in enumerate(boxes) if x1 < x2 and y1 < y2)

    representatives = _cluster_duplicate_objects(graph)
    relations = dict.fromkeys(
        Relation(representatives[relation.subject], relation.predicate, representatives[relation.object])
        for relation in graph.relations
    )
    related_indices = {index for relation in relations for index in (relation.subject, relation.object)}
    return replace(graph, relations=tuple(relations)).keep(sorted(related_indices))


def _score_pairs(
    subjects: list[Node], predicate: str, objects: list[Node]
) -> Float[np.ndarray, "subjects objects"]:
    """Returns the product of the detection scores, weighted by overlap and distance. Invalid pairs get 0."""
    subject_min, subject_max, subject_scores = _convert_nodes_to_arrays(subjects)
    object_min, object_max, object_scores = _convert_nodes_to_arrays(objects)
    # Along each axis, this is the overlap if positive and the gap if negative.
    overlap = np.minimum(subject_max[:, None], object_max) - np.maximum(subject_min[:, None], object_min)
    subject_area, object_area = (
        (subject_max - subject_min).prod(axis=1),
        (object_max - object_min).prod(axis=1),
    )
    containment = overlap.clip(min=0).prod(axis=-1) / (np.minimum.outer(subject_area, object_area) + 1e-9)
    distance = np.linalg.norm(overlap.clip(max=0), axis=-1)
    valid_mask = compute_iou_matrix(subjects, objects, inclusive=False) <= _MAX_SUBJECT_OBJECT_IOU
    if _CONTACT_PREDICATE.search(predicate):
        valid_mask &= containment > 0
    score_products = np.outer(subject_scores, object_scores)
    return score_products * (1 + containment) * np.exp(-distance / _DISTANCE_SCALE) * valid_mask


def _convert_nodes_to_arrays(
    nodes: list[Node],
) -> tuple[Float[np.ndarray, "nodes 2"], Float[np.ndarray, "nodes 2"], Float[np.ndarray, "nodes"]]:
    """Returns the top-left corners, the bottom-right corners and the scores."""
    rows = np.array([(*node.box, node.score) for node in nodes], float).reshape(-1, 5)
    return rows[:, :2], rows[:, 2:4], rows[:, 4]


def _cluster_duplicate_objects(graph: SceneGraph) -> dict[int, int]:
    """Maps the index of each related object to the most frequently mentioned object that it overlaps.

    Objects that have a relation with each other are never merged.
    """
    pairs = [(relation.subject, relation.object) for relation in graph.relations]
    mention_counts = Counter(index for pair in pairs for index in pair)
    related_pairs = set(map(frozenset, pairs))
    iou = compute_iou_matrix(graph.objects, graph.objects, inclusive=False)

    def get_priority(index: int) -> tuple[int, float]:
        return -mention_counts[index], -(graph.objects[index].score or 0)

    clusters: list[list[int]] = []
    for index in sorted(mention_counts, key=get_priority):
        for cluster in clusters:
            is_related = any(frozenset((index, member)) in related_pairs for member in cluster)
            if iou[cluster[0], index] > _MERGE_IOU_THRESHOLD and not is_related:
                cluster.append(index)
                break
        else:
            clusters.append([index])
    return {index: cluster[0] for cluster in clusters for index in cluster}
