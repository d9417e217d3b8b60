"""`ovsgg predict` with a fake predictor: outputs, resumption and overwrite protection."""

import io
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import filelock
import pytest
from PIL import Image

from ovsgg_jax import Node, SceneGraph
from ovsgg_jax.cli import main
from ovsgg_jax.graphs import read_graphs, write_graphs

ARGUMENTS = ("images", "--out", "out")
GRAPHS_FILE = Path("out/graphs.jsonl")


def read_red_values(file=GRAPHS_FILE):
    """Returns the red value of each image, which `FakePredictor` stores as the first score."""
    return [graph.objects[0].score for graph in read_graphs(file)]


def read_files(directory="out"):
    files = Path(directory).rglob("[!.]*")
    return {path: path.read_bytes() for path in files if path.is_file()}


def list_drawings():
    return sorted(Path("out/drawings").iterdir())


def save_image(path, red):
    Image.new("RGB", (40, 30), (red, 0, 0)).save(path)


def assert_rejected(result, *expected_phrases):
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert all(phrase in result.stderr for phrase in expected_phrases), result.stderr


def test_predict_prints_and_draws_single_image(run_predict):
    status, stdout, stderr = run_predict("images/1.png", "--out", "out")
    (drawing,) = list_drawings()
    assert (status, read_red_values()) == (0, [1])
    assert "cup - on - table (0.500)" in stdout
    assert str(drawing) in stderr
    assert Image.open(drawing).getpixel((800, 20)) == pytest.approx((1, 0, 0), abs=2)
    assert not Path("out/graphs.html").exists()


def test_predict_escapes_names_outside_terminal_encoding(run_predict, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(buffer := io.BytesIO(), "ascii"))
    assert run_predict("images/1.png", "--objects", "café").status == 0
    assert rb"caf\xe9 - on - table" in buffer.getvalue()


def test_predict_accepts_sample_image(run_predict):
    assert run_predict("--sample").status == 0
    assert [graph.width for graph in read_graphs("graphs/1/graphs.jsonl")] == [600]


def test_predict_processes_each_image_once_and_writes_gallery(run_predict):
    Path("images/été 2").mkdir()
    save_image("images/été 2/0.PNG", 7)
    save_image("images/.hidden.png", 8)
    Path("images/été 2/loop").symlink_to("..")
    Path("images/clip.mov").touch()
    status, _, stderr = run_predict("images/1.png", *ARGUMENTS)
    assert (status, read_red_values(), len(list_drawings())) == (0, [1, 0, 2, 7], 4)
    assert "clip.mov" in stderr
    assert Path("out/graphs.html").read_text(encoding="utf-8").count("<img") == 4


@pytest.mark.usefixtures("fake_drawing")
def test_predict_reports_unreadable_images_and_retries_them(run_predict, predictor, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    Path("images/1.png").write_text("not an image")
    Path("images/phone\x1b.HEIC").touch()
    Path("images/dangling.jpg").symlink_to("missing")
    status, _, stderr = run_predict(*ARGUMENTS)
    assert (status, read_red_values()) == (1, [0, 2])
    for message in ("1.png: not an image", r"phone\x1b.HEIC", "dangling.jpg", "skipped 3"):
        assert message in stderr
    save_image("images/1.png", 1)
    run_predict(*ARGUMENTS)
    assert (read_red_values(), predictor.prediction_count) == ([0, 2, 1], 3)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
@pytest.mark.usefixtures("fake_drawing")
def test_predict_skips_non_utf8_file_name(run_predict):
    save_image(os.fsdecode(b"images/caf\xe9.png"), 9)
    status, _, stderr = run_predict(*ARGUMENTS)
    assert (status, read_red_values()) == (1, [0, 1, 2])
    assert "not UTF-8" in stderr


def test_predict_resumed_run_equals_uninterrupted_run(run_predict, predictor):
    run_predict(*ARGUMENTS)
    expected_files = read_files()
    shutil.rmtree("out")
    predictor.prediction_count, predictor.interrupt_after = 0, 2
    assert (run_predict(*ARGUMENTS).status, read_red_values()) == (130, [0, 1])
    predictor.interrupt_after = None
    assert (run_predict(*ARGUMENTS).status, predictor.prediction_count) == (0, 3)
    assert read_files() == expected_files


@pytest.mark.parametrize("truncated_bytes", [1, 2, 150])
def test_predict_resumes_after_truncated_line(run_predict, truncated_bytes):
    run_predict(*ARGUMENTS)
    expected_files = read_files()
    GRAPHS_FILE.write_bytes(expected_files[GRAPHS_FILE][:-truncated_bytes])
    for drawing in list_drawings()[1:]:
        drawing.unlink()
    assert run_predict(*ARGUMENTS).status == 0
    assert read_files() == expected_files


@pytest.mark.usefixtures("fake_drawing")
def test_predict_adds_new_images_and_replaces_changed_ones(run_predict, predictor):
    run_predict(*ARGUMENTS)
    save_image("images/0.png", 50)
    save_image("images/9.png", 9)
    assert "Replacing 1 graph" in run_predict(*ARGUMENTS).stderr
    assert (read_red_values(), predictor.prediction_count, len(list_drawings())) == ([1, 2, 50, 9], 5, 4)


def test_predict_retains_results_of_unavailable_images(run_predict, predictor):
    write_graphs("list.jsonl", [SceneGraph("images/1.png", 32, 24)])
    run_predict("list.jsonl", "--out", "out")
    Path("images").rename("unmounted")
    assert (run_predict("list.jsonl", "--out", "out").status, read_red_values()) == (1, [1])
    Path("unmounted").rename("images")
    assert run_predict("list.jsonl", "--out", "out").status == 0
    assert (read_red_values(), predictor.prediction_count) == ([1], 1)


def test_predict_adds_drawings_to_existing_results(run_predict, predictor):
    run_predict(*ARGUMENTS, "--no-draw")
    assert not Path("out/drawings").exists()
    run_predict(*ARGUMENTS)
    assert (len(list_drawings()), predictor.prediction_count) == (3, 3)


@pytest.mark.usefixtures("fake_drawing")
def test_predict_ignores_own_drawings_in_input_directory(run_predict, predictor):
    run_predict("images", "--out", "images")
    Path("images").rename("moved")
    run_predict("moved", "--out", "moved")
    assert (read_red_values("moved/graphs.jsonl"), predictor.prediction_count) == ([0, 1, 2], 3)


@pytest.mark.parametrize(
    "option",
    [
        *("objects=dog", "predicates=under", "top-k=3", "min-score=0", "predicates-per-pair=2"),
        *("dtype=bfloat16", "protocol=published", "fps=2", "distinct", "model=second"),
    ],
)
def test_predict_rejects_changed_settings(run_predict, predictor, option):
    run_predict(*ARGUMENTS, "--no-draw")
    expected_files = read_files()
    if option == "model=second":
        predictor.fingerprint = "second"
    assert_rejected(run_predict(*ARGUMENTS, f"--{option}"), option.partition("=")[0], "--out")
    assert read_files() == expected_files


@pytest.mark.usefixtures("fake_drawing")
def test_predict_reuses_directory_after_graphs_are_deleted(run_predict):
    run_predict(*ARGUMENTS)
    GRAPHS_FILE.unlink()
    assert run_predict(*ARGUMENTS, "--objects", "dog").status == 0
    assert [graph.objects[0].name for graph in read_graphs(GRAPHS_FILE)] == ["dog"] * 3
    assert "cup" not in Path("out/graphs.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["graphs.jsonl", "graphs.html", "graphs.settings.json"])
def test_predict_preserves_unrelated_files(run_predict, name):
    Path("out").mkdir()
    Path("out", name).write_text("unrelated")
    assert_rejected(run_predict(*ARGUMENTS), name, "--out")
    assert read_files() == {Path("out", name): b"unrelated"}


def test_predict_preserves_unrelated_lines(run_predict):
    run_predict(*ARGUMENTS, "--no-draw")
    run_predict("images", "--out", "dogs", "--objects", "dog", "--no-draw")
    for unrelated_content in (b'{"width": 9, "height": 9}', Path("dogs/graphs.jsonl").read_bytes()):
        GRAPHS_FILE.write_bytes(unrelated_content)
        assert_rejected(run_predict(*ARGUMENTS), "line 1", "--out")
        assert GRAPHS_FILE.read_bytes() == unrelated_content


def test_predict_rejects_output_file_as_input(run_predict):
    run_predict(*ARGUMENTS, "--no-draw")
    expected_files = read_files()
    Path("link.jsonl").symlink_to(GRAPHS_FILE)
    assert_rejected(run_predict("link.jsonl", "--out", "out"), "is an input")
    assert read_files() == expected_files


@pytest.mark.usefixtures("fake_drawing")
def test_predict_avoids_locked_directory(run_predict):
    run_predict("images/0.png")
    with filelock.FileLock("graphs/1/.graphs.lock"):
        assert_rejected(run_predict("images", "--out", "graphs/1"), "another run")
        assert "graphs/2" in run_predict("images/0.png").stderr


@pytest.mark.usefixtures("fake_drawing")
def test_predict_assigns_one_default_directory_per_command(run_predict, predictor):
    Path("bad.png").touch()
    assert run_predict("bad.png").status == 1  # Its output directory remains unused.
    commands = [["images/0.png"], ["images/0.png", "--objects", "dog"], ["images/1.png"]]
    for number, command in [*enumerate(commands, start=1)] * 2:
        status, stdout, stderr = run_predict(*command)
        assert (status, f"graphs/{number}/graphs.jsonl" in stderr, " - on - " in stdout) == (0, True, True)
    assert predictor.prediction_count == 3


def test_predict_given_objects_needs_no_images_and_detects_edits(run_predict, predictor):
    graph = SceneGraph("absent.jpg", 20, 20, (Node("cup", (1, 1, 5, 5), 1),))
    graphs = [graph, graph, replace(graph, image=None)]
    write_graphs("boxes.jsonl", graphs)
    command = ("boxes.jsonl", "--given-objects", "--out", "out")
    assert (run_predict(*command).status, read_red_values(), len(list_drawings())) == (0, [1, 1, 1], 3)
    write_graphs("boxes.jsonl", [*graphs[:2], replace(graph, objects=(Node("cup", (2, 2, 5, 5), 2),))])
    assert (run_predict(*command).status, read_red_values(), predictor.prediction_count) == (0, [1, 1, 2], 4)
    # The message names the setting `given`, which --given-objects set in the previous run.
    assert_rejected(run_predict("boxes.jsonl", "--out", "out"), "given was objects")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--sample"),
        (["absent.jpg"], "no such file"),
        (["empty"], "contains no images"),
        (["images", "--objects", " , "], "No names"),
        (["images", "--given-objects"], "needs graph files"),
        (["images", "--fps", "0"], "fps must be"),
        (["images", "--out", "images/0.png"], "is a file"),
        (["inverted.jsonl"], "inverted"),
    ],
)
def test_predict_rejects_invalid_arguments_without_output(run_predict, arguments, message):
    Path("empty").mkdir()
    write_graphs("inverted.jsonl", [SceneGraph(None, 9, 9, (Node("cup", (5, 5, 1, 1)),))])
    assert_rejected(run_predict(*arguments), message)
    assert not Path("graphs").exists()


def test_predict_uses_test_split_of_prepared_dataset(run_predict):
    write_graphs("test.jsonl", [SceneGraph(f"images/{red}.png", 32, 24) for red in (2, 1)])
    assert main(["prepare", "graphs", "test.jsonl", "--out", "prepared"]) == 0
    shutil.rmtree("images")
    assert run_predict("prepared", "--out", "out").status == 0
    assert [graph.objects[0].score for graph in read_graphs("out/graphs.jsonl")] == [2, 1]
