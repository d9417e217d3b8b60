import numpy as np
import pytest
import supervision

from ovsgg_jax import InputError, Mask, Node
from ovsgg_jax.inference.input_objects import InputObjects

BOXES = np.array([[0, 0, 2, 2], [1, 1, 4, 3]])
NAMES = ["cup", "table"]
PIXELS = np.array([[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 0, 0]], bool)


def build_nodes(boxes=BOXES, names=NAMES, scores=None, masks=None, detections=None):
    objects = InputObjects(boxes, names, scores, masks)
    return (objects if detections is None else objects.merge_detections(detections)).build_nodes(4, 3)


@pytest.mark.parametrize(
    "mask",
    [
        PIXELS.tolist(),
        PIXELS.astype(np.float32),
        PIXELS.astype(np.uint8) * 255,
        Mask.from_array(PIXELS),
        {"size": [3, 4], "counts": [0, 2, 1, 2, 7]},
        {"size": [3, 4], "counts": Mask.from_array(PIXELS).counts.encode()},  # as pycocotools returns it
    ],
)
def test_build_nodes_accepts_mask_formats(mask):
    first_node, second_node = build_nodes(masks=[mask, None])
    np.testing.assert_array_equal(first_node.mask.to_array(), PIXELS)
    assert second_node.mask is None


def test_merge_detections_reads_compact_masks_and_prefers_explicit_names():
    masks = supervision.CompactMask.from_dense(PIXELS[None], BOXES[:1], (3, 4))
    detections = supervision.Detections(BOXES[:1], masks, np.array([0.5]), np.array([41]))
    expected = (Node("mug", (0, 0, 2, 2), 0.5, mask=Mask.from_array(PIXELS)),)
    assert build_nodes(None, ["mug"], detections=detections) == expected


def test_merge_detections_leaves_class_agnostic_boxes_unlabeled():
    detections = supervision.Detections(BOXES, confidence=np.array([0.5, 0.5]))
    assert InputObjects(None, None, None, None).merge_detections(detections).annotation_kind == "boxes"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": [0.5]}, "one finite number for each of the 2 boxes"),
        ({"scores": [0.5, float("nan")]}, "one finite number"),
        ({"scores": [0.5, 0.5], "names": None}, "`scores` needs `names`"),
        ({"masks": [PIXELS], "boxes": None, "names": None}, "`boxes` is not set"),
        ({"masks": [PIXELS]}, "one mask for each of the 2 boxes"),
        ({"masks": [PIXELS, PIXELS.T]}, r"masks\[1\] must have the image's \(height, width\), \(3, 4\)"),
        ({"masks": [PIXELS * 0.9, PIXELS]}, r"masks\[0\] must be binary"),
        ({"masks": [PIXELS, {"size": [3, 4]}]}, r"masks\[1\]: counts: Field required"),
        ({"detections": supervision.Detections(BOXES)}, "not both"),
        ({"detections": [BOXES]}, "must be a supervision.Detections, not list"),
        (
            {
                "boxes": None,
                "names": None,
                "detections": supervision.Detections(BOXES, class_id=np.arange(2)),
            },
            "Also pass names=",
        ),
    ],
)
def test_build_nodes_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        build_nodes(**arguments)
