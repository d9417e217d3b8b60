import numpy as np

from ovsgg_jax.storage.cache import ArrayCache, concatenate_on_disk


def test_array_cache_computes_only_missing_or_corrupt_entry(tmp_path):
    cache = ArrayCache(tmp_path)
    assert cache.get_or_compute("a/b", lambda: np.array([1])) == [1]
    assert cache.get_or_compute("a/b", lambda: np.array([2])) == [1]
    path = tmp_path / "a/b.npz"
    path.write_bytes(path.read_bytes()[:-9])
    assert cache.load("a/b") is None
    assert cache.get_or_compute("a/b", lambda: np.array([3])) == [3]
    assert cache.load("a/b") == {"embeddings": [3]}


def test_array_cache_ignores_unwritable_directory(tmp_path):
    (tmp_path / "file").touch()
    assert ArrayCache(tmp_path / "file").get_or_compute("key", lambda: np.array([1])) == [1]


def test_concatenate_on_disk_matches_numpy():
    blocks = [np.full((row_count, 3), row_count, np.float16) for row_count in (2, 0, 1)]
    np.testing.assert_array_equal(concatenate_on_disk(iter(blocks)), np.concatenate(blocks))
    assert concatenate_on_disk([]).shape == (0, 0)
