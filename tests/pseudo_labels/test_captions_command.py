"""`ovsgg captions` with a fake detector.

`--part K/N` labels one shard of the images, and `--leave-out` names test images that must not be labeled.
"""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ovsgg_jax.cli import main
from ovsgg_jax.graphs import Node, SceneGraph, read_graphs, read_names, write_graphs
from ovsgg_jax.pseudo_labels.held_out import MATCHED_BY_APPEARANCE, MATCHED_BY_ID, HeldOutImages
from tests.language.chat_server import run_chat_server

pytestmark = pytest.mark.usefixtures("detector", "spacy_model")

CAPTION = "A man in a hat rides a horse on a beach."
ARGUMENTS = ("all.csv", "images", "--out", "labels")
# A record of a grounded caption file, which already has the triplets and boxes of each caption.
GROUNDED_RECORD = {
    "image_id": 3,
    "relations": [[["man", "horse", "ride"], ["man", "hat", "wear"]], [], [["horse", "grass", "stand on"]]],
    "phrases": [["horse", "man"], [], ["horse", "grass"]],
    "boxes": [[[0, 0.5, 1, 1], [0.2, 0, 0.6, 0.7]], [], [[0, 0.5, 1, 0.9], [0, 0.8, 1, 1]]],
    "scores": [[0.8, 0.6], [], [0.7, 0.3]],
}


@pytest.fixture(autouse=True)
def caption_file(run_captions):
    Path("all.csv").write_text("".join(f"{number}.png,{CAPTION}\n" for number in range(6)))


def read_labels(directory="labels"):
    return list(read_graphs(Path(directory, "graphs.jsonl")))


def format_triplets(graph):
    # `triplet` returns a relation's three names.
    return [", ".join(graph.triplet(relation)) for relation in graph.relations]


def parse_counts(result):
    return {category: int(count) for count, category in re.findall(r"(?m)^ +(\d+) (.*)", result.stdout)}


def test_captions_builds_one_graph_per_image_for_prepare(run_captions):
    Path("c.csv").write_text(
        f"0.png,{CAPTION}\n0.png,A person sitting on top of a horse\n0.png,A man riding a horse"
    )
    assert run_captions("c.csv", "images", "--out", "labels").status == 0
    (graph,) = read_labels()
    assert (graph.image, graph.width, graph.height) == (str(Path("images/0.png").resolve()), 100, 50)
    assert set(graph.objects) == {
        Node("man", (20, 0, 60, 35), 0.6),
        Node("horse", (10, 20, 90, 50), 0.8),
        Node("hat", (30, 0, 50, 5), 0.25),
    }
    assert format_triplets(graph) == [
        "man, wearing, hat",
        "man, riding, horse",
        "man, sitting on top of, horse",
    ]
    assert len(graph.captions) == 3
    assert (
        Path("labels/predicates.csv").read_text() == "name,count\nwearing,1\nriding,1\nsitting on top of,1\n"
    )
    assert [file.name for file in Path("labels/samples").iterdir()] == ["label-1.jpg"]
    assert main(["prepare", "graphs", "labels/graphs.jsonl", "--out", "prepared"]) == 0
    assert run_captions("prepared", "--out", "second").status == 0
    assert read_labels("second")[0].relations == graph.relations


def test_captions_counts_and_skips_unusable_inputs(run_captions):
    Path("images/4.png").write_text("not an image")
    rows = [CAPTION, "", "A lovely day.", "A cat on a sofa", CAPTION, f"A man on a {'x' * 40}", CAPTION]
    Path("c.csv").write_text("".join(f"{number}.png,{row}\n" for number, row in enumerate(rows)))
    result = run_captions("c.csv", "images", "--out", "labels")
    assert result.status == 1
    assert [Path(graph.image).name for graph in read_labels()] == ["0.png"]
    assert parse_counts(result).items() >= {
        ("empty captions", 1),
        ("captions with no relation", 1),
        ("missing images", 1),
        ("unusable images", 1),
        ("triplets with a name that the detector cannot tokenize", 1),
        ("images with no relation in their captions", 3),
        ("images in which no triplet could be grounded", 1),
    }
    assert "6.png: no such image" in result.stderr
    assert "4.png: not an image" in result.stderr


def test_captions_reads_spreadsheet_export(run_captions):
    rows = "".join(f'"{number}.png";" {CAPTION.upper()}";\r\n;;\r\n' for number in range(6))
    Path("spreadsheet.csv").write_text(f"Horses;;\r\nFile name;Caption;\r\n{rows}", encoding="utf-8-sig")
    run_captions(*ARGUMENTS)
    run_captions("spreadsheet.csv", "images", "--out", "spreadsheet")
    expected, actual = (
        [(graph.image, graph.objects, graph.relations) for graph in read_labels(name)]
        for name in ("labels", "spreadsheet")
    )
    assert len(expected) == 6
    assert actual == expected


def test_captions_resumes_interrupted_run(run_captions, detector):
    run_captions("all.csv", "images", "--out", "uninterrupted")
    detector.image_count, detector.interrupt_after = 0, 4
    assert run_captions(*ARGUMENTS).status == 130
    assert not Path("labels/graphs.jsonl").exists()
    with Path("labels/parts/1-of-1/graphs.jsonl").open("a") as file:
        file.write('{"image": "trunc')
    detector.image_count, detector.interrupt_after = 0, None
    assert parse_counts(run_captions(*ARGUMENTS))["images already processed"] == 3
    assert detector.image_count == 3
    assert read_labels() == read_labels("uninterrupted")


def test_captions_recomputes_only_changed_inputs(run_captions, detector):
    run_captions(*ARGUMENTS)
    Path("all.csv").write_text(f"0.png,{CAPTION}\n1.png,A man feeding a horse\n2.png,{CAPTION}\n")
    Image.new("RGB", (200, 100)).save("images/2.png")
    run_captions(*ARGUMENTS)
    assert detector.image_count == 6 + 2
    assert [(graph.width, format_triplets(graph)[-1]) for graph in read_labels()] == [
        (100, "man, riding, horse"),
        (100, "man, feeding, horse"),
        (200, "man, riding, horse"),
    ]


def test_captions_merged_shards_equal_unsharded_run(run_captions, detector):
    run_captions("all.csv", "images", "--out", "unsharded")
    for number in (4, 1, 3):
        assert "is written when" in run_captions(*ARGUMENTS, "--part", f"{number}/4").stdout
    assert not Path("labels/graphs.jsonl").exists()
    run_captions(*ARGUMENTS, "--part", "2/4")
    assert detector.image_count == 6 + 6
    for name in ("graphs.jsonl", "objects.csv", "predicates.csv"):
        assert Path("labels", name).read_bytes() == Path("unsharded", name).read_bytes()


def test_captions_excludes_renamed_test_images(run_captions):
    Path("test").mkdir()
    Image.open("images/1.png").resize((160, 80)).save("test/copy.jpg", quality=60)
    shutil.move("images/2.png", "images/000000000042.png")
    Path("all.csv").write_text(Path("all.csv").read_text().replace("2.png", "000000000042.png"))
    names = ("test/copy.jpg", "test/COCO_val2014_000000000042.jpg")
    write_graphs("test.jsonl", [SceneGraph(name, 160, 80) for name in names])
    for part in ("1/2", "2/2"):
        run_captions(*ARGUMENTS, "--part", part)

    result = run_captions(*ARGUMENTS, "--leave-out", "test.jsonl", "--part", "1/2")
    assert parse_counts(result).items() >= {
        (f"test images, {match}", 1) for match in (MATCHED_BY_ID, MATCHED_BY_APPEARANCE)
    }
    assert not Path("labels/graphs.jsonl").exists(), "the merged labels included test images"
    run_captions(*ARGUMENTS, "--leave-out", "test.jsonl", "--part", "2/2")
    assert [Path(graph.image).stem for graph in read_labels()] == ["0", "3", "4", "5"]

    Path("test/copy.jpg").unlink()
    assert "its copies cannot be found" in run_captions(*ARGUMENTS, "--leave-out", "test.jsonl").stderr


@pytest.mark.parametrize(
    ("directory", "options"), [("prepared", ["--leave-out=prepared"]), ("data/vg150", [])]
)
def test_captions_excludes_validation_and_test_splits_of_prepared_dataset(run_captions, directory, options):
    for number, split in enumerate(("train", "validation", "test")):
        write_graphs(f"{split}.jsonl", [SceneGraph(f"images/{number}.png", 100, 50)])
    main(["prepare", "graphs", "train.jsonl", "validation.jsonl", "test.jsonl", "--out", directory])
    run_captions(*ARGUMENTS, *options)
    assert [Path(graph.image).stem for graph in read_labels()] == ["0", "3", "4", "5"]


def test_held_out_images_match_real_copies(real_data):
    """The VRD dataset renames the COCO images that it contains. Its metadata has their COCO ids."""
    images = sorted(map(str, real_data.glob("coco_captions/*/*.jpg")))
    sources = json.loads((real_data / "vrd/image_sources.json").read_text())
    vrd_coco_ids = {
        sources[Path(graph.image).name].get("coco_id")
        for graph in read_graphs(real_data / "vrd/graphs_test.jsonl")
    }
    held_out = HeldOutImages([str(real_data / name / "graphs_test.jsonl") for name in ("vrd", "vcoco")])
    coco_ids = [int(Path(image).stem) for image in images]
    matches = dict(zip(coco_ids, held_out.match_images(images), strict=True))
    assert list(matches.values()).count(MATCHED_BY_ID) == 24
    similar_ids = {coco_id for coco_id, match in matches.items() if match == MATCHED_BY_APPEARANCE}
    assert similar_ids == vrd_coco_ids & set(coco_ids)


def test_captions_grounded_file_needs_no_detector(run_captions, detector):
    Path("grounded.json").write_text(json.dumps([GROUNDED_RECORD]))
    run_captions("grounded.json", "images", "--out", "labels")
    (graph,) = read_labels()
    assert detector.image_count == 0
    assert format_triplets(graph) == ["man, ride, horse", "horse, stand on, grass"]
    assert graph.objects == (
        Node("horse", (0, 25, 100, 50), 0.8),
        Node("man", (20, 0, 60, 35), 0.6),
        Node("grass", (0, 40, 100, 50), 0.3),
    )


def test_captions_parses_with_language_model(run_captions):
    Path("c.csv").write_text("0.png,Un homme à cheval\n1.png,Bonjour\n")
    replies = {"Un homme à cheval": "(man, mounted on, horse)", "Bonjour": "I cannot say."}
    with run_chat_server(lambda messages: replies[messages[-1]["content"]]) as server:
        options = ("--llm-url", server.url, "--llm-model", "any", "--llm-replies", "replies.sqlite")
        results = [run_captions("c.csv", "images", "--out", "labels", *options) for _ in range(2)]
    assert len(server.received_requests) == 2
    for result in results:
        assert (result.status, parse_counts(result)["captions with no usable reply"]) == (1, 1)
    assert list(map(format_triplets, read_labels())) == [["man, mounted on, horse"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*ARGUMENTS, "--min-score", "0.5"), "min-score was 0.25, and is now 0.5"),
        ((*ARGUMENTS, "--min-score", "nan"), "from 0 to 1"),
        ((*ARGUMENTS, "--part", "0/2"), "K from 1 to N"),
        ((*ARGUMENTS, "--leave-out", "absent.jsonl"), "absent.jsonl"),
        (("all.csv", "images", "--out", "images"), "is not an output directory of"),
        (("images", "--out", "labels"), "must include a caption file"),
        (("missing.csv", "images", "--out", "labels"), "Add their directory"),
        (("cats.csv", "images", "--out", "labels"), "no image was labeled"),
    ],
)
def test_captions_error_preserves_existing_labels(arguments, message, run_captions):
    Path("missing.csv").write_text(f"missing.png,{CAPTION}")
    Path("cats.csv").write_text("0.png,A cat on a sofa")
    run_captions(*ARGUMENTS)
    result = run_captions(*arguments)
    assert (result.status, len(read_labels())) == (2, 6)
    assert message in result.stderr


def test_captions_blank_cell_does_not_join_columns(run_captions):
    Path("c.csv").write_text(f"0.png,{CAPTION},0.9\n1.png,{CAPTION},\n2.png,{CAPTION},0.7\n")
    assert run_captions("c.csv", "images", "--out", "labels").status == 0
    assert [graph.captions for graph in read_labels()] == [(CAPTION,)] * 3


def test_captions_skips_only_invalid_records(run_captions):
    record = {"image": "images/0.png", "width": 100, "height": 50, "captions": [CAPTION]}
    invalid_record = record | {
        "image": "images/1.png",
        "objects": [{"name": "man", "box": [0.1, 0.1, 0.5, 0.5]}],
    }
    Path("c.jsonl").write_text("\n".join(map(json.dumps, [invalid_record, record, record | {"image": None}])))
    Path("c.csv").write_text(f"image,caption\n,{CAPTION}\n2.png,{CAPTION}\n\x1b[2J.png,{CAPTION}\n")
    result = run_captions("c.jsonl", "c.csv", "images", "--out", "labels")
    assert (result.status, [Path(graph.image).name for graph in read_labels()]) == (1, ["0.png", "2.png"])
    assert parse_counts(result)["invalid records"] == 3
    for message in (
        "line 1: the boxes look like fractions",
        "must name an image",
        "line 2: the image column is empty",
    ):
        assert message in result.stderr
    assert r"\x1b[2J.png: no such image" in result.stderr


def test_captions_reports_non_latin_script(run_captions):
    Path("c.csv").write_text("0.png,一个男人骑着马\n", encoding="utf-8")
    result = run_captions("c.csv", "images", "--out", "labels")
    assert result.status == 2
    assert parse_counts(result)["captions in another script; the parser reads English"] == 1


def test_captions_escapes_spreadsheet_formulas_reversibly(run_captions):
    names = ["=1+1", "@plate", "+cmd|x", "-2+3", "'tis", "'x'", "#1 fan", "a, b", "plate"]
    count = len(names)
    record = {
        "image_id": 0,
        "relations": [[[name, names[index - 1], name] for index, name in enumerate(names)]],
        "phrases": [names],
        "boxes": [[[index / count, 0, (index + 1) / count, 1] for index in range(count)]],
        "scores": [[0.9] * count],
    }
    Path("grounded.json").write_text(json.dumps([record]))
    assert run_captions("grounded.json", "images", "--out", "labels").status == 0
    for file in (Path("labels/objects.csv"), Path("labels/predicates.csv")):
        cells = [cell for row in csv.reader(file.read_text().splitlines()) for cell in row]
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
        assert sorted(read_names(file)) == sorted(names)


def test_captions_reuses_labels_after_move(run_captions, detector, monkeypatch):
    run_captions(*ARGUMENTS)
    Path("moved").mkdir()
    for name in ("all.csv", "images", "labels"):
        shutil.move(name, "moved")
    monkeypatch.chdir("moved")
    assert (run_captions(*ARGUMENTS).status, detector.image_count) == (0, 6)
    assert [graph.image for graph in read_labels()] == [
        str(Path(f"images/{index}.png").resolve()) for index in range(6)
    ]


def test_captions_excludes_featureless_test_image_by_path(run_captions):
    Image.new("RGB", (100, 50)).save("images/0.png")
    write_graphs("test.jsonl", [SceneGraph("images/0.png", 100, 50)])
    result = run_captions(*ARGUMENTS, "--leave-out", "test.jsonl")
    assert parse_counts(result)["test images, matched by path"] == 1
    assert len(read_labels()) == 5
