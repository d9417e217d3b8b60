from ovsgg_jax.graphs import Node, Relation, SceneGraph

HAT, MAN, HORSE = (Node(name, (0, 0, 9, 9)) for name in ("hat", "Man", "horse"))
RELATIONS = (Relation(1, "wearing", 0), Relation(1, "riding", 2, 0.5), Relation(2, "Under", 1))
GRAPH = SceneGraph("1.jpg", 10, 10, (HAT, MAN, HORSE), RELATIONS, id=7)


def test_str_lists_triplets():
    assert str(GRAPH) == "Man - wearing - hat\nMan - riding - horse (0.500)\nhorse - Under - Man"


def test_without_removes_classes_and_reindexes_relations():
    expected = SceneGraph("1.jpg", 10, 10, (MAN, HORSE), (Relation(0, "riding", 1, 0.5),), id=7)
    assert GRAPH.without(objects=["HAT"], predicates=["under"]) == expected
    assert GRAPH.without() == GRAPH


def test_keep_orders_objects_by_argument():
    graph = GRAPH.keep([1, 0])
    assert (graph.objects, graph.relations) == ((MAN, HAT), (Relation(0, "wearing", 1),))


def test_node_repr_omits_unset_identifiers():
    """Stored results contain a hash of this text, so it must not change."""
    assert repr(Node("cup", (0, 1, 2, 3.5))) == "Node(name='cup', box=(0, 1, 2, 3.5), score=None)"
    assert repr(Node("cup", (0, 1, 2, 3), 0.5, "a", 0)).endswith("score=0.5, id='a', track_id=0)")


def test_graph_repr_omits_unset_timestamp():
    """Stored results contain a hash of this text, so it must not change."""
    expected = (
        "SceneGraph(image=None, width=4, height=3, objects=(), relations=(), id=None, captions=(), frame=2"
    )
    assert repr(SceneGraph(None, 4, 3, frame=2)) == f"{expected})"
    assert repr(SceneGraph(None, 4, 3, frame=2, timestamp=0.0)) == f"{expected}, timestamp=0.0)"
