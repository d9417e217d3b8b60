"""`ovsgg predict --given-objects` with the packaged layout scorer, on graph files and name lists.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import functools
import json
from pathlib import Path

import pytest

import ovsgg_jax
from ovsgg_jax import InputError
from ovsgg_jax.graphs import read_graphs
from tests.cli.runner import run_cli

CASES_DIRECTORY = Path(__file__).parents[1] / "cases/inputs"
RECORD = json.loads((CASES_DIRECTORY / "one-invalid-box/graphs.jsonl").read_text().splitlines()[0])
PERSON, HORSE = RECORD["objects"]


@pytest.fixture(scope="module")
def load_cached_predictor():
    """`ovsgg_jax.load`, memoized so that the tests share one predictor and its compiled functions."""
    return functools.cache(ovsgg_jax.load)


@pytest.fixture
def run_predict_given_objects(load_cached_predictor, tmp_path, monkeypatch, capsys):
    """Runs the command on a file, or on a list of records."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ovsgg_jax, "load", load_cached_predictor)

    def run_on_source(source, *options):
        if isinstance(source, list):
            Path("in.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in source))
            source = "in.jsonl"
        command = ["predict", str(source), "--model=layout", "--given-objects", "--no-draw", "--out=out"]
        return run_cli(capsys, *command, *options)

    return run_on_source


def read_results():
    return list(read_graphs("out/graphs.jsonl"))


@pytest.mark.parametrize("output_options", [["--out=graphs/1"], []], ids=["explicit", "default"])
def test_predict_names_layout_model_for_its_stored_results(
    load_cached_predictor, output_options, tmp_path, monkeypatch, capsys
):
    """Release 0.1.0 used the layout scorer by default. Without an image, no image encoder is loaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ovsgg_jax, "load", load_cached_predictor)
    objects = [{"name": "person", "box": [25, 4, 38, 33]}, {"name": "horse", "box": [12, 17, 54, 46]}]
    Path("in.jsonl").write_text(json.dumps({"width": 64, "height": 48, "objects": objects}))
    command = "predict", "in.jsonl", "--given-objects", "--no-draw", *output_options
    assert run_cli(capsys, *command, "--model=layout").status == 0
    stored_files = {path: path.read_bytes() for path in Path("graphs/1").glob("graphs.*")}
    settings = json.loads(stored_files[Path("graphs/1/graphs.settings.json")])["settings"]
    assert settings["model"] == "cd891769"  # as release 0.1.0 stored it

    result = run_cli(capsys, *command)
    assert result.status == (2 if output_options else 0)
    assert "graphs/1 contains results of --model layout" in result.stderr
    assert "pass --model layout" in result.stderr
    assert {path: path.read_bytes() for path in stored_files} == stored_files
    assert "kept 1 from earlier runs" in run_cli(capsys, *command, "--model=layout").stderr


def test_predict_preserves_input_scores_and_identifiers(run_predict_given_objects):
    assert run_predict_given_objects(CASES_DIRECTORY / "user-detections/graphs.jsonl").status == 0
    (graph,) = read_results()
    assert [(node.score, node.id, node.track_id) for node in graph.objects] == [
        (0.9, "p7", 4),
        (0.02, "h1", None),
    ]
    assert graph.relations


def test_predict_reports_invalid_line_and_predicts_others(run_predict_given_objects):
    result = run_predict_given_objects(CASES_DIRECTORY / "one-invalid-box/graphs.jsonl")
    assert (result.status, [Path(graph.image).name for graph in read_results()]) == (1, ["a.jpg", "c.jpg"])
    assert "one-invalid-box/graphs.jsonl, line 2: objects[0].box" in result.stderr


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"objects": [PERSON | {"box": [0.1, 0.1, 0.5, 0.5]}, HORSE]}, "fractions"),
        ({"objects": None, "relations": None, "objcts": [PERSON, HORSE]}, "objcts"),
        ({"objects": None, "relations": None, "boxes_1024": [[1, 2, 3, 4]]}, "another format"),
        ({"objects": [PERSON | {"name": "人"}, HORSE], "image": None}, "the model requires English"),
        ({"objects": [PERSON] * 501}, "limit is 500"),
    ],
)
def test_predict_skips_invalid_record(run_predict_given_objects, fields, message):
    result = run_predict_given_objects([RECORD | fields, RECORD])
    assert (result.status, len(read_results())) == (1, 1)
    assert "in.jsonl, line 1: " in result.stderr
    assert message in result.stderr


def test_predict_rejects_file_of_another_format(run_predict_given_objects, real_data):
    result = run_predict_given_objects(real_data / "spatial_robot/annotated_data/group_0/000000.json")
    assert (result.status, "another format" in result.stderr, Path("out").exists()) == (2, True, False)


def test_predict_drops_and_counts_box_outside_image(run_predict_given_objects):
    result = run_predict_given_objects(
        [RECORD | {"objects": [PERSON, HORSE, PERSON | {"box": [700, 0, 800, 90]}]}]
    )
    assert (result.status, len(read_results()[0].objects)) == (0, 2)
    assert "Dropped 1 boxes outside their image" in result.stderr


def test_predict_accepts_every_valid_extreme_box(run_predict_given_objects):
    boxes = [[0, 0, 0, 0], [640, 480, 640, 480], [-6400, -6400, 6400, 6400], [5, 5, 5 + 1e-12, 400]]
    records = [RECORD | {"objects": [PERSON | {"box": box}, HORSE | {"box": box}]} for box in boxes]
    records.append(
        RECORD | {"width": 10**6, "height": 31, "objects": [PERSON, PERSON | {"box": [0, 0, 9, 0]}]}
    )
    assert (run_predict_given_objects(records).status, len(read_results())) == (0, 5)


def test_predict_escapes_control_characters(run_predict_given_objects):
    record = RECORD | {"image": "\x1b[2Ja.jpg", "objects": [PERSON | {"name": "\x1b[31mman"}, HORSE]}
    result = run_predict_given_objects([record, record | {"width": "\x1b[0m"}], "--min-score=1")
    assert "\x1b" not in result.stdout + result.stderr
    assert r"\x1b[31mman" in result.stdout


@pytest.mark.parametrize("option", ["--objects=人,马", "--predicates=riding,верхом"])
def test_predict_rejects_names_in_another_script(run_predict_given_objects, option):
    result = run_predict_given_objects([RECORD], option)
    assert (result.status, "the model requires English" in result.stderr) == (2, True)


def test_predictor_rejects_names_in_another_script():
    with pytest.raises(InputError, match="the model requires English"):
        ovsgg_jax.load("layout").predict_many([], ["café", "T恤"])


def test_predict_suggests_threshold_that_lists_top_relation(run_predict_given_objects):
    for _ in range(2):  # The second run prints the stored explanation.
        result = run_predict_given_objects([RECORD], "--min-score=1")
        assert "below the threshold 1. Try --min-score 0." in result.stderr
    suggestion = result.stderr.partition("Try --min-score ")[2].split()[0].rstrip(".")
    run_predict_given_objects([RECORD], f"--min-score={suggestion}", "--out=lower")
    (graph,) = read_graphs("lower/graphs.jsonl")
    # `triplet` returns a relation's three names.
    assert " - ".join(graph.triplet(graph.relations[0])) in result.stderr


def test_predict_summarizes_empty_graphs_of_long_run(run_predict_given_objects):
    single_object_record = RECORD | {"objects": [PERSON], "relations": []}
    result = run_predict_given_objects([single_object_record] * 6)
    assert "No relations in 6 graphs" in result.stderr
    assert Path("out/graphs.html").read_text().count("needs two distinct objects, and the input has 1") == 6


@pytest.mark.parametrize(
    "text", ["# my classes\nperson\nhorse\nhat\n", "0 person\n1 horse\n2 hat\n", "person . horse . hat ."]
)
def test_predict_reads_name_list_from_file_and_option(run_predict, text):
    Path("names.txt").write_text(text)
    for index, argument in enumerate(["names.txt", text]):
        assert run_predict("images/0.png", "--objects", argument, f"--out={index}", "--no-draw").status == 0
        record = json.loads(Path(f"{index}/graphs.settings.json").read_text())
        assert record["settings"]["objects"] == ["person", "horse", "hat"]


def test_predict_rejects_missing_name_file(run_predict):
    result = run_predict("images/0.png", "--objects", "classes")
    assert (result.status, "classes: no such file" in result.stderr) == (2, True)
