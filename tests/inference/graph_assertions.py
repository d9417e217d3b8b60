"""Comparisons of predicted graphs."""


def list_relations(graph):
    """Returns (subject node, predicate, object node, score) for each relation."""
    return [
        (graph.objects[relation.subject], relation.predicate, graph.objects[relation.object], relation.score)
        for relation in graph.relations
    ]


def assert_is_thresholded(graph, full_graph, min_score):
    """Asserts that `graph` is exactly the subgraph of `full_graph` that scores at least `min_score`."""
    expected = [relation for relation in list_relations(full_graph) if relation[-1] >= min_score]
    assert list_relations(graph) == expected
    related_nodes = {node for subject, _, object_, _ in expected for node in (subject, object_)}
    expected_nodes = {node for node in full_graph.objects if node in related_nodes or node.score >= min_score}
    assert set(graph.objects) == expected_nodes
