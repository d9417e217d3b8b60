"""Tests image resizing, and the size buckets: the few shapes to which resized images are padded."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.datasets.size_buckets import compute_inference_buckets
from ovsgg_jax.export.runtime.geometry import compute_resized_size, select_size_bucket


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((480, 640), (800, 1066)),
        ((500, 333), (1201, 800)),
        ((1080, 1920), (750, 1333)),
        ((64, 64), (800, 800)),
    ],
)
def test_compute_resized_size_limits_short_and_long_side(size, expected):
    assert compute_resized_size(*size, 800, 1333) == expected


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_inference_buckets_fit_every_image_size(height, width):
    buckets = compute_inference_buckets(800, 1333, 900)
    size = compute_resized_size(height, width, 800, 1333)
    assert len(buckets) == 7
    assert min(size) >= 1
    assert np.all(np.greater_equal(select_size_bucket(size, buckets), size))
