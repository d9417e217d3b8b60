from collections import Counter

import pytest

from ovsgg_jax import InputError
from ovsgg_jax.graphs import read_names
from ovsgg_jax.graphs.names import parse_names
from ovsgg_jax.pseudo_labels.name_counts import write_name_counts


@pytest.mark.parametrize("file_name", [None, "names.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "names = ['person', 'horse', 'hat']",
        'CLASSES = (\n    "person",  # people\n    "horse",\n    "hat",\n)',
        '{"id2label": {"0": "person", "1": "horse", "2": "hat"}}',
        "| id | name |\n|---|---|\n| 0 | person |\n| 1 | horse |\n| 2 | hat |",
        "Stable\n======\nperson\nhorse\nhat",
        "---\n- person\n- horse\n- hat",
        "; comment\nperson\nhorse\nhat",
        "Object class\nperson\nhorse\nhat",
        "(1) person\n(2) horse\n(3) hat",
        "person. horse. hat",
        "person, horse, and hat.",
    ],
)
def test_parse_names_removes_markup(text, file_name):
    assert parse_names(text, file_name=file_name) == ("person", "horse", "hat")


@pytest.mark.parametrize(
    "text", ["My classes\nperson\nhorse", "person.horse.hat", "<name>hat</name>", "n01440764 tench"]
)
def test_parse_names_rejects_title_or_markup_in_name(text):
    with pytest.raises(InputError, match="cannot be parsed as one name"):
        parse_names(text)


@pytest.mark.parametrize("text", ["boeing 747,airbus 320", "1 euro coin", "sunglasses", "U.S. Jr. Cup"])
def test_read_names_keeps_ordinary_names(text):
    assert read_names(text) == tuple(text.split(","))


def test_parse_names_removes_index_of_single_name():
    assert parse_names("0 person") == ("person",)


@pytest.mark.parametrize("argument", ["obj.data", "vocab", "myclasses"])
def test_read_names_rejects_missing_file(argument):
    with pytest.raises(InputError, match="no such file"):
        read_names(argument)


def test_read_names_reads_name_that_equals_header_from_count_table(tmp_path):
    write_name_counts(tmp_path / "objects.csv", Counter(["name", "hat"]))
    assert read_names(tmp_path / "objects.csv") == ("name", "hat")
