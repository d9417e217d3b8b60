import json

import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.text_augmentation.texts import SceneText, read_texts

EXPECTED_TEXTS = [SceneText("A cat, on a mat"), SceneText("Text")]
COCO_CAPTIONS = {
    "images": [{"id": 1, "file_name": "1.jpg"}],
    "annotations": [{"image_id": 1, "caption": scene.text} for scene in EXPECTED_TEXTS],
}


def write_and_read_texts(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_texts(directory / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("texts.txt", "\ufeffA cat,  on a mat\r\n\r\nText"),
        ("texts.csv", 'id,Caption\n1,"A cat,\non a mat"\n,\n2,Text\n'),
        ("column.csv", 'caption\nA cat, on a mat\n"Text"\n'),
        ("titled.csv", "Captions\nid|text\n1|A cat, on a mat\n2|Text\0\n"),
        ("captions.txt", 'image,caption\n1.jpg,"A cat, on a mat"\n1.jpg,Text\n'),
        ("flickr.token", "1.jpg#0\tA cat, on a mat\n1.jpg#1\tText\n"),
        ("captions.json", json.dumps(COCO_CAPTIONS)),
    ],
)
def test_read_texts_returns_same_texts_for_every_format(tmp_path, name, content):
    assert write_and_read_texts(tmp_path, name, content) == EXPECTED_TEXTS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_read_texts_parses_scene_graph_column(tmp_path, delimiter):
    rows = 'My scenes\nid|caption|Scene Graph\n1|a red cat on a mat|"( cat , is , red ) , (Cat,on,mat)"\n'
    rows += "2|a cat|( cat )\n3|a dog|\n"
    assert write_and_read_texts(tmp_path, "graphs.csv", rows.replace("|", delimiter)) == [
        SceneText("a red cat on a mat", (("cat", "is", "red"), ("cat", "on", "mat"))),
        SceneText("a cat", ()),
        SceneText("a dog", None),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "has no texts"),
        ("a.txt", "caf\xe9".encode("latin-1"), "not UTF-8"),
        ("a.csv", "id,words\n1,a cat\n", "must name a column"),
        ("a.csv", "id,text\n1,a cat, on a mat\n", "line 2: the row has too many columns"),
        ("a.csv", 'id,text\n1,"a cat\n2,a dog\n', "unexpected end"),
        ("a.csv", "text,scene_graph\na cat,cat on mat\n", "line 2: expected a graph"),
    ],
)
def test_read_texts_rejects_invalid_file(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        write_and_read_texts(tmp_path, name, content)
