"""Flattens a graph to a table with one row per relation."""

from typing import TYPE_CHECKING, Any

from ovsgg_jax.extras import build_missing_extra_error

if TYPE_CHECKING:
    import pandas

    from ovsgg_jax.graphs.scene_graph import Node, Relation, SceneGraph

NODE_FIELDS = ("index", "x1", "y1", "x2", "y2", "score", "id", "track_id")
RELATION_COLUMNS = (
    *("image", "image_id", "frame", "timestamp", "width", "height"),
    *("subject", "predicate", "object", "score"),
    *(f"{role}_{field}" for role in ("subject", "object") for field in NODE_FIELDS),
)
# The dtypes do not depend on the values, so that the tables of several graphs can be concatenated.
_DTYPES_BY_SUFFIX = {
    **dict.fromkeys(("image", "subject", "predicate", "object"), "str"),
    **dict.fromkeys(("width", "height", "index"), "int64"),
    **dict.fromkeys(("timestamp", "score", "x1", "y1", "x2", "y2"), "float64"),
    "frame": "Int64",
    "id": "object",  # An identifier is an integer or a string, and a float would round a large integer.
}


def build_relation_row(graph: "SceneGraph", relation: "Relation") -> dict[str, Any]:
    """Returns the value of each of `RELATION_COLUMNS` for a `relation` of `graph`. Unset fields are None."""
    subject, object_ = graph.objects[relation.subject], graph.objects[relation.object]
    values = (
        *(graph.image, graph.id, graph.frame, graph.timestamp, graph.width, graph.height),
        *(subject.name, relation.predicate, object_.name, relation.score),
        *get_node_values(relation.subject, subject),
        *get_node_values(relation.object, object_),
    )
    return dict(zip(RELATION_COLUMNS, values, strict=True))


def build_dataframe(graph: "SceneGraph") -> "pandas.DataFrame":
    """Returns the `build_relation_row` of each relation of `graph`."""
    try:
        import pandas
    except ImportError:
        raise build_missing_extra_error("dataframe", "to_dataframe needs pandas") from None
    rows = [build_relation_row(graph, relation) for relation in graph.relations]
    dtypes = {column: _DTYPES_BY_SUFFIX[column.rpartition("_")[2]] for column in RELATION_COLUMNS}
    return pandas.DataFrame(rows, columns=RELATION_COLUMNS, dtype=object).astype(dtypes)


def get_node_values(index: int, node: "Node") -> tuple[Any, ...]:
    """Returns the value of each of `NODE_FIELDS` for `node`, which has the index `index`."""
    return index, *node.box, node.score, node.id, node.track_id
