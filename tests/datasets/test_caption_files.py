"""Tests the readers of caption files. A grounded caption is stored as triplets with boxes, not as text."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.datasets.formats.caption_tables import read_caption_table
from ovsgg_jax.datasets.formats.captions import read_captions
from ovsgg_jax.errors import InputError

CAT, SIGN, DOG = "A cat, asleep on a sofa.", 'A "stop" sign near a café', "A dog in a car"
QUOTED = f'"{CAT}"', '"A ""stop"" sign near a café"'
BASE_URL = "http://images.invalid"
COCO = {
    "images": [{"id": 1, "file_name": "a.jpg"}, {"id": "b", "file_name": "b.jpg"}],
    "annotations": [
        {"image_id": id_, "caption": text} for id_, text in ((1, CAT), ("b", DOG), ("1", f"{SIGN}\n"))
    ],
}
CAPTION_FILES = {
    "clean.csv": f"image,caption\na.jpg,{QUOTED[0]}\na.jpg,{QUOTED[1]}\nb.jpg,{DOG}\n",
    "excel.csv": (
        f"\ufeffsep=;\r\nImage ; Caption;;\r\na.jpg;{CAT};\r\n;;\r\na.jpg;{QUOTED[1]};\r\nb.jpg;{DOG};"
    ),
    "titled.csv": (
        f"Report, 2024\n\nid,Text,File Name\n1,{QUOTED[0]},a.jpg\n2,{QUOTED[1]},a.jpg\n3,{DOG},b.jpg\n"
    ),
    "spaces.csv": f"image, caption\na.jpg, {CAT}\nb.jpg, {DOG}\nimage, caption\na.jpg,  {SIGN} \0\n",
    "wrapped.csv": f'image,caption\na.jpg,"A cat, asleep\non a sofa."\na.jpg,{QUOTED[1]}\nb.jpg,{DOG}\n',
    "wide.csv": f"photo,title,caption_1,caption_2\na.jpg,x,{QUOTED[0]},{QUOTED[1]}\nb.jpg,y,{DOG},\n",
    "paths.csv": f"path,caption\nimages/a.jpg,{CAT}\nC:\\images\\a.jpg,{SIGN}\n./images/b.jpg,{DOG}\n",
    "sbu.tsv": f"{CAT}\t{BASE_URL}/7/a.jpg\n{SIGN}\t{BASE_URL}/7/a.jpg?s=1\n{DOG}\t{BASE_URL}/b.jpg\n",
    "headerless.csv": f"a.jpg,{CAT}\na.jpg,{QUOTED[1]}\nb.jpg,{DOG}\n",
    "results.token": f"a.jpg#0\t{CAT}\na.jpg#1\t{SIGN}\nb.jpg#0\t{DOG}\n",
    "results.csv": (
        f"image_name| comment_number| comment\na.jpg| 0| {CAT}\na.jpg| 1| {SIGN}\nb.jpg| 0| {DOG}\n"
    ),
    "coco.json": "\ufeff" + json.dumps(COCO, indent=2),
    "graphs.jsonl": "\r\n".join(
        json.dumps({"image": f"images/{name}", "width": 4, "height": 3, "captions": captions})
        for name, captions in (("a.jpg", [CAT, SIGN]), ("b.jpg", [DOG]))
    ),
}


@pytest.fixture
def read_file(tmp_path, monkeypatch):
    """A function that writes a caption file beside a directory of images, and reads it."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for name in ("a.jpg", "b.jpg", "000000000007.jpg"):
        Path("images", name).write_text(name)

    def write_and_read(name, content, directories=("images",)):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_captions([name, *directories])

    return write_and_read


def summarize_entries(entries):
    return [(Path(entry.image).relative_to(Path.cwd()).as_posix(), *entry.captions) for entry in entries]


@pytest.mark.parametrize("name", CAPTION_FILES)
def test_read_captions_reads_every_file_format(name, read_file):
    assert summarize_entries(read_file(name, CAPTION_FILES[name])[0]) == [
        ("images/a.jpg", CAT, SIGN),
        ("images/b.jpg", DOG),
    ]


@pytest.mark.parametrize(
    "content",
    [
        "a.jpg,A man,0.9\nb.jpg,A cup,\n",
        "a.jpg,A man,\nb.jpg,A cup,7e-1\n",
        "a.jpg;A man;0,9\nb.jpg;A cup;N/A\n",
        "1\ta.jpg\tA man\t0.9\n2\tb.jpg\tA cup\t\n",
        "image,caption\na.jpg,A man,0.9\nb.jpg,A cup,\n",
        "image,caption,\na.jpg,A man,train\nb.jpg,A cup,\n",
        "image,caption,score\na.jpg,\x1b[32mA man\x1b[0m,0.9\nb.jpg,A cup,0.1\nTotal,,1\n",
    ],
)
def test_read_captions_ignores_extra_columns(read_file, content):
    assert summarize_entries(read_file("c.csv", content)[0]) == [
        ("images/a.jpg", "A man"),
        ("images/b.jpg", "A cup"),
    ]


def test_read_captions_keeps_thousands_separator_in_unquoted_caption(read_file):
    entries, _ = read_file("c.csv", "image,caption\na.jpg,A sign for 1,000\n")
    assert summarize_entries(entries) == [("images/a.jpg", "A sign for 1,000")]


def test_read_captions_searches_directory_of_caption_file(read_file):
    assert summarize_entries(read_file("c.csv", f"a.jpg,{DOG}", directories=())[0]) == [("images/a.jpg", DOG)]


def test_read_captions_ignores_same_file_name_in_other_directory(read_file):
    assert summarize_entries(read_file("c.csv", f"other/a.jpg,{DOG}")[0]) == [("other/a.jpg", DOG)]


def test_read_captions_counts_empty_captions(read_file):
    entries, dropped = read_file("c.tsv", f"a.jpg\t\na.jpg\t \nb.jpg\t{DOG}\nb.jpg")
    assert (summarize_entries(entries), dropped) == (
        [("images/a.jpg",), ("images/b.jpg", DOG)],
        {"empty captions": 3},
    )


def test_read_captions_treats_unclosed_quote_in_tsv_as_text(read_file):
    entries, _ = read_file("c.tsv", 'a.jpg\t"Stop sign\nb.jpg\tA nail of 5"\n')
    assert summarize_entries(entries) == [("images/a.jpg", '"Stop sign'), ("images/b.jpg", 'A nail of 5"')]


GROUNDED_RECORD = {
    "image_id": 7,
    "relations": [[["man", "horse", "ride"], ["man", "hat", "wear"]], [], [["horse", "grass", "stand on"]]],
    "phrases": [["horse", "man"], [], ["horse", "grass"]],
    "boxes": [[[0, 0.5, 1, 1], [0.2, 0, 0.6, 0.7]], [], [[0, 0.5, 1, 0.9], [0, 0.8, 1, 1]]],
    "scores": [[0.8, 0.6], [], [0.7, 0.3]],
}


def test_read_captions_reads_grounded_triplets_with_predicate_last(read_file):
    ((entry,), _) = read_file("g.json", json.dumps([GROUNDED_RECORD]))
    graph = entry.grounded
    assert Path(entry.image).name == "000000000007.jpg"
    # `triplet` returns a relation's three names.
    assert list(map(graph.triplet, graph.relations)) == [
        ("man", "ride", "horse"),
        ("horse", "stand on", "grass"),
    ]
    assert graph.objects[graph.relations[1].subject].box == (0, 0.5, 1, 0.9)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", "image,caption\na.jpg,café".encode("cp1252"), "Save it as UTF-8"),
        ("c.csv", "", "no table of captions"),
        ("c.csv", "a.jpg,one,two\n", "header image,caption"),
        ("c.csv", "a.jpg,A man,train\nb.jpg,A cup,\n", "several columns could contain the captions"),
        ("c.csv", "a.jpg,0.9\nb.jpg,0.7\n", "no table of captions"),
        ("c.csv", "image,caption\na.jpg,A cup\nb.jpg,A man,0.9\n", "line 3: 3 columns, not 2"),
        ("c.tsv", f"x\t{BASE_URL}/1/a.jpg\ny\t{BASE_URL}/2/a.jpg", "cannot be distinguished"),
        ("c.csv", "image,caption\n", "contains no captions"),
        ("c.csv", "image,caption\na.jpg,x\n,y\n", "line 3: the image column is empty"),
        ("c.csv", 'image,caption\na.jpg,"x\nb.jpg,y"\n', "line 2: a quote is not closed"),
        ("c.csv", "caption,image\nx, y,a.jpg\n", "line 2: 3 columns, not 2"),
        ("c.json", json.dumps({"images": COCO["images"]}), "under 'annotations'"),
        ("c.json", json.dumps([{"image_id": 7, "relations": []}]), "has no boxes"),
        (
            "c.json",
            json.dumps([GROUNDED_RECORD | {"scores": [[1], [], [1, 1]]}]),
            "record 1: its relations, phrases, boxes or scores differ",
        ),
        ("c.json", json.dumps([GROUNDED_RECORD]).replace("0.6, 0.7", "60, 70"), "in normalized coordinates"),
    ],
)
def test_read_captions_rejects_invalid_file(name, content, message, read_file):
    with pytest.raises(InputError, match=message):
        read_file(name, content)


@given(st.lists(st.text("ab ,;|\t\"'é\n"), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.booleans())
def test_read_caption_table_reads_csv_writer_output(tmp_path_factory, captions, delimiter, quote_all):
    rows = [(f"{number}.png", caption) for number, caption in enumerate(captions)]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=int(quote_all))
    writer.writerows([("image", "caption"), *rows])
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_bytes(text.getvalue().encode())
    assert list(read_caption_table(path)) == [(name, caption.strip()) for name, caption in rows]


def test_read_captions_reads_real_coco_annotations(real_data):
    directory = real_data / "coco_captions"
    entries, dropped = read_captions([*map(str, directory.glob("annotations/*.json")), str(directory)])
    assert (len(entries), sum(len(entry.captions) for entry in entries), dropped) == (430, 2151, {})
    assert all(Path(entry.image).stem == f"{entry.id:012}" for entry in entries)
