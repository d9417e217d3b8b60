import sys

import pandas
import pytest

from ovsgg_jax import InputError, Node, Relation, SceneGraph

NODES = (Node("horse", (5, 6, 7, 8), id=2**60 + 1), Node("007", (1, 2, 3, 4.5), 0.75, track_id=3))
GRAPH = SceneGraph("a.mp4", 64, 48, NODES, (Relation(1, "riding", 0, 0.5),), "007", frame=30, timestamp=1.25)


def test_to_dataframe_has_names_boxes_and_identifiers():
    assert GRAPH.to_dataframe().iloc[0].dropna().to_dict() == {
        **{"image": "a.mp4", "image_id": "007", "frame": 30, "timestamp": 1.25, "width": 64, "height": 48},
        **{"subject": "007", "predicate": "riding", "object": "horse", "score": 0.5},
        **{"subject_x1": 1, "subject_y1": 2, "subject_x2": 3, "subject_y2": 4.5},
        **{"subject_index": 1, "subject_score": 0.75, "subject_track_id": 3},
        **{"object_x1": 5, "object_y1": 6, "object_x2": 7, "object_y2": 8},
        **{"object_index": 0, "object_id": 2**60 + 1},
    }


def test_to_dataframe_concatenates_with_empty_and_unscored_graphs():
    graphs = SceneGraph(None, 4, 4), SceneGraph(None, 64, 48, NODES, (Relation(0, "under", 1),)), GRAPH
    table = pandas.concat([graph.to_dataframe() for graph in graphs], ignore_index=True)
    assert table.dtypes.equals(GRAPH.to_dataframe().dtypes)
    assert table["image"].isna().tolist() == [True, False]
    assert table["subject_id"].tolist() == [2**60 + 1, None]


def test_to_dataframe_reports_missing_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(InputError, match="pip install 'pandas>="):
        GRAPH.to_dataframe()
