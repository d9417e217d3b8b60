import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

from ovsgg_jax.storage.hashing import (
    compute_checksum,
    get_file_fingerprint,
    hash_bytes,
    hash_file,
    hash_repr,
    hash_values,
    set_serialized_repr,
)


def test_hash_functions_return_stored_values():
    assert hash_repr(("é", 1)) == "7415e1c273768595db0c057d84fd0397"
    assert hash_bytes(b"abc") == "ba7816bf8f01cfea414140de5dae2223"
    assert compute_checksum([np.arange(3, dtype=np.uint8), "é"]) == "583352ee"
    assert hash_values("é", 1) == "9d6c287dd7bc3555"


def test_hash_file_equals_hash_of_content(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    assert hash_file(tmp_path / "file") == hash_bytes(b"abc")
    assert hash_file(tmp_path / "absent") is None


def test_get_file_fingerprint_changes_with_file(tmp_path):
    path = tmp_path / "file"
    fingerprints = {get_file_fingerprint(path)}
    for content in ("a", "ab"):
        path.write_text(content)
        fingerprints.add(get_file_fingerprint(path))
    assert len(fingerprints) == 3


def test_set_serialized_repr_uses_serialized_names():
    @set_serialized_repr("Old", new_field="old_field")
    @dataclasses.dataclass(frozen=True, slots=True)
    class RenamedDataclass:
        new_field: str
        other_field: int
        hidden_field: int = dataclasses.field(default=0, repr=False)

    @set_serialized_repr("Old", new_field="old_field")
    class RenamedTuple(NamedTuple):
        new_field: str
        other_field: int

    assert repr(RenamedDataclass("a", 1)) == repr(RenamedTuple("a", 1)) == "Old(old_field='a', other_field=1)"


def test_set_serialized_repr_rejects_unknown_field():
    with pytest.raises(TypeError, match="misspelled"):
        set_serialized_repr("Old", misspelled="old_field")(dataclasses.make_dataclass("New", ["new_field"]))
