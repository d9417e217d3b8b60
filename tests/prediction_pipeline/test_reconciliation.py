"""`ovsgg predict`, run again after its inputs were deleted, renamed, moved or unmounted."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ovsgg_jax import SceneGraph
from ovsgg_jax.graphs import read_graphs, write_graphs

pytestmark = pytest.mark.usefixtures("fake_drawing")

ARGUMENTS = ("images", "--out", "out")


def read_results(directory="out"):
    """Returns each graph's image, relative to the working directory, with its red value."""
    graphs = list(read_graphs(Path(directory, "graphs.jsonl")))
    assert len(list(Path(directory, "drawings").iterdir())) == len(graphs)
    assert Path(directory, "graphs.html").read_text(encoding="utf-8").count("<img") == len(graphs)
    return sorted((os.path.relpath(graph.image), graph.objects[0].score) for graph in graphs)


def list_expected_results(directory="images"):
    return [(f"{directory}/{red}.png", red) for red in range(3)]


def save_image(path, red):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (32, 24), (red, 0, 0)).save(path)


def copy_without_timestamps(source, destination):
    shutil.copytree(source, destination, copy_function=shutil.copy)


def move_without_timestamps(source, destination):
    copy_without_timestamps(source, destination)
    shutil.rmtree(source)


def convert_to_legacy_format(directory):
    """Removes the keys that release 0.1.0 did not store."""
    settings_file, graph_file = Path(directory, "graphs.settings.json"), Path(directory, "graphs.jsonl")
    record = json.loads(settings_file.read_text())
    settings_file.write_text(json.dumps({key: record[key] for key in ("settings", "inputs")}))
    lines = list(map(json.loads, graph_file.read_text().splitlines()))
    for line in lines:
        del line["content_hash"]
    graph_file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.mark.parametrize("inputs", [["images"], ["images/0.png", "images/2.png"]])
@pytest.mark.parametrize("is_legacy", [False, True])
def test_predict_removes_deleted_image(run_predict, predictor, inputs, is_legacy):
    run_predict(*ARGUMENTS)
    if is_legacy:
        convert_to_legacy_format("out")
    Path("images/1.png").unlink()
    result = run_predict(*inputs, "--out", "out")
    assert (result.status, read_results(), predictor.prediction_count) == (0, list_expected_results()[::2], 3)
    assert "Removed 1 graph whose input was deleted" in result.stderr


@pytest.mark.parametrize("delete", [lambda: shutil.rmtree("images/day"), Path("images/day/7.png").unlink])
def test_predict_removes_deleted_or_emptied_subdirectory(run_predict, delete):
    save_image("images/day/7.png", 7)
    run_predict(*ARGUMENTS)
    delete()
    run_predict(*ARGUMENTS)
    assert read_results() == list_expected_results()


def test_predict_follows_renamed_and_swapped_images(run_predict, predictor):
    run_predict(*ARGUMENTS)
    for source, destination in (("0", "x"), ("1", "0"), ("2", "1")):
        Path(f"images/{source}.png").rename(f"images/{destination}.png")
    run_predict(*ARGUMENTS)
    assert read_results() == [("images/0.png", 1), ("images/1.png", 2), ("images/x.png", 0)]


@pytest.mark.parametrize("move", [shutil.move, move_without_timestamps])
def test_predict_follows_moved_image_directory(run_predict, predictor, move):
    run_predict(*ARGUMENTS)
    move("images", "renamed")
    result = run_predict("renamed", "--out", "out")
    assert (result.status, read_results(), predictor.prediction_count) == (
        0,
        list_expected_results("renamed"),
        3,
    )


@pytest.mark.parametrize("source", ["images", "list.jsonl"])
@pytest.mark.parametrize(
    ("move", "is_legacy"),
    [
        *((move, False) for move in (shutil.move, move_without_timestamps, copy_without_timestamps)),
        *((move, True) for move in (shutil.move, copy_without_timestamps)),
    ],
)
def test_predict_results_move_with_their_images(run_predict, predictor, monkeypatch, source, move, is_legacy):
    Path("old").mkdir()
    shutil.move("images", "old")
    write_graphs(
        "old/list.jsonl", [SceneGraph(image, 32, 24) for image, _ in list_expected_results("old/images")]
    )
    run_predict(f"old/{source}", "--out", "old/out")
    if is_legacy:
        convert_to_legacy_format("old/out")
    move("old", "new")
    monkeypatch.chdir("new")
    expected_count = 6 if is_legacy and source == "list.jsonl" else 3
    for _ in range(2):
        result = run_predict(source, "--out", "out")
        assert (result.status, read_results(), predictor.prediction_count) == (
            0,
            list_expected_results(),
            expected_count,
        )


def test_predict_without_out_resumes_after_move(run_predict, predictor, monkeypatch):
    run_predict("images")
    Path("new").mkdir()
    for name in ("images", "graphs"):
        shutil.move(name, "new")
    monkeypatch.chdir("new")
    for _ in range(2):
        run_predict("images")
        assert (read_results("graphs/1"), predictor.prediction_count) == (list_expected_results(), 3)


def test_predict_accumulates_inputs_even_with_equal_content(run_predict):
    run_predict(*ARGUMENTS)
    shutil.copytree("images", "second")
    run_predict("second", "--out", "out")
    assert read_results() == list_expected_results() + list_expected_results("second")


@pytest.mark.parametrize("scenario", ["input", "link", "empty mount point", "removed mount point"])
def test_predict_retains_results_of_unmounted_drive(run_predict, predictor, monkeypatch, scenario):
    drive = Path("drive" if scenario in ("input", "link") else "images/drive").resolve()
    save_image(drive / "0.png", 7)
    if scenario == "link":
        Path("images/link").symlink_to(drive)
    if scenario == "removed mount point":
        monkeypatch.setattr(os.path, "ismount", lambda path: Path(path) == drive and drive.exists())
    command = [str(drive), *ARGUMENTS] if scenario == "input" else ARGUMENTS
    run_predict(*command)
    expected = read_results()
    drive.rename("unmounted")
    if scenario == "empty mount point":
        drive.mkdir()
    for _ in range(2):
        assert "Keeping 1 graph whose input may be on an unmounted drive" in run_predict(*ARGUMENTS).stderr
    assert (len(expected), read_results()) == (4, expected)
    Path("unmounted").replace(drive)
    assert (run_predict(*command).status, read_results(), predictor.prediction_count) == (0, expected, 4)


def test_predict_distinguishes_new_image_of_same_name_from_moved_image(run_predict):
    run_predict(*ARGUMENTS)
    shutil.move("images", "unmounted")
    save_image("card/0.png", 9)
    run_predict("card", "--out", "out")
    assert read_results() == [("card/0.png", 9), *list_expected_results()]


def test_predict_rejects_other_graph_file_of_same_name(run_predict):
    for directory, red in (("first", 0), ("second", 1)):
        write_graphs(f"{directory}/list.jsonl", [SceneGraph(f"images/{red}.png", 32, 24)])
    run_predict("first/list.jsonl", "--out", "out")
    shutil.rmtree("first")
    result = run_predict("second/list.jsonl", "--out", "out")
    assert (result.status, "graph files changed" in result.stderr) == (2, True)


@pytest.mark.parametrize("move", [shutil.move, move_without_timestamps, copy_without_timestamps])
def test_predict_follows_changes_inside_moved_directory(run_predict, predictor, monkeypatch, move):
    save_image("images/day/7.png", 7)
    Path("old").mkdir()
    shutil.move("images", "old")
    run_predict("old/images", "--out", "old/out")
    move("old", "new")
    monkeypatch.chdir("new")
    shutil.rmtree("images/day")
    Path("images/1.png").rename("images/x.png")
    save_image("images/2.png", 9)
    run_predict(*ARGUMENTS)
    expected = [("images/0.png", 0), ("images/2.png", 9), ("images/x.png", 1)]
    assert (read_results(), predictor.prediction_count) == (expected, 5)


def test_predict_removes_image_deleted_from_renamed_directory(run_predict):
    run_predict(*ARGUMENTS)
    Path("images").rename("renamed")
    Path("renamed/1.png").unlink()
    run_predict("renamed", "--out", "out")
    assert read_results() == list_expected_results("renamed")[::2]


def test_predict_retains_unmounted_drive_after_partial_copy(run_predict):
    run_predict(*ARGUMENTS)
    shutil.copytree("images", "selection", ignore=shutil.ignore_patterns("1.png"))
    Path("images").rename("unmounted")
    run_predict("selection", "--out", "out")
    assert read_results() == [("images/1.png", 1), *list_expected_results("selection")[::2]]


def test_predict_retains_results_if_other_drive_has_path_of_previous_input(run_predict):
    run_predict(*ARGUMENTS)
    Path("images").rename("unmounted")
    save_image("images/9.png", 9)
    save_image("other/7.png", 7)
    run_predict("other", "--out", "out")
    assert read_results() == [*list_expected_results(), ("other/7.png", 7)]


def test_predict_retains_legacy_results_of_empty_mount_point(run_predict):
    save_image("images/drive/7.png", 7)
    run_predict(*ARGUMENTS)
    convert_to_legacy_format("out")
    Path("images/drive").rename("unmounted")
    Path("images/drive").mkdir()
    for _ in range(2):
        run_predict(*ARGUMENTS)
        assert read_results() == [*list_expected_results(), ("images/drive/7.png", 7)]


def test_predict_retains_dangling_link_in_renamed_directory(run_predict):
    save_image("drive/7.png", 7)
    Path("images/7.png").symlink_to(Path("drive/7.png").resolve())
    run_predict(*ARGUMENTS)
    Path("drive").rename("unmounted")
    Path("images").rename("renamed")
    run_predict("renamed", "--out", "out")
    assert read_results() == [("images/7.png", 7), *list_expected_results("renamed")]
