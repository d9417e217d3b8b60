"""Reads VG150 as Xu et al. (2017) published it: VG-SGG.h5, its dictionaries, and image_data.json.

VG150 is the subset of Visual Genome with 150 object classes and 50 predicates. Its "unseen" test images are
those that are absent from the pre-training data of the Grounding DINO detector. OvSGTR tests only on these.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int

from ovsgg_jax.datasets.formats.json_records import read_json_array, read_json_object
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.vg150_hdf5 import TEST_SPLIT, TRAIN_SPLIT, UNSEEN_SPLIT_KEY, Vg150Arrays
from ovsgg_jax.datasets.formats.vg_common import IMAGE_DATA_FILE, ImageMetadata, correct_image_size
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import VG150_OBJECTS, VG150_PREDICATES, SceneGraph
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

H5_FILES = ("VG-SGG.h5", "VG-SGG-with-attri.h5")
GLIP_FILE = "final_mixed_train_no_coco.json"  # Lists pre-training images of GLIP and Grounding DINO.
DEFAULT_VALIDATION_IMAGE_COUNT = 5000
PUBLISHED_COUNTS = {"rows": 108_073, "train and validation": 75_651, "test": 32_422, "unseen test": 17_985}
# Visual Genome lists these images, but the HDF5 file has no row for them.
_CORRUPT_IMAGE_IDS = (1592, 1722, 4616, 4617)


@dataclass
class _GlipImage:
    file_name: str
    data_source: str


def read_dataset(
    files: FileIndex, validation_image_count: int = DEFAULT_VALIDATION_IMAGE_COUNT
) -> SourceDataset:
    """Reads VG150, or another dataset in its format.

    The test split excludes the images of Grounding DINO's pre-training, if the files identify them.

    Args:
        files: The annotation files and images.
        validation_image_count: How many of the first annotated training images form the validation split.
    """
    arrays, images = load_arrays_and_images(files)
    object_names, predicate_names = _read_class_names(files)
    unseen_mask = _compute_unseen_mask(arrays, images, files.find_file(GLIP_FILE))
    split_rows = get_split_rows(arrays, validation_image_count)
    if not len(split_rows["train"]) and len(split_rows["validation"]):
        raise InputError(
            f"{arrays.path}: --validation-images must be less than the number of annotated training images "
            f"({len(split_rows['validation']):,}); got {validation_image_count:,}"
        )
    unused_count = len(images) - sum(map(len, split_rows.values()))
    dropped_counts = Counter({"images with no box or no relation, or in no split": unused_count})
    # Other datasets use this format too, some with VG150's classes.
    is_vg150 = (
        set(object_names.values()) == set(VG150_OBJECTS)
        and set(predicate_names.values()) == set(VG150_PREDICATES)
        and (
            unseen_mask is not None
            or len(images) == PUBLISHED_COUNTS["rows"]
            or all(image.url is not None for image in images)
        )
    )

    dataset_name, test_note, warnings = "VG150" if is_vg150 else "HDF5 data", "", []
    # In these notes, "saw" means "was pre-trained on". They are stored in metadata.json, and the
    # `ovsgg_jax.tables` package compares them as strings, so they cannot be reworded.
    if unseen_mask is not None:
        test_note = f"without the images that Grounding DINO saw ({UNSEEN_SPLIT_KEY})"
        is_unseen = unseen_mask[split_rows["test"]]
        dropped_counts["test images that Grounding DINO saw"] = int((~is_unseen).sum())
        split_rows["test"] = split_rows["test"][is_unseen]
    elif is_vg150:
        test_note = "with the images that Grounding DINO saw in pre-training"
        warnings.append(
            f"the test split is not OvSGTR's: {arrays.path.name} has no {UNSEEN_SPLIT_KEY}. To exclude the "
            f"images in Grounding DINO's pre-training data, add GLIP's {GLIP_FILE} as a SOURCE"
        )
    if is_vg150 and (mismatches := _find_count_mismatches(arrays, unseen_mask)):
        dataset_name = "VG150 (not the published image counts)"
        warnings.append(f"the image counts are not the published ones: {'; '.join(mismatches)}")

    log, corrected_counts = ValidationLog(), Counter[str]()

    def parse_row(row: int) -> tuple[ImageMetadata, SceneGraph]:
        image = images[row]
        long_side = max(image.width, image.height)
        nodes, relations = arrays.get_annotations(row, long_side, object_names, predicate_names)
        return image, SceneGraph(None, image.width, image.height, nodes, relations, image.image_id)

    def build_graphs(rows: Int[np.ndarray, " images"]) -> Iterator[SceneGraph]:
        for image, graph in skip_invalid(rows.tolist(), parse_row, log):
            graph = replace(graph, image=files.find_image(image.image_name))
            yield correct_image_size(graph, corrected_counts, scale_boxes=True)

    splits = {split: build_graphs(rows) for split, rows in split_rows.items()}
    return SourceDataset(
        dataset_name, splits, dropped_counts, corrected_counts, {"test": test_note}, warnings, log
    )


def load_arrays_and_images(files: FileIndex) -> tuple[Vg150Arrays, list[ImageMetadata]]:
    """Returns the HDF5 file in `files`, and the entry of image_data.json for each of its rows.

    Raises:
        InputError: If either file is missing, or their image counts differ.
    """
    arrays, path = Vg150Arrays(files.require_file(*H5_FILES)), files.require_file(IMAGE_DATA_FILE)
    images = [image for _, image in read_json_array(path, ImageMetadata)]
    if len(images) != len(arrays.split):
        images = [image for image in images if image.image_id not in _CORRUPT_IMAGE_IDS]
    if len(images) != len(arrays.split):
        raise InputError(
            f"{path} lists {len(images):,} valid images, but {arrays.path} has {len(arrays.split):,} rows"
        )
    return arrays, images


def get_split_rows(arrays: Vg150Arrays, validation_image_count: int) -> dict[str, Int[np.ndarray, " images"]]:
    """Returns each split's annotated rows in `arrays`. Validation has the first `validation_image_count`."""
    train_rows, test_rows = (
        np.flatnonzero(arrays.is_annotated & (arrays.split == value)) for value in (TRAIN_SPLIT, TEST_SPLIT)
    )
    return {
        "train": train_rows[validation_image_count:],
        "validation": train_rows[:validation_image_count],
        "test": test_rows,
    }


def _read_class_names(files: FileIndex) -> list[Mapping[int, str]]:
    """Returns the object names and the predicate names, each by label."""
    path = files.require_file("VG-SGG-dicts.json", "VG-SGG-dicts-with-attri.json")
    return [
        {label: name for _, name, label in read_json_object(path, int, key)}
        for key in ("label_to_idx", "predicate_to_idx")
    ]


def _compute_unseen_mask(
    arrays: Vg150Arrays, images: Sequence[ImageMetadata], glip_path: Path | None
) -> Bool[np.ndarray, " images"] | None:
    """Returns a mask of the test images absent from the detector's pre-training data, or None if unknown."""
    if arrays.unseen_split is not None:
        return arrays.unseen_split == TEST_SPLIT
    if glip_path is None:
        return None
    pretraining_names = {
        image.file_name
        for _, image in read_json_array(glip_path, _GlipImage, "images")
        if image.data_source == "vg"
    }
    is_unseen = np.array([f"{image.image_id}.jpg" not in pretraining_names for image in images])
    return (arrays.split == TEST_SPLIT) & is_unseen


def _find_count_mismatches(arrays: Vg150Arrays, unseen_mask: Bool[np.ndarray, " images"] | None) -> list[str]:
    counts = {
        "rows": len(arrays.split),
        "train and validation": int((arrays.split == TRAIN_SPLIT).sum()),
        "test": int((arrays.split == TEST_SPLIT).sum()),
    }
    if unseen_mask is not None:
        counts["unseen test"] = int(unseen_mask.sum())
    return [
        f"{count:,} {key} instead of {PUBLISHED_COUNTS[key]:,}"
        for key, count in counts.items()
        if count != PUBLISHED_COUNTS[key]
    ]
