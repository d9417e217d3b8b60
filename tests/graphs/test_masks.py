import itertools
import json

import numpy as np
import pytest

from ovsgg_jax import InputError
from ovsgg_jax.graphs import Mask, Node, SceneGraph, read_graphs, write_graphs


def compute_run_lengths(pixels):
    runs = [len(list(run)) for _, run in itertools.groupby(pixels.T.ravel())]
    return (0, *runs) if pixels[0, 0] else tuple(runs)


@pytest.mark.parametrize("seed", range(5))
def test_mask_round_trips_through_graph_file_with_compressed_and_uncompressed_rle(seed, tmp_path):
    rng = np.random.default_rng(seed)
    pixels = rng.random(rng.integers(2, 40, 2)) < rng.random()
    masks = Mask.from_array(pixels), Mask(pixels.shape, compute_run_lengths(pixels))
    nodes = tuple(Node("cup", (0, 0, 2, 2), id="a", track_id=3, mask=mask) for mask in masks)
    graph = SceneGraph(None, *pixels.shape[::-1], nodes, frame=2, timestamp=0.08)
    write_graphs(tmp_path / "graphs.jsonl", [graph])
    assert list(read_graphs(tmp_path / "graphs.jsonl")) == [graph]
    for mask in masks:
        np.testing.assert_array_equal(mask.to_array(), pixels, strict=True)


@pytest.mark.parametrize("counts", [(5, 2), (5, 2, 14), "", "52", "\u00e9"])
def test_to_array_rejects_counts_of_another_size(counts):
    with pytest.raises(InputError, match="mask: "):
        Mask((4, 5), counts).to_array()


@pytest.mark.parametrize(
    ("mask", "timestamp"),
    [("masks/1.png", "2024-05-01T10:00"), ([[0, 0, 4, 0, 4, 4]], True), ({"path": "1.png"}, float("nan"))],
)
def test_read_graphs_ignores_other_forms_of_mask_and_timestamp(mask, timestamp, tmp_path):
    node = {"name": "cup", "box": [0, 0, 4, 4], "mask": mask}
    path = tmp_path / "graphs.jsonl"
    path.write_text(json.dumps({"width": 5, "height": 4, "objects": [node], "timestamp": timestamp}))
    assert list(read_graphs(path)) == [SceneGraph(None, 5, 4, (Node("cup", (0, 0, 4, 4)),))]
