"""A synthetic dataset in VG150's file format, with very small images."""

import io
import json
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from ovsgg_jax.datasets.formats.vg150 import PUBLISHED_COUNTS
from ovsgg_jax.graphs import VG150_OBJECTS, VG150_PREDICATES

_BOXES_PER_IMAGE, _RELATIONS_PER_IMAGE = 12, 6
_VISUAL_GENOME_IMAGE_COUNT = 108_073


def write_vg150(directory: Path, image_count: int) -> None:
    """Writes the dataset in `directory`, with VG150's splits scaled to `image_count` source images."""
    # The unseen test images are those that Grounding DINO was not pre-trained on.
    unseen_test_count = PUBLISHED_COUNTS["unseen test"]
    seen_test_count = PUBLISHED_COUNTS["test"] - unseen_test_count
    split_sizes = [
        round(image_count / _VISUAL_GENOME_IMAGE_COUNT * count)
        for count in (PUBLISHED_COUNTS["train and validation"], unseen_test_count, seen_test_count)
    ]
    _write_annotations(directory / "VG-SGG.h5", split_sizes)

    vocabularies = {"label_to_idx": VG150_OBJECTS, "predicate_to_idx": VG150_PREDICATES}
    labels = {
        key: {name: label for label, name in enumerate(names, 1)} for key, names in vocabularies.items()
    }
    (directory / "VG-SGG-dicts.json").write_text(json.dumps(labels))

    records = [{"image_id": 10_000 + row, "width": 800, "height": 600} for row in range(sum(split_sizes))]
    (directory / "image_data.json").write_text(json.dumps(records))
    jpeg_buffer = io.BytesIO()
    Image.new("RGB", (32, 24)).save(jpeg_buffer, "JPEG")
    for record in records:
        (directory / f"{record['image_id']}.jpg").write_bytes(jpeg_buffer.getvalue())


def _write_annotations(path: Path, split_sizes: list[int]) -> None:
    rng, rows = np.random.default_rng(0), np.arange(sum(split_sizes))
    box_count = len(rows) * _BOXES_PER_IMAGE
    with h5py.File(path, "w") as file:
        file["split"] = np.repeat([0, 2, 2], split_sizes)
        file["split_GLIPunseen"] = np.repeat([0, 2, -2], split_sizes)
        for kind, count_per_image in (("box", _BOXES_PER_IMAGE), ("rel", _RELATIONS_PER_IMAGE)):
            file[f"img_to_first_{kind}"] = rows * count_per_image
            file[f"img_to_last_{kind}"] = (rows + 1) * count_per_image - 1
        file["boxes_1024"] = rng.integers(150, 300, (box_count, 4), np.int32)
        file["labels"] = rng.integers(1, 151, (box_count, 1))
        box_offsets = np.repeat(rows * _BOXES_PER_IMAGE, _RELATIONS_PER_IMAGE)[:, None]
        file["relationships"] = box_offsets + rng.integers(_BOXES_PER_IMAGE, size=(len(box_offsets), 2))
        file["predicates"] = rng.integers(1, 51, box_offsets.shape)
