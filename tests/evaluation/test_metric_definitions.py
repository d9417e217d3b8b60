"""Property tests that compare the evaluator with naive implementations of the metric definitions.

R is recall, mR is mean recall over predicates, and zR is zero-shot recall. "ng" means no graph constraint:
a pair of objects may have several predicates. Novel classes are held out of training; base classes are not.
"""

from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.evaluation import Evaluator
from ovsgg_jax.graphs import ClassSplit, Node, Relation, SceneGraph
from ovsgg_jax.graphs.box_iou import merge_duplicate_boxes

PREDICATES = ("near", "on", "says")
KS = (1, 3, 8)

# The value sets are small, so that matches, ties and borderline overlaps are all frequent.
CLASS_NAMES = st.sampled_from(["cat", "dog"])
SMALL_BOXES = st.tuples(st.integers(0, 1), st.just(0), st.integers(1, 3), st.integers(0, 1))
SIMILAR_BOXES = st.tuples(st.just(0), st.just(0), st.sampled_from([90, 95, 100, 108]), st.just(10))

# For each key prefix: a filter on (subject, predicate, object), and the predicates that mR averages over.
SUBSETS = {
    "": (lambda *_: True, PREDICATES),
    "base_object/": (lambda subject, _, object_: subject == object_ == "cat", PREDICATES),
    "novel_object/": (lambda subject, _, object_: subject == object_ == "dog", PREDICATES),
    "base_relation/": (lambda *triplet: triplet[1] == "near", ["near"]),
    "novel_relation/": (lambda *triplet: triplet[1] != "near", ["on", "says"]),
}


@st.composite
def generate_graphs(draw, boxes=SMALL_BOXES, scores=(None,)):
    objects = draw(st.lists(st.builds(Node, CLASS_NAMES, boxes), min_size=1, max_size=5))
    indices = st.integers(0, len(objects) - 1)
    edges = st.builds(Relation, indices, st.sampled_from(PREDICATES[:2]), indices, st.sampled_from(scores))
    return SceneGraph(None, 200, 200, tuple(objects), tuple(draw(st.lists(edges, max_size=10))))


def compute_iou(first, second, inclusive):
    def compute_area(x1, y1, x2, y2):
        return max(0, x2 - x1 + inclusive) * max(0, y2 - y1 + inclusive)

    intersection = compute_area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    return intersection / (compute_area(*first) + compute_area(*second) - intersection)


def is_matched(ground_truth, relation, prediction, k, is_constrained):
    def get_sort_key(edge):
        return -edge.score, edge.subject, edge.object, edge.predicate

    def is_box_matched(ground_truth_index, predicted_index):
        boxes = ground_truth.objects[ground_truth_index].box, prediction.objects[predicted_index].box
        return compute_iou(*boxes, inclusive=True) >= 0.5

    candidates = []
    for edge in sorted(prediction.relations, key=get_sort_key):
        is_new_pair = all(
            (other.subject, other.object) != (edge.subject, edge.object) for other in candidates
        )
        if is_new_pair or not is_constrained:
            candidates.append(edge)
    # `triplet` returns a relation's three names.
    return any(
        ground_truth.triplet(relation) == prediction.triplet(edge)
        and is_box_matched(relation.subject, edge.subject)
        and is_box_matched(relation.object, edge.object)
        for edge in candidates[:k]
    )


def compute_recall(graph_pairs, is_in_subset, k, is_constrained):
    image_recalls = []
    for ground_truth, prediction in graph_pairs:
        if relations := [
            edge for edge in ground_truth.relations if is_in_subset(*ground_truth.triplet(edge))
        ]:
            match_count = sum(
                is_matched(ground_truth, edge, prediction, k, is_constrained) for edge in relations
            )
            image_recalls.append(match_count / len(relations))
    return mean(image_recalls) if image_recalls else None


def compute_mean_recall(graph_pairs, is_in_subset, k, is_constrained, predicates):
    def compute_predicate_recall(predicate):
        return compute_recall(
            graph_pairs,
            lambda *triplet: triplet[1] == predicate and is_in_subset(*triplet),
            k,
            is_constrained,
        )

    if compute_recall(graph_pairs, is_in_subset, k, is_constrained) is None:
        return None
    return mean(compute_predicate_recall(predicate) or 0 for predicate in predicates)


@given(
    st.lists(st.tuples(generate_graphs(), generate_graphs(scores=(0.0, 0.5, 1.0))), max_size=3),
    st.sampled_from(KS),
)
def test_evaluator_recalls_match_definitions(graph_pairs, k):
    split = ClassSplit("test", ("Dog",), ("ON", "says"))
    evaluator = Evaluator(PREDICATES, split, [("Cat", "on", "dog")], ks=KS)
    for ground_truth, prediction in graph_pairs:
        evaluator.add(ground_truth, prediction)
    report = evaluator.result()

    expected = {}
    for ng_prefix in ("", "ng") if f"ngR@{k}" in report else ("",):
        is_constrained = not ng_prefix
        expected[f"{ng_prefix}zR@{k}"] = compute_recall(
            graph_pairs, lambda *triplet: triplet != ("cat", "on", "dog"), k, is_constrained
        )
        for subset_prefix, (is_in_subset, predicates) in SUBSETS.items():
            arguments = graph_pairs, is_in_subset, k, is_constrained
            expected[f"{subset_prefix}{ng_prefix}R@{k}"] = compute_recall(*arguments)
            expected[f"{subset_prefix}{ng_prefix}mR@{k}"] = compute_mean_recall(*arguments, predicates)
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=1e-12)


@given(generate_graphs(boxes=SIMILAR_BOXES))
def test_merge_duplicate_boxes_matches_definition(graph):
    expected_nodes, new_indices = [], {}
    for node in graph.objects:
        duplicate_indices = [
            index
            for index, other in enumerate(graph.objects)
            if index not in new_indices
            and other.name == node.name
            and compute_iou(node.box, other.box, inclusive=False) > 0.9
        ]
        if duplicate_indices:
            new_indices |= dict.fromkeys(duplicate_indices, len(expected_nodes))
            expected_nodes.append(node)
    expected_edges = tuple(
        Relation(new_indices[edge.subject], edge.predicate, new_indices[edge.object])
        for edge in graph.relations
    )
    assert merge_duplicate_boxes(graph) == SceneGraph(None, 200, 200, tuple(expected_nodes), expected_edges)
