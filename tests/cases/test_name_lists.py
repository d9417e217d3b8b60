"""Name list formats, tested through `ovsgg evaluate --predicates`, whose report lists the names."""

from pathlib import Path

import pytest

from ovsgg_jax.graphs import VG150_PREDICATES
from tests.cases.commands import INPUTS_DIRECTORY, make_record, run_evaluate, write_records

EXPECTED_NAMES = ["person", "horse", "hat"]


def evaluate_predicates(argument):
    write_records("truth.jsonl", make_record())
    return run_evaluate(f"--predicates={argument}", predictions="truth.jsonl")


def get_reported_names(argument):
    keys = (key for key in evaluate_predicates(argument).report if key.startswith("predicate/"))
    return [key.removeprefix("predicate/").removesuffix("/images") for key in keys if key.endswith("/images")]


@pytest.mark.parametrize(
    "text",
    [
        *(path.read_text() for path in sorted((INPUTS_DIRECTORY / "name-lists").iterdir())),
        "1. person\r\n2. horse\r\n3. hat\r\n",
        "0: person\n1: horse\n2: hat  # rare\n",
        "person 0\nhorse 1\nhat 2\n",
        "0\tperson\n1\thorse\n2\that\n",
        "My classes;;\n;;\nID;Name;Count\n1;person;9\n2;horse;\n3;hat;2\n",
        "My classes\n\nname\nperson\nhorse\nhat\n",
        "Classes:\n- person\n- horse\n- hat\n",
        "path: data\nnc: 3\nnames: ['person', 'horse', 'hat']\n",
        '["person", "horse", "hat"]',
        '{"horse": 2, "person": 1, "hat": 3}',
        '{"categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "horse"}, {"id": 3, "name": "hat"}]}',
        "person. horse. hat.",
        "person\uff0chorse\u3001hat",
        "'person' | 'horse' | 'hat'",
    ],
)
def test_name_list_reads_file_and_inline_text_equally(text):
    Path("names").write_text(text, encoding="utf-8")
    assert get_reported_names("names") == get_reported_names(text) == EXPECTED_NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["2 wheeler", "3 wheeler"],
        ["zone 1", "zone 2"],
        ["St. Bernard", "tv/monitor", "3d printer"],
        ["C#", '12" pizza'],
    ],
)
def test_name_list_keeps_digits_and_punctuation(names):
    assert get_reported_names(", ".join(names)) == names


def test_name_list_keeps_yaml_keywords_as_text():
    assert get_reported_names("names: [on, off, no]") == ["on", "off", "no"]


def test_name_list_accepts_vg150_in_any_case():
    assert get_reported_names("VG150") == list(VG150_PREDICATES)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("classes", "classes: no such file"),
        ("my_labels", "my_labels: no such file"),
        ("lists\\mine", "no such file"),
        ("coco", "not a built-in list"),
        ("name,person,horse", "'name' cannot be parsed as one name"),
        ("a) person, b) horse", "cannot be parsed as one name"),
        ("person (12), horse (3)", "cannot be parsed as one name"),
        ("3,person,horse", "could be an index"),
        ('"person,horse', "unclosed double quote"),
    ],
)
def test_name_list_rejects_ambiguous_option(argument, message):
    status, _, stderr = evaluate_predicates(argument)
    assert status == 2 and message in stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("person, horse\nhat\n", "could be one name, several"),
        ("person,animal\nhorse,animal\n", "could be one name, several"),
        ("label\nperson\n", "could be a header or a name"),
        ("object,predicate\nperson,on\n", "could each contain the names"),
        ("My classes\n\nperson\nhorse\n", "could be a title or a name"),
    ],
)
def test_name_list_rejects_ambiguous_file(text, message):
    Path("names").write_text(text)
    status, _, stderr = evaluate_predicates("names")
    assert status == 2 and message in stderr
