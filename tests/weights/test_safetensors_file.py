"""The memory-mapping reader against the library's own."""

import numpy as np
import pytest
import safetensors.numpy

from ovsgg_jax.weights.safetensors_file import memory_map_tensors


@pytest.fixture
def path(tmp_path):
    rng = np.random.default_rng(0)
    tensors = {
        f"{dtype}{shape}": np.array(rng.uniform(0, 100, shape), dtype)
        for dtype in ("float32", "float16", "int64", "uint8")
        for shape in ((), (0, 2), (3,), (5, 7))
    }
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    return tmp_path / "model.safetensors"


def test_memory_map_tensors_matches_library(path):
    actual, expected = memory_map_tensors(path), safetensors.numpy.load_file(path)
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        np.testing.assert_array_equal(actual[key], tensor, strict=True)


@pytest.mark.parametrize("size", [0, 4, 100, -1])
def test_memory_map_tensors_rejects_truncated_file(path, size):
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(safetensors.SafetensorError):
        memory_map_tensors(path)
