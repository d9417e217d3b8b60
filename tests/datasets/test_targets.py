import pytest

from ovsgg_jax.datasets.targets import build_name_index


def test_build_name_index_caches_without_hashing_names():
    class UnhashableNames(tuple):
        def __hash__(self):
            pytest.fail("the vocabulary was hashed")

    names = UnhashableNames(["Dog", "traffic_light"])
    assert build_name_index(names) == {"dog": 0, "traffic light": 1}
    assert build_name_index(names) is build_name_index(names)
    assert build_name_index(("cat",)) == {"cat": 0}
