"""Region pooling, against per-pixel references. A contact box is the overlap or gap of two boxes."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.methods.visual.regions import compute_union_and_contact, pool_patches

IMAGE_SIZE = 32  # The contact margin is then one pixel.
intervals = st.lists(st.integers(0, IMAGE_SIZE), min_size=2, max_size=2, unique=True).map(sorted)
pixel_boxes = st.builds(lambda x, y: np.array([x[0], y[0], x[1], y[1]]), intervals, intervals)


def average_pixels(patches, grid_size, columns, rows):
    """Returns the mean of `patches` over the pixels in `columns` and `rows` that are inside the image."""
    patch_size = IMAGE_SIZE // grid_size
    values = [
        patches[y // patch_size * grid_size + x // patch_size]
        for x, y in itertools.product(columns, rows)
        if 0 <= x < IMAGE_SIZE and 0 <= y < IMAGE_SIZE
    ]
    return np.mean(values, axis=0)


def list_region_pixels(first_box, second_box, axis):
    """Returns the coordinates along `axis` of the union's pixels, and of the contact region's."""
    first, second = (set(range(box[axis], box[axis + 2])) for box in (first_box, second_box))
    union = set(range(min(first | second), max(first | second) + 1))
    if overlap_or_gap := (first & second) or (union - first - second):
        return union, {pixel + offset for pixel in overlap_or_gap for offset in (-1, 0, 1)}
    boundary = max(min(first), min(second))
    return union, {boundary - 1, boundary}


@given(pixel_boxes, pixel_boxes, st.sampled_from([1, 4, 16]))
def test_pool_patches_matches_pixel_average_of_each_region(subject_box, object_box, grid_size):
    patches = np.random.default_rng(0).normal(size=(grid_size**2, 3))
    columns, rows = (
        [range(*subject_box[axis::2]), *list_region_pixels(subject_box, object_box, axis)] for axis in (0, 1)
    )
    expected = [average_pixels(patches, grid_size, *region) for region in zip(columns, rows, strict=True)]
    subject_box, object_box = subject_box / IMAGE_SIZE, object_box / IMAGE_SIZE
    boxes = np.stack([subject_box, *compute_union_and_contact(subject_box, object_box)])
    np.testing.assert_allclose(pool_patches(patches, boxes), expected, atol=3e-3)


def test_pool_patches_averages_full_image_for_empty_box():
    patches = np.random.default_rng(0).normal(size=(16, 3))
    np.testing.assert_allclose(pool_patches(patches, np.zeros(4)), patches.mean(axis=0))
