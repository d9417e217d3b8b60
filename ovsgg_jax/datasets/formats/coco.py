"""Reads COCO: selects the annotation files, and reads captions. `coco_instances` reads boxes.

A SOURCE is a file or directory on the command line. `ids_are_row_numbers` means that the image ids are only
sequential record numbers, so equal ids in two files do not identify the same image.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from ovsgg_jax.datasets.formats.coco_instances import CocoId, InstancesReader, read_image_ids
from ovsgg_jax.datasets.formats.image_lookup import ImageLookup
from ovsgg_jax.datasets.formats.json_records import is_json_array, read_json_array
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.splits import chain_files, group_dataset_files
from ovsgg_jax.datasets.leaks import are_row_numbers
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.graphs.format_detection import detect_format
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

_UNSUPPORTED_PREFIXES = ("panoptic_", "stuff_", "person_keypoints_", "image_info_")


@dataclass
class CocoImage:
    """An entry of `images`."""

    id: CocoId
    file_name: str


@dataclass
class _CocoImageWithSize(CocoImage):
    width: PositiveInt
    height: PositiveInt


@dataclass
class _Annotation:
    image_id: CocoId
    caption: str | None


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads the explicitly passed COCO files in `files`. In a directory, it prefers captions to boxes."""
    paths = files.require_files(".json")
    if not files.explicit_files:
        paths = [path for path in paths if not path.name.startswith(_UNSUPPORTED_PREFIXES)] or paths
    box_paths = [path for path in paths if not path.name.startswith("captions_")]
    if len(box_paths) < len(paths) and not (files.explicit_files and box_paths):
        return _read_caption_dataset(
            files, has_boxes=any(path.name.startswith("instances_") for path in box_paths)
        )
    if not files.explicit_files:
        paths = [path for path in paths if detect_format(path) == "coco"] or paths
    return _read_box_dataset(files, paths)


def _read_box_dataset(files: FileIndex, paths: Sequence[Path]) -> SourceDataset:
    dropped, log = Counter[str](), ValidationLog()
    reader = InstancesReader(ImageLookup(files), dropped, log)
    results_paths = list(filter(is_json_array, paths))
    instances_paths = [path for path in paths if path not in results_paths]
    if not results_paths:
        split_paths = group_dataset_files(files, paths)
        splits = chain_files(split_paths, reader.read_file)
        ids_are_row_numbers = files.requires_images and all(
            are_row_numbers(read_image_ids(path)) for path in split_paths.get("train", ())
        )
        return SourceDataset("COCO", splits, dropped, log=log, ids_are_row_numbers=ids_are_row_numbers)
    if len(results_paths) != 1 or len(instances_paths) != 1 or not files.explicit_files:
        raise InputError(
            f"{results_paths[0]} is a list, like COCO's detection results. To read it, pass it as a "
            "SOURCE with the COCO file that lists its images and categories. Otherwise pass only other files"
        )
    split_paths = group_dataset_files(files, instances_paths)
    splits = chain_files(split_paths, lambda path: reader.read_file(path, results_paths[0]))
    return SourceDataset("COCO detection results", splits, dropped, log=log)


def _read_caption_dataset(files: FileIndex, *, has_boxes: bool) -> SourceDataset:
    dropped, log = Counter[str](), ValidationLog()
    warnings = (
        ["reading the captions. To read boxes instead, pass the instances files as SOURCEs"]
        if has_boxes
        else []
    )
    split_files = files.find_files(train=["captions_train*.json"], validation=["captions_val*.json"])
    splits = {split: _read_graphs(path, files, dropped, log) for split, path in split_files.items()}
    ids_are_row_numbers = "train" in split_files and are_row_numbers(
        image.id for _, image in read_json_array(split_files["train"], CocoImage, "images", ValidationLog())
    )
    return SourceDataset(
        "COCO captions", splits, dropped, warnings=warnings, log=log, ids_are_row_numbers=ids_are_row_numbers
    )


def read_coco_captions[Image: CocoImage](
    path: Path, schema: type[Image], log: ValidationLog | None = None
) -> Iterator[tuple[Image, list[str]]]:
    """Returns each image of a COCO file with its stripped captions, which may be blank.

    Args:
        path: The annotation file.
        schema: The type of its `images` entries.
        log: If set, invalid entries are skipped and logged. Otherwise the first raises InputError.
    """
    images = [image for _, image in read_json_array(path, schema, "images", log)]
    captions: dict[int | str, list[str]] = {image.id: [] for image in images}

    def check_image_id(record: tuple[str, _Annotation]) -> _Annotation:
        location, annotation = record
        if annotation.image_id not in captions:
            raise InputError(f"{location}: image_id: {annotation.image_id} is not an id in the 'images' list")
        return annotation

    for annotation in skip_invalid(
        read_json_array(path, _Annotation, "annotations", log), check_image_id, log
    ):
        captions[annotation.image_id].append((annotation.caption or "").strip())
    return ((image, captions[image.id]) for image in images)


def _read_graphs(
    path: Path, files: FileIndex, dropped: Counter[str], log: ValidationLog
) -> Iterator[SceneGraph]:
    for image, captions in read_coco_captions(path, _CocoImageWithSize, log):
        dropped["blank captions"] += captions.count("")
        image_path = files.find_image(image.file_name)
        yield SceneGraph(
            image_path, image.width, image.height, id=image.id, captions=tuple(filter(None, captions))
        )
