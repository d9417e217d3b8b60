"""The export runtime's resizing, against Pillow."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from ovsgg_jax.export.runtime import resampling

SIZES = st.tuples(st.integers(1, 300), st.integers(1, 300))


@pytest.mark.parametrize("kernel_name", ["BILINEAR", "BICUBIC"])
@given(input_size=SIZES, output_size=SIZES)
@example(input_size=(1920, 1080), output_size=(768, 768))
@example(input_size=(30, 20), output_size=(10, 10))  # The order of the passes changes between these two.
@example(input_size=(31, 20), output_size=(10, 10))
def test_resize_image_matches_pillow_exactly(kernel_name, input_size, output_size):
    image = np.random.default_rng(0).integers(256, size=(*input_size, 3), dtype=np.uint8)
    expected = Image.fromarray(image).resize(output_size[::-1], Image.Resampling[kernel_name])
    actual = resampling.resize_image(image, output_size, getattr(resampling, kernel_name))
    np.testing.assert_array_equal(actual, expected)
