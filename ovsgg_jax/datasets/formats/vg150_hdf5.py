"""Loads and validates the arrays of VG-SGG.h5, the annotations of VG150. They take tens of megabytes."""

from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np
from jaxtyping import Bool

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Node, Relation

TRAIN_SPLIT, TEST_SPLIT = 0, 2  # values of the `split` array
# As `split`, but its test split excludes the images that GLIP and Grounding DINO were pre-trained on.
UNSEEN_SPLIT_KEY = "split_GLIPunseen"
_RANGE_KEYS = ("img_to_first_box", "img_to_last_box", "img_to_first_rel", "img_to_last_rel")
# The column count of each HDF5 dataset, grouped into those with one row per image, per box and per relation.
_COLUMN_COUNTS = (
    dict.fromkeys(("split", *_RANGE_KEYS, UNSEEN_SPLIT_KEY), 1),
    {"boxes_1024": 4, "labels": 1},
    {"relationships": 2, "predicates": 1},
)


class Vg150Arrays:
    """The contents of an HDF5 file in the format of Xu et al. (2017).

    Attributes:
        path: The file.
        split: The split value of each image.
        unseen_split: The `UNSEEN_SPLIT_KEY` array, or None if the file has none.
        is_annotated: Whether each image has both boxes and relations.

    Raises:
        InputError: If the HDF5 file is corrupt, or an array is missing or has the wrong shape.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._arrays = path, _load_arrays(path)
        self.split, self.unseen_split = self._arrays["split"], self._arrays.get(UNSEEN_SPLIT_KEY)
        self.is_annotated = (self._arrays["img_to_first_box"] >= 0) & (self._arrays["img_to_first_rel"] >= 0)

    def get_annotations(
        self, row: int, long_side: int, object_names: Mapping[int, str], predicate_names: Mapping[int, str]
    ) -> tuple[tuple[Node, ...], tuple[Relation, ...]]:
        """Returns the objects and relations of one image.

        Args:
            row: The image's index in the file.
            long_side: The image's longer side in pixels, which boxes are scaled to.
            object_names: The name of each object label.
            predicate_names: The name of each predicate label.

        Raises:
            InputError: If a range, box, label or box index is invalid.
        """
        box_rows = self._get_row_range(row, "box", "labels")
        relation_rows = self._get_row_range(row, "rel", "predicates")
        centers, sizes = np.split(self._arrays["boxes_1024"][box_rows], 2, axis=1)
        is_valid_box = (np.isfinite(centers + sizes) & (sizes >= 0)).all(axis=1)
        self._check_rows("boxes_1024", box_rows, is_valid_box, "is not a valid (cx, cy, width, height) box")
        # Published results depend on top-left corners that are truncated to the file's integer type.
        top_left = (centers - sizes / 2).astype(centers.dtype)
        boxes_xyxy = np.hstack([top_left, top_left + sizes]).astype(float) / 1024 * long_side
        pairs = self._arrays["relationships"][relation_rows].astype(int) - box_rows.start
        self._check_rows(
            "relationships",
            relation_rows,
            ((pairs >= 0) & (pairs < len(boxes_xyxy))).all(axis=1),
            f"is outside its image's boxes, {box_rows.start} to {box_rows.stop - 1}",
        )
        names = self._get_names("labels", box_rows, object_names)
        predicates = self._get_names("predicates", relation_rows, predicate_names)
        subjects, objects = pairs.T.tolist()
        nodes = tuple(map(Node, names, map(tuple, boxes_xyxy.tolist())))
        return nodes, tuple(map(Relation, subjects, predicates, objects))

    def _get_row_range(self, row: int, key_suffix: str, target_key: str) -> slice:
        first_row = int(self._arrays[f"img_to_first_{key_suffix}"][row])
        last_row = int(self._arrays[f"img_to_last_{key_suffix}"][row])
        if not first_row <= last_row < len(self._arrays[target_key]):
            raise InputError(
                f"{self.path}, row {row}: img_to_last_{key_suffix}: {first_row} to {last_row} is not a "
                f"range of the {len(self._arrays[target_key]):,} {target_key}"
            )
        return slice(first_row, last_row + 1)

    def _get_names(self, key: str, rows: slice, names: Mapping[int, str]) -> list[str]:
        labels = self._arrays[key][rows].tolist()
        is_known = np.array([label in names for label in labels])
        self._check_rows(key, rows, is_known, "is not in the dictionaries")
        return [names[label] for label in labels]

    def _check_rows(self, key: str, rows: slice, is_valid: Bool[np.ndarray, " rows"], message: str) -> None:
        if not is_valid.all():
            row = rows.start + int(is_valid.argmin())
            raise InputError(f"{self.path}, row {row}: {key}: {self._arrays[key][row].tolist()} {message}")


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    keys = [key for group in _COLUMN_COUNTS for key in group]
    try:
        with h5py.File(path, "r") as file:
            arrays = {key: np.asarray(file[key]) for key in keys if key in file}
    except OSError as error:
        raise InputError(f"{path}: not a valid HDF5 file ({error}); download it again") from None
    if missing_keys := [key for key in keys if key not in arrays and key != UNSEEN_SPLIT_KEY]:
        raise InputError(f"{path} is missing {', '.join(missing_keys)}")
    for group in _COLUMN_COUNTS:
        row_count = len(arrays[next(iter(group))])
        for key in group.keys() & arrays.keys():
            if len(arrays[key]) != row_count or arrays[key].size != row_count * group[key]:
                raise InputError(
                    f"{path}: {key} has shape {arrays[key].shape}, not ({row_count}, {group[key]})"
                )
            if group[key] == 1:
                arrays[key] = arrays[key].ravel()
    return arrays
