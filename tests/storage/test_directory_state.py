from pathlib import Path

from ovsgg_jax.storage.directory_state import DirectoryState


def test_directory_state_distinguishes_roots_of_two_drives():
    inodes = {"/first": 2, "/second": 2}
    assert DirectoryState(inodes).is_same_directory(Path("/first"), Path("/second"))
    assert not DirectoryState(inodes, list(inodes)).is_same_directory(Path("/first"), Path("/second"))
