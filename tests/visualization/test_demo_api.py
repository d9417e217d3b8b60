"""Tests the HTTP API of `ovsgg demo`, with the fake models "first" and "second" of `fake_demo`."""

import httpx
import pytest

from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.datasets.photos import sample_photo
from tests.visualization.demo_runner import run_documented_api_example
from tests.visualization.fake_demo import compute_image_checksum


def post_prediction(server, image_bytes=None, query="", **fields):
    files = {"image": ("été.png", image_bytes or sample_photo().read_bytes())}
    return httpx.post(
        f"{server.url}/api/predict{query}", data=fields, files=files, trust_env=False, timeout=60
    )


def test_api_runs_documented_example(demo_server, tmp_path):
    (graph,) = run_documented_api_example(demo_server, tmp_path)
    assert graph.image == str(tmp_path / "image.png")
    checksum = compute_image_checksum(open_image(sample_photo()))
    # `triplet` returns a relation's three names.
    assert list(map(graph.triplet, graph.relations)) == [("cup", "on", "first"), (checksum, "on", "first")]


def test_api_applies_form_fields(demo_server):
    assert httpx.get(f"{demo_server.url}/api/models", trust_env=False, timeout=60).json() == [
        "first",
        "second",
    ]
    graph = post_prediction(demo_server, model="second", objects="tassé; hat", min_score=0.05).json()
    assert graph["image"] == "été.png"
    assert [node["name"] for node in graph["objects"][:2]] == ["tassé", "second"]
    assert graph["relations"][1]["score"] == 0.05
    assert len(post_prediction(demo_server, objects="crowd", top_k=25).json()["relations"]) == 25


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"image_bytes": b"text"}, "été.png: not an image in a known format"),
        ({"model": "third"}, "model must be one of ['first', 'second'], not 'third'"),
        ({"min_score": "nan"}, "min_score: Input should be"),
        ({"top_k": 201}, "top_k: Input should be less than or equal to 200"),
        ({"object": "cup"}, "object: Extra inputs are not permitted"),
        ({"query": "?objects=cup"}, "objects: send options as form fields"),
        ({"predicates": "invalid name"}, "invalid name is too long"),
    ],
)
def test_api_reports_invalid_request(demo_server, arguments, expected_message):
    response = post_prediction(demo_server, **arguments)
    assert response.status_code == 422
    assert response.json()["detail"].startswith(expected_message)


def test_api_rejects_oversized_request(demo_server):
    assert post_prediction(demo_server, bytes(50 << 20)).status_code == 413
    assert "Traceback" not in demo_server.log_path.read_text()
