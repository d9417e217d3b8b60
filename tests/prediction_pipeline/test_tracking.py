"""Timestamps, track ids and tracks.csv of `ovsgg predict`."""

import csv
import dataclasses
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import skimage.data
from PIL import Image

from ovsgg_jax import Node, Relation, SceneGraph
from ovsgg_jax.cli import main
from ovsgg_jax.graphs import read_graphs, write_graphs
from ovsgg_jax.prediction_pipeline.tracking import ObjectTracker, build_thumbnail
from tests.prediction_pipeline import conftest

PAN_STEP = 40  # pixels per frame, which is also the distance between the two people
FRAME_COUNT = 6


def write_video(path, frames, milliseconds):
    height, width, _ = frames[0].shape
    with av.open(str(path), "w") as file:
        stream = file.add_stream("ffv1", width=width, height=height, pix_fmt="bgr0")
        stream.codec_context.time_base = Fraction(1, 1000)
        for pixels, pts in zip(frames, milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = pts, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def build_panning_frame_graph(source, *_):
    """Two people stand still while the camera pans. Their order alternates, and frame 3 misses the second."""
    graph = source.graph
    left = 210 - PAN_STEP * graph.frame
    people = [
        Node("person", (x, 20, x + 30, 100), id=name) for name, x in (("a", left), ("b", left + PAN_STEP))
    ]
    if graph.frame == 3:
        return dataclasses.replace(graph, objects=(people[0],))
    graph = dataclasses.replace(
        graph, objects=tuple(people), relations=(Relation(0, "=near", 1, graph.frame / 8),)
    )
    return graph.keep([1, 0] if graph.frame % 2 else [0, 1])  # `keep` selects objects by index.


@pytest.fixture
def predict_panning_video(run_predict, monkeypatch):
    image = skimage.data.astronaut()[:160]
    frames = [image[:, index * PAN_STEP :][:, :300] for index in range(FRAME_COUNT)]
    write_video("pan.mkv", frames, [500, 1500, 2750, 3500, 4540, 9500])
    monkeypatch.setattr(conftest, "_build_graph", build_panning_frame_graph)
    return lambda directory: run_predict("pan.mkv", "--no-draw", "--out", directory)


def read_tracks(directory):
    with Path(directory, "tracks.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_predict_keeps_track_ids_through_pan_and_missed_detection(predict_panning_video):
    assert "Tracks: out/tracks.csv" in predict_panning_video("out").stderr
    graphs = list(read_graphs("out/graphs.jsonl"))
    assert [graph.timestamp for graph in graphs] == [0, 1, 2.25, 3, 4.04, 9]
    assert {(node.id, node.track_id) for graph in graphs for node in graph.objects} == {("a", 1), ("b", 2)}
    assert graphs[1].format_labels() == ["person #2", "person #1"]
    relation = [str(Path("pan.mkv").resolve()), "person", "1", "'=near", "person", "2"]
    assert read_tracks("out") == [
        [
            *("video", "subject", "subject_track_id", "predicate", "object", "object_track_id"),
            *("start_time", "end_time", "start_frame", "end_frame", "frame_count", "mean_score"),
        ],
        [*relation, "0.0", "2.25", "0", "2", "3", "0.125"],
        [*relation, "4.04", "9.0", "4", "5", "2", "0.5625"],
    ]


def test_predict_resumes_with_same_track_ids(predict_panning_video, predictor):
    predict_panning_video("uninterrupted")
    for frame_count in (1, 2):
        predictor.interrupt_after = predictor.prediction_count + frame_count
        assert predict_panning_video("resumed").status == 130
    predictor.interrupt_after = None
    predict_panning_video("resumed")
    assert predictor.prediction_count == 2 * FRAME_COUNT
    for name in ("graphs.jsonl", "tracks.csv"):
        assert Path("resumed", name).read_bytes() == Path("uninterrupted", name).read_bytes()

    lines = Path("resumed/graphs.jsonl").read_text().splitlines(keepends=True)
    Path("resumed/graphs.jsonl").write_text("".join(lines[index] for index in (0, 2, 3, 4)))
    predict_panning_video("resumed")
    assert sorted(Path("resumed/graphs.jsonl").read_text().splitlines(keepends=True)) == sorted(lines)
    assert read_tracks("resumed") == read_tracks("uninterrupted")


def test_predict_preserves_unrelated_tracks_file(predict_panning_video):
    Path("out").mkdir()
    Path("out/tracks.csv").write_text("title,artist\n")
    assert "tracks.csv has other columns" in predict_panning_video("out").stderr
    assert Path("out/tracks.csv").read_text() == "title,artist\n"


def test_predict_removes_tracks_of_deleted_video(predict_panning_video, run_predict, monkeypatch):
    predict_panning_video("out")
    assert Path("out/tracks.csv").exists()
    monkeypatch.setattr(conftest, "_build_graph", lambda path, *_: SceneGraph(str(path), 32, 24))
    Path("pan.mkv").unlink()
    run_predict("images", "--no-draw", "--out", "out")
    assert not Path("out/tracks.csv").exists()


def test_predict_lists_intervals_of_given_track_ids(run_predict):
    nodes = Node("man", (0, 0, 9, 9), track_id="007"), Node("cup", (5, 5, 9, 9), track_id=0)
    graph = SceneGraph(None, 32, 24, nodes, (Relation(0, "holding", 1, 0.5),))
    write_graphs("boxes.jsonl", [dataclasses.replace(graph, frame=frame) for frame in (20, 0, 10)])
    run_predict("boxes.jsonl", "--given-objects", "--no-draw", "--out", ".")
    assert read_tracks(".")[1:] == [
        ["boxes.jsonl", "man", "'007", "holding", "cup", "0", "", "", "0", "20", "3", "0.5"]
    ]


def test_predict_reports_missing_tracker_before_writing(predict_panning_video, monkeypatch):
    monkeypatch.setitem(sys.modules, "trackers", None)
    status, _, stderr = predict_panning_video("out")
    assert (status, "'trackers>=" in stderr, Path("out").exists()) == (2, True, False)


def test_assign_track_ids_separates_classes_and_ends_lost_tracks():
    tracker, thumbnail = ObjectTracker(fps=1), build_thumbnail(Image.new("RGB", (64, 48)))

    def get_track_ids(*names):
        graph = SceneGraph(None, 64, 48, tuple(Node(name, (5, 5, 20, 20), 0.01) for name in names))
        return [node.track_id for node in tracker.assign_track_ids(graph, thumbnail).objects]

    assert get_track_ids("cup") == [1]
    assert get_track_ids("bowl") == [2]
    assert [get_track_ids() for _ in range(3)] == [[]] * 3
    assert get_track_ids("cup", "bowl") == [3, 2]  # The cup was missed four times, and the bowl three.


@pytest.mark.parametrize("seed", range(3))
def test_assign_track_ids_is_unique_in_each_frame_of_noise(seed):
    rng, tracker = np.random.default_rng(seed), ObjectTracker(fps=2)
    names_by_track_id = {}
    for _ in range(8):
        corners = np.sort(rng.integers(0, 6, (rng.integers(8), 2, 2)) * 10, axis=1)  # Some have no area.
        nodes = tuple(
            Node(str(rng.choice(["a", "b"])), tuple(box)) for box in corners.reshape(-1, 4).tolist()
        )
        image = Image.fromarray(rng.integers(0, 256, (rng.integers(1, 50), 50, 3), np.uint8))
        graph = tracker.assign_track_ids(SceneGraph(None, 50, 50, nodes), build_thumbnail(image))
        assert tuple(dataclasses.replace(node, track_id=None) for node in graph.objects) == nodes
        assert len({node.track_id for node in graph.objects}) == len(nodes)
        assert all(
            names_by_track_id.setdefault(node.track_id, node.name) == node.name for node in graph.objects
        )
    assert sorted(names_by_track_id) == list(range(1, len(names_by_track_id) + 1))


@pytest.mark.slow
def test_predict_tracks_two_people_through_pan_over_real_image(real_data, tmp_path):
    image = np.asarray(Image.open(real_data / "vcoco/images/COCO_val2014_000000214753.jpg"))
    offsets = range(0, 192, 24)
    write_video(tmp_path / "pan.mkv", [image[:, x : x + 448] for x in offsets], range(0, 8000, 1000))
    assert main(["predict", str(tmp_path / "pan.mkv"), "--no-draw", "--out", str(tmp_path)]) == 0
    track_ids = []
    for graph in read_graphs(tmp_path / "graphs.jsonl"):
        people = sorted((node for node in graph.objects if node.name == "person"), key=lambda node: node.box)
        track_ids.append([node.track_id for node in people])
    assert len(set(track_ids[0])) == 2
    assert track_ids == [track_ids[0]] * len(offsets)
