"""Tests the matching of image paths by suffix."""

import pytest

from ovsgg_jax.evaluation.image_index import ImageIndex, build_image_identifier
from ovsgg_jax.graphs.image_identity import PathCanonicalizer, resolve_image_path


@pytest.mark.parametrize(
    ("ground_truth_path", "predicted_path", "expected"),
    [
        ("day1/1.jpg", "/other/day2/1.jpg", False),
        ("day1/1.jpg", "/other/day1/1.jpg", True),
        ("1.jpg", "/other/day2/1.jpg", True),
        (r"C:\a\day1\1.jpg", r"D:\b\day1\1.jpg", True),
        (r"C:\a\day1\1.jpg", r"C:\a\day2\1.jpg", False),
    ],
)
def test_image_index_compares_parent_directories(tmp_path, ground_truth_path, predicted_path, expected):
    def build_identifier(path):
        fields = {"image": resolve_image_path(path, tmp_path), "id": None, "frame": None}
        return build_image_identifier(0, fields, tmp_path, PathCanonicalizer())

    match = ImageIndex([build_identifier(ground_truth_path)]).find_suffix_match(
        build_identifier(predicted_path)
    )
    assert (match is not None) == expected
