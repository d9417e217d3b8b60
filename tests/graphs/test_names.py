import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import VG150_OBJECTS, deduplicate_names, normalize_name, read_names


def test_normalize_name_ignores_case_spacing_and_unicode_form():
    assert normalize_name(" Cafe\u0301\u00a0 Table\t") == normalize_name("café table")
    assert normalize_name("on to") != normalize_name("onto")


def test_deduplicate_names_keeps_first_spelling():
    assert deduplicate_names([" T-Shirt ", "", "dog", "t-shirt", "  "]) == ("T-Shirt", "dog")


@pytest.mark.parametrize("names", [("St. Bernard",), ("tv/monitor",), ("cup", "next to"), VG150_OBJECTS])
def test_read_names_parses_comma_separated_list(names):
    assert read_names(", ".join(names)) == names


def test_read_names_reads_file(tmp_path):
    (tmp_path / "names").write_bytes('\ufeffcup\r\n\r\n"crane, the bird" \r\nCup'.encode())
    assert read_names(str(tmp_path / "names")) == ("cup", "crane, the bird")


@pytest.mark.parametrize("argument", ["objects.txt", "./objects", "/no/such/list", "lists/objects"])
def test_read_names_rejects_mistyped_path(tmp_path, monkeypatch, argument):
    (tmp_path / "lists").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no such file"):
        read_names(argument)


@pytest.mark.parametrize("argument", ["", " , "])
def test_read_names_rejects_empty_list(argument):
    with pytest.raises(InputError, match="No names"):
        read_names(argument)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "No names"),
        (b"cup, dog\ncat", "one name per line"),
        (b'[\n"cup",\n"dog"', "not valid JSON or YAML"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_read_names_rejects_invalid_file(tmp_path, content, message):
    (tmp_path / "names").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_names(tmp_path / "names")
