from ovsgg_jax.graphs import BASE_CLASSES_BY_NOVEL_OBJECT, SPLITS, Node, Relation, SceneGraph
from ovsgg_jax.training.annotation_filter import filter_training_graphs

# Classes marked "novel" are held out by the split `ovdr`, OvSGTR's setting with novel objects and predicates.
SCENE = SceneGraph(
    None,
    200,
    100,
    (
        Node("Man", (0, 0, 50, 90)),  # novel
        Node("boat", (30, 20, 120, 95)),
        Node("boat", (31, 20, 120, 95)),
        Node("bag", (150, 0, 230, 20)),  # beyond the right edge
        Node("bird", (100, 50, 140, 90)),
        Node("book", (10, 10, 10, 30)),  # no area
    ),
    (
        Relation(0, "near", 1),
        Relation(4, "ON", 1),  # novel
        Relation(4, "near", 2),
        Relation(3, "above", 4),  # no overlap
        Relation(4, "near", 4),
        Relation(5, "near", 1),
    ),
)


def get_triplets(graph):
    # `triplet` returns a relation's three names.
    return [graph.triplet(relation) for relation in graph.relations]


def test_filter_training_graphs_removes_novel_classes_and_counts_drops():
    only_novel = SceneGraph(None, 200, 100, SCENE.objects[:2], SCENE.relations[:1])
    (graph,), dropped = filter_training_graphs(
        [SCENE, only_novel], SPLITS["ovdr"], use_published_filters=False, seed=0
    )
    assert [node.name for node in graph.objects] == ["boat", "boat", "bag", "bird"]
    assert get_triplets(graph) == [("bird", "near", "boat"), ("bag", "above", "bird")]
    assert graph.objects[2].box == (150, 0, 200, 20)
    assert dropped == {
        "boxes held out as novel": 2,
        "relations held out as novel": 3,
        "relations from a box to itself": 1,
        "boxes with no area in the image": 1,
        "relations with no area in the image": 1,
        "images with no relation": 1,
    }


def test_filter_training_graphs_applies_published_protocol():
    """The original OvSGTR code relabels novel boxes, merges duplicates and requires overlapping pairs."""
    (graph,), _ = filter_training_graphs([SCENE], SPLITS["ovdr"], use_published_filters=True, seed=0)
    base_name = graph.objects[0].name
    assert base_name in BASE_CLASSES_BY_NOVEL_OBJECT["man"]
    assert [node.name for node in graph.objects[1:]] == ["boat", "bag", "bird"]
    assert get_triplets(graph) == [
        (base_name, "near", "boat"),
        ("bird", "near", "boat"),
        ("bird", "near", "bird"),
    ]
