"""COCO-style average precision (AP) of the predicted boxes, computed by faster-coco-eval."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from ovsgg_jax.graphs import Node, normalize_name

_COLUMN_COUNT = 6  # image id, x1, y1, x2, y2, score


class BoxApAccumulator:
    """Accumulates boxes, at 24 bytes each. AP ranks boxes across all images, so all must be stored."""

    def __init__(self) -> None:
        self._image_count = 0
        self._has_unscored_box = False
        self._ground_truth_rows: defaultdict[str, array[float]] = defaultdict(lambda: array("f"))
        self._predicted_rows: defaultdict[str, array[float]] = defaultdict(lambda: array("f"))

    def add_image(self, ground_truth: Iterable[Node], predicted: Sequence[Node]) -> None:
        """Stores the `ground_truth` and `predicted` objects of one image."""
        self._image_count += 1
        self._has_unscored_box |= any(node.score is None for node in predicted)
        if self._has_unscored_box:
            return
        for rows, nodes in ((self._ground_truth_rows, ground_truth), (self._predicted_rows, predicted)):
            for node in nodes:
                rows[normalize_name(node.name)].extend((self._image_count, *node.box, node.score or 0.0))

    def compute_class_aps(self) -> dict[str, Float[np.ndarray, " thresholds"]]:
        """Returns the AP of each ground-truth class at IoU 0.5, 0.55, ..., 0.95.

        The result is empty if any predicted box had no score.
        """
        if self._has_unscored_box:
            return {}
        # Evaluating one class at a time gives the same values, and limits the library's peak memory.
        return {
            name: _compute_average_precision(rows, self._predicted_rows[name])
            for name, rows in self._ground_truth_rows.items()
        }


def summarize_class_aps(class_aps: Sequence[Float[np.ndarray, " thresholds"]]) -> dict[str, float | None]:
    """Returns COCO's AP, AP50 and AP75 averaged over `class_aps`. Each is None if `class_aps` is empty."""
    if not class_aps:
        return dict.fromkeys(("AP", "AP50", "AP75"))
    mean = np.mean(class_aps, axis=0)
    return {"AP": float(mean.mean()), "AP50": float(mean[0]), "AP75": float(mean[5])}


def _compute_average_precision(
    ground_truth_rows: Sequence[float], predicted_rows: Sequence[float]
) -> Float[np.ndarray, " thresholds"]:
    from faster_coco_eval import COCO, COCOeval_faster

    annotation_lists = _build_annotations(ground_truth_rows), _build_annotations(predicted_rows)
    image_ids = {annotation["image_id"] for annotations in annotation_lists for annotation in annotations}
    images = [{"id": image_id} for image_id in image_ids]
    datasets = (
        COCO({"images": images, "categories": [{"id": 1}], "annotations": annotations})
        for annotations in annotation_lists
    )
    evaluation = COCOeval_faster(*datasets, iouType="bbox", print_function=lambda *_: None)
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, 0, 0].mean(axis=1)


def _build_annotations(flat_rows: Sequence[float]) -> list[dict[str, Any]]:
    rows = np.reshape(flat_rows, (-1, _COLUMN_COUNT)).tolist()
    return [
        {
            "id": annotation_id,
            "image_id": int(image_id),
            "category_id": 1,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),
            "score": score,
        }
        for annotation_id, (image_id, x1, y1, x2, y2, score) in enumerate(rows, start=1)
    ]
