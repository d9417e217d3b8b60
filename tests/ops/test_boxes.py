"""Box geometry and NMS, against pixel counts on an integer grid."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.ops.boxes import (
    compute_generalized_iou,
    compute_intersection_and_union,
    compute_inverse_sigmoid,
    convert_cxcywh_to_xyxy,
    convert_xyxy_to_cxcywh,
)
from ovsgg_jax.ops.nms import compute_nms_mask
from tests.unoptimized_jit import unoptimized_jit

GRID_SIZE = 16
SEEDS = st.integers(0, 2**32 - 1)


def sample_grid_boxes(rng, count):
    """Integer coordinates make areas exact, and give many adjacent, nested, equal and empty boxes."""
    return np.sort(rng.integers(GRID_SIZE + 1, size=(count, 2, 2)), axis=1).reshape(count, 4)


def rasterize_boxes(boxes):
    x, y = np.indices((GRID_SIZE, GRID_SIZE)).reshape(2, -1)
    x1, y1, x2, y2 = np.split(boxes, 4, axis=-1)
    return (x1 <= x) & (x < x2) & (y1 <= y) & (y < y2)


def run_reference_nms(boxes, labels, threshold):
    masks, kept_indices = rasterize_boxes(boxes), []
    for index, mask in enumerate(masks):
        other_masks = [masks[other] for other in kept_indices if labels[other] == labels[index]]
        if all((mask & other).sum() <= threshold * (mask | other).sum() for other in other_masks):
            kept_indices.append(index)
    return kept_indices


def test_box_conversion_maps_between_xyxy_and_cxcywh():
    boxes_xyxy, boxes_cxcywh = np.array([[1.0, 2, 5, 10]]), np.array([[3.0, 6, 4, 8]])
    np.testing.assert_array_equal(convert_xyxy_to_cxcywh(boxes_xyxy), boxes_cxcywh)
    np.testing.assert_array_equal(convert_cxcywh_to_xyxy(boxes_cxcywh), boxes_xyxy)


def test_inverse_sigmoid_inverts_sigmoid_and_clamps_at_bounds():
    interior, bounds = np.array([0.002, 0.3, 0.5, 0.998]), np.array([0.0, 1, 0, 1])
    np.testing.assert_allclose(jax.nn.sigmoid(compute_inverse_sigmoid(interior, 1e-3)), interior, rtol=1e-6)
    np.testing.assert_allclose(compute_inverse_sigmoid(bounds, 1e-3), np.log([1e-3, 1e3] * 2), rtol=1e-6)


@given(SEEDS)
def test_intersection_and_union_match_pixel_counts(seed):
    boxes = sample_grid_boxes(np.random.default_rng(seed), 12)
    intersection, union = unoptimized_jit(compute_intersection_and_union)(boxes[:, None], boxes)
    masks = rasterize_boxes(boxes)
    np.testing.assert_array_equal(intersection, (masks[:, None] & masks).sum(axis=-1))
    np.testing.assert_array_equal(union, (masks[:, None] | masks).sum(axis=-1))


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([0, 0, 0.5, 0.5], 1),
        ([0, 0, 1, 1], 1 / 4),
        ([0.25, 0.25, 0.75, 0.75], 1 / 7 - 2 / 9),
        ([0.5, 0, 1, 0.5], 0),
        ([0.75, 0.75, 1, 1], -11 / 16),
    ],
)
def test_generalized_iou_is_symmetric_and_matches_exact_values(other, expected):
    box, other = np.array([0, 0, 0.5, 0.5]), np.array(other)
    giou = compute_generalized_iou(box, other)
    assert giou == compute_generalized_iou(other, box) == pytest.approx(expected, abs=1e-5)


def test_generalized_iou_has_finite_gradient_for_empty_boxes():
    point = np.full(4, 0.5)
    value, gradient = unoptimized_jit(jax.value_and_grad(compute_generalized_iou))(point, point)
    assert value == 0
    assert np.isfinite(gradient).all()


@given(seed=SEEDS, class_count=st.integers(1, 4), threshold=st.sampled_from([0.0, 0.25, 0.5, 0.75]))
def test_nms_mask_matches_greedy_reference(seed, class_count, threshold):
    rng = np.random.default_rng(seed)
    boxes, labels = sample_grid_boxes(rng, 60), rng.integers(class_count, size=60)
    keep_mask = jax.jit(compute_nms_mask)(boxes.astype(np.float32), labels, threshold)
    assert np.flatnonzero(keep_mask).tolist() == run_reference_nms(boxes, labels, threshold)


def test_nms_mask_ignores_overlaps_with_suppressed_boxes():
    chain = np.array([[x, 0, x + 4, 1] for x in range(60)], np.float32)
    keep_mask = jax.jit(compute_nms_mask)(chain, np.zeros(60, int), 0.5)
    assert np.flatnonzero(keep_mask).tolist() == list(range(0, 60, 2))
