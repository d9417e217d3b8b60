import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.datasets.formats.captions import CaptionedImage
from ovsgg_jax.graphs import Node
from ovsgg_jax.pseudo_labels.box_assignment import assign_boxes, build_pseudo_label, select_candidate_boxes

LEFT_PLAYER = Node("player", (0, 0, 0.3, 1), 0.9)
RIGHT_PLAYER = Node("player", (0.6, 0, 0.9, 1), 0.4)
RACKET = Node("racket", (0.85, 0.2, 1, 0.4), 0.5)
TRIPLET_STRATEGY = st.permutations("abcd").map(lambda nouns: (nouns[0], "near", nouns[1]))


def assign_node_pairs(triplet, **candidates):
    """Returns the subject and object nodes that `assign_boxes` selects for `triplet`."""
    graph = assign_boxes([triplet], candidates)
    return [(graph.objects[relation.subject], graph.objects[relation.object]) for relation in graph.relations]


def test_select_candidate_boxes_applies_threshold_and_suppresses_overlaps():
    boxes_xyxy = np.array([[0, 0, 0.5, 0.9], [0, 0, 0.5, 1.2], [0.5, 0, 1, 1], [0.2, 0.2, 0.3, 0.3]])
    nodes = select_candidate_boxes("cat", boxes_xyxy, np.array([0.5, 0.6, 0.25, 0.24]), 0.25)
    assert nodes == [Node("cat", (0, 0, 0.5, 1), 0.6), Node("cat", (0.5, 0, 1, 1), 0.25)]


def test_assign_boxes_prefers_adjacent_box_over_higher_score():
    pairs = assign_node_pairs(
        ("player", "with", "racket"), player=[LEFT_PLAYER, RIGHT_PLAYER], racket=[RACKET]
    )
    assert pairs == [(RIGHT_PLAYER, RACKET)]


def test_assign_boxes_requires_overlap_only_for_contact_predicates():
    candidates = {"player": [LEFT_PLAYER], "racket": [RACKET]}
    assert assign_node_pairs(("player", "holding", "racket"), **candidates) == []
    assert assign_node_pairs(("player", "looking at", "racket"), **candidates) == [(LEFT_PLAYER, RACKET)]


def test_assign_boxes_rejects_identical_subject_and_object_boxes():
    coach = Node("coach", LEFT_PLAYER.box, 0.8)
    assert assign_node_pairs(("player", "near", "coach"), player=[LEFT_PLAYER], coach=[coach]) == []


@given(st.integers(0, 2**32), st.lists(TRIPLET_STRATEGY, max_size=8))
def test_build_pseudo_label_returns_valid_graph_for_any_boxes(seed, triplets):
    rng = np.random.default_rng(seed)
    boxes_xyxy = np.sort(rng.integers(-1, 6, (12, 2, 2)) / 4, axis=1).reshape(12, 4)
    candidates = {noun: select_candidate_boxes(noun, boxes_xyxy, rng.random(12), 0.5) for noun in "abcd"}
    graph = build_pseudo_label(CaptionedImage("a.jpg", ()), (40, 20), assign_boxes(triplets, candidates))
    assert not graph.get_unrelated_indices()
    assert len(set(graph.relations)) == len(graph.relations) <= len(set(triplets))
    assert all(relation.subject != relation.object for relation in graph.relations)
    for node in graph.objects:
        assert 0 <= node.box[0] < node.box[2] <= 40
        assert 0 <= node.box[1] < node.box[3] <= 20
        assert node.score >= 0.5
