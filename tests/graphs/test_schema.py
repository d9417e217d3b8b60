import json

import pytest

from ovsgg_jax import InputError
from ovsgg_jax.graphs.schema import build_graph, parse_fields

NODE = {"name": "person", "box": [1, 1, 9, 9]}
RELATION = {"subject": 0, "predicate": "near", "object": 1}


def parse_graph(**fields):
    return build_graph(parse_fields(json.dumps({"width": 32, "height": 24, **fields})))


@pytest.mark.parametrize(
    "fields",
    [
        {"objects": [NODE, NODE], "triplets": [[0, 1, 3]]},
        {"objects": [NODE, NODE], "gt_triples": json.dumps([RELATION])},
        {"objects": [NODE, NODE], "links": [{"source": 0, "target": 1, "label": "near"}]},
        {"scene_graph": {"objects": [NODE, NODE], "relations": [RELATION]}},
        {"instances": [NODE]},
    ],
)
def test_parse_fields_rejects_annotations_under_unknown_key(fields):
    with pytest.raises(InputError, match=f"{list(fields)[-1]}: unknown key that contains"):
        parse_graph(**fields)


def test_build_graph_rejects_relation_score_under_unknown_key():
    with pytest.raises(InputError, match="rel_score: unknown key"):
        parse_graph(objects=[NODE, NODE], relations=[RELATION | {"rel_score": 0.9}])


def test_parse_fields_ignores_similar_keys_of_other_types():
    extras = {"creation": "2020", "num_objects": 0, "edges": 4, "projects": ["a"], "Frame": "first"}
    assert parse_graph(**extras) == parse_graph()


def test_build_graph_ignores_similar_keys_of_other_types():
    extras = {"store": "north", "conf": "high", "scores": [0.1, 0.9], "scored": True}
    assert parse_graph(objects=[NODE | extras]) == parse_graph(objects=[NODE])
