"""`ovsgg predict` on videos, with a fake predictor."""

import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.graphs import read_graphs

av = pytest.importorskip("av")
VIDEO_PATH = "10:30 clip.MOV"
PREDICT_ARGUMENTS = (VIDEO_PATH, "--out", "out", "--fps", "2")


@pytest.fixture(autouse=True)
def video_file(run_predict):
    write_video(VIDEO_PATH)


def write_video(path, rotation=0):
    """Writes 20 frames at 10 fps. The red value of the left half is 10 times the frame index."""
    with av.open(str(Path(path).absolute()), "w", format="mov") as file:
        stream = file.add_stream("png", rate=10, width=64, height=32, pix_fmt="rgb24")
        stream.set_display_rotation(rotation)
        for frame_index in range(20):
            pixels = np.zeros((32, 64, 3), np.uint8)
            pixels[:, :32, 0] = 10 * frame_index
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())


def read_frame_results(directory="out"):
    return [(graph.frame, graph.objects[0].score) for graph in read_graphs(f"{directory}/graphs.jsonl")]


def test_predict_samples_frames_by_time_and_resumes(run_predict, predictor):
    predictor.interrupt_after = 2
    assert run_predict(*PREDICT_ARGUMENTS, "--no-draw").status == 130
    predictor.interrupt_after = None
    assert run_predict(*PREDICT_ARGUMENTS).status == 0
    assert (read_frame_results(), predictor.prediction_count) == ([(0, 0), (5, 50), (10, 100), (15, 150)], 4)
    red_values = [Image.open(path).getpixel((380, 150))[0] for path in sorted(Path("out/drawings").iterdir())]
    assert red_values == pytest.approx([0, 50, 100, 150], abs=3)


def test_predict_high_fps_samples_every_frame_once(run_predict):
    run_predict(*PREDICT_ARGUMENTS, "--fps", "1000", "--no-draw")
    assert [frame for frame, _ in read_frame_results()] == list(range(20))


def test_predict_applies_video_rotation(run_predict):
    write_video(VIDEO_PATH, rotation=-90)  # A clockwise rotation moves the left half to the top.
    run_predict(*PREDICT_ARGUMENTS, "--no-draw")
    *_, last_graph = read_graphs("out/graphs.jsonl")
    image = load_graph_image(last_graph)
    assert (last_graph.width, last_graph.height) == image.size == (32, 64)
    assert (image.getpixel((31, 0))[0], image.getpixel((0, 63))[0]) == (150, 0)


def test_predict_reads_frames_of_graph_file_in_any_order(run_predict):
    run_predict(*PREDICT_ARGUMENTS, "--no-draw")
    lines = Path("out/graphs.jsonl").read_text().splitlines()
    Path("tracks.jsonl").write_text("\n".join(lines[index] for index in (1, 1, 3, 2)))
    assert run_predict("tracks.jsonl", "--out", "second_output", "--no-draw").status == 0
    assert read_frame_results("second_output") == [(5, 50), (5, 50), (15, 150), (10, 100)]


def test_predict_skips_corrupt_video(run_predict):
    Path("bad.mp4").write_text("not a video")
    status, _, stderr = run_predict("bad.mp4", *PREDICT_ARGUMENTS, "--no-draw")
    assert (status, len(read_frame_results())) == (1, 4)
    assert "bad.mp4: not a readable video" in stderr


def test_predict_reports_missing_pyav(run_predict, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    status, _, stderr = run_predict(*PREDICT_ARGUMENTS)
    assert (status, stderr.count("\n")) == (2, 1)
    assert "pip install 'av>=" in stderr
