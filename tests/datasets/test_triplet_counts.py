from collections import Counter

import pytest

from ovsgg_jax.datasets.triplet_counts import read_triplet_counts, write_triplet_counts
from ovsgg_jax.errors import InputError

COUNTS = Counter({("señor", "sits in", "café"): 3, ("crane, the bird", "on", "roof"): 1})
TABLE = 'subject,predicate,object,count\nseñor,sits in,café,3\n"crane, the bird",on,roof,1\n'


def test_read_triplet_counts_returns_written_counts(tmp_path):
    write_triplet_counts(tmp_path / "counts.csv", COUNTS)
    assert read_triplet_counts(tmp_path / "counts.csv") == COUNTS


def test_read_triplet_counts_reads_spreadsheet_export(tmp_path):
    text = (
        "\ufeffTriplets;;;\r\nCount;Subject;Predicate;Object;Note\r\n"
        "3;señor;sits in;café;checked\r\n;;;\r\n1;crane, the bird;on;roof"
    )
    (tmp_path / "counts.csv").write_bytes(text.encode())
    assert read_triplet_counts(tmp_path / "counts.csv") == COUNTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.encode("cp1252"), "not UTF-8 text"),
        (TABLE.replace("count", "weight").encode(), "must have the columns"),
        (TABLE.replace("3", "many").encode(), "line 2: expected three names and a count"),
        (TABLE.replace("roof", "").encode(), "line 3: expected three names and a count"),
    ],
)
def test_read_triplet_counts_rejects_invalid_file(tmp_path, content, message):
    (tmp_path / "counts.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_triplet_counts(tmp_path / "counts.csv")
