"""Builds small graphs whose metrics are easy to compute manually."""

from ovsgg_jax.graphs import Node, Relation, SceneGraph

MAN, HORSE, HAT = Node("man", (0, 0, 9, 9)), Node("horse", (20, 0, 29, 9)), Node("hat", (40, 0, 49, 9))
RIDING, WEARING = Relation(0, "riding", 1), Relation(0, "wearing", 2)


def build_graph(*relations, image=None, objects=(MAN, HORSE, HAT), **fields):
    return SceneGraph(image, 50, 10, objects, relations, **fields)
