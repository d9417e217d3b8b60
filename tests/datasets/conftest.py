import json
from typing import NamedTuple

import h5py
import numpy as np
import pytest
from PIL import Image

from ovsgg_jax.cli import main
from ovsgg_jax.graphs import VG150_OBJECTS, VG150_PREDICATES


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs `ovsgg` with its arguments in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CommandResult(main(list(map(str, arguments))), *capsys.readouterr())


# Each annotation is (boxes, relations). Boxes are (name, cx, cy, w, h) at a long side of 1024.
# The class split `ovdr` holds "man", "arm" and "on" out of training.
TWO_OBJECTS = [("boat", 101, 100, 51, 41), ("bird", 120, 100, 60, 60)], [(1, "near", 0)]
FIVE_OBJECTS = (
    [
        ("man", 200, 200, 200, 200),
        ("boat", 300, 200, 200, 200),
        ("boat", 301, 200, 200, 200),  # a near duplicate
        ("bird", 400, 200, 100, 100),
        ("bag", 900, 50, 300, 101),  # starts at -0.5, ends past the edge, and overlaps nothing
    ],
    [(0, "near", 1), (3, "on", 1), (3, "near", 2), (3, "near", 2), (4, "above", 3)],
)
# The image id, `split`, `split_GLIPunseen` and annotations of each HDF5 row. Split 0 is train and 2 is test.
# `split_GLIPunseen` is -2 for a test image that is in the detector's pre-training data.
ROWS = [
    (1, 0, 0, ([], [])),
    (2, 0, 0, (TWO_OBJECTS[0], [])),
    (3, 0, 0, FIVE_OBJECTS),  # the first annotated training row, so it is the validation split
    (1593, 2, -2, TWO_OBJECTS),
    (1594, 0, 0, TWO_OBJECTS),
    (1595, 2, 2, FIVE_OBJECTS),
    (4618, 0, 0, FIVE_OBJECTS),
]


@pytest.fixture
def write_vg150(tmp_path):
    """A function that writes VG150's files. Each keyword transforms an HDF5 array, or omits it if None."""

    def write_files(**transforms):
        directory = tmp_path / "source"
        (annotation_directory := directory / "stanford_filtered").mkdir(parents=True)
        (directory / "VG_100K").mkdir()
        arrays = {"split": [row[1] for row in ROWS], "split_GLIPunseen": [row[2] for row in ROWS]}
        boxes, edges = [], []
        for image_id, _, _, (nodes, relations) in ROWS:
            pixels = np.random.default_rng(image_id).integers(256, size=(48, 64, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / "VG_100K" / f"{image_id}.jpg")
            for kind, previous, current in (("box", boxes, nodes), ("rel", edges, relations)):
                arrays.setdefault(f"img_to_first_{kind}", []).append(len(previous) if current else -1)
                arrays.setdefault(f"img_to_last_{kind}", []).append(
                    len(previous) + len(current) - 1 if current else -1
                )
            edges += [
                (len(boxes) + subject, len(boxes) + object_, VG150_PREDICATES.index(predicate) + 1)
                for subject, predicate, object_ in relations
            ]
            boxes += [(*box, VG150_OBJECTS.index(name) + 1) for name, *box in nodes]
        arrays["boxes_1024"], arrays["labels"] = np.split(np.array(boxes, np.int32), [4], axis=1)
        arrays["relationships"], arrays["predicates"] = np.split(np.array(edges, np.int32), [2], axis=1)
        with h5py.File(annotation_directory / "VG-SGG.h5", "w") as file:
            for key, array in arrays.items():
                if (transform := transforms.get(key, np.asarray)) is not None:
                    file[key] = transform(np.asarray(array))
        names = {"label_to_idx": VG150_OBJECTS, "predicate_to_idx": VG150_PREDICATES}
        labels = {key: {name: label for label, name in enumerate(value, 1)} for key, value in names.items()}
        (annotation_directory / "VG-SGG-dicts.json").write_text(json.dumps(labels))
        image_ids = sorted([1592, 1722, 4616, 4617, *(row[0] for row in ROWS)])
        images = [{"image_id": image_id, "width": 512, "height": 384, "url": ""} for image_id in image_ids]
        (annotation_directory / "image_data.json").write_text(json.dumps(images))
        return directory

    return write_files
