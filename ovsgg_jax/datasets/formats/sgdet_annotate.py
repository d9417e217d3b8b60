"""Reads the output of the SGDET-Annotate labeling tool.

It has one JSON file per image. labels.json and relationships.json map class names to ids.
"""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from ovsgg_jax.datasets.formats.geometry import convert_cxcywh_to_box
from ovsgg_jax.datasets.formats.image_lookup import ImageLookup
from ovsgg_jax.datasets.formats.json_records import read_json_document, read_json_object
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.splits import group_image_files
from ovsgg_jax.errors import InputError, prefix_errors
from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid

_LABELS_FILE, _PREDICATES_FILE, _ATTRIBUTES_FILE = "labels.json", "relationships.json", "attributes.json"
_LONG_SIDE = 1024  # `boxes_1024` refers to the image resized to this longer side.


@dataclass
class _Annotation:
    image_name: Annotated[str, Field(validation_alias="image-name")]
    width: PositiveInt
    height: PositiveInt
    boxes_1024: list[tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]]  # cx, cy, w, h
    labels: list[int]
    relationships: list[tuple[NonNegativeInt, NonNegativeInt]]
    predicates: list[int]
    attribute: list[list[int]] = field(default_factory=list)  # padded with 0


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads the per-image JSON files in `files`, with the class lists of the nearest parent directory."""
    images, dropped, log = ImageLookup(files), Counter[str](), ValidationLog()

    @functools.cache
    def read_names(directory: Path, file_name: str) -> Mapping[int, str]:
        # Each output directory has its own lists, and their numbering can differ.
        candidates = (parent / file_name for parent in (directory, *directory.resolve().parents))
        path = next(filter(Path.is_file, candidates), None) or files.require_file(file_name)
        return {label: name for _, name, label in read_json_object(path, int) if name.strip()}

    def get_names(labels: Sequence[int], directory: Path, file_name: str) -> list[str]:
        names = read_names(directory, file_name) if labels else {}
        if unknown_labels := [label for label in labels if label not in names]:
            raise InputError(f"{unknown_labels[0]} is not an id in {file_name}")
        return [names[label] for label in labels]

    def build_graph(path: Path) -> SceneGraph:
        entry = read_json_document(path, _Annotation)
        scale = max(entry.width, entry.height) / _LONG_SIDE
        with prefix_errors(str(path)):
            for key_a, key_b in (("boxes_1024", "labels"), ("relationships", "predicates")):
                if (count_a := len(getattr(entry, key_a))) != (count_b := len(getattr(entry, key_b))):
                    raise InputError(f"{key_a} has {count_a} entries, but {key_b} has {count_b}")
            names = get_names(entry.labels, path.parent, _LABELS_FILE)
            boxes = (convert_cxcywh_to_box(*(scale * value for value in box)) for box in entry.boxes_1024)
            nodes = tuple(map(Node, names, boxes))
            predicates = get_names(entry.predicates, path.parent, _PREDICATES_FILE)
            relations = tuple(
                Relation(subject, predicate, object_)
                for predicate, (subject, object_) in zip(predicates, entry.relationships, strict=True)
            )
            image = images.resolve_reference(entry.image_name, path.parent) if entry.image_name else None
        dropped["attributes, which graphs do not store"] += sum(
            label != 0 for row in entry.attribute for label in row
        )
        return SceneGraph(image, entry.width, entry.height, nodes, relations)

    paths = files.require_files(".json", excluded_names=(_LABELS_FILE, _PREDICATES_FILE, _ATTRIBUTES_FILE))
    splits = {
        split: skip_invalid(group, build_graph, log)
        for split, group in group_image_files(files, paths).items()
    }
    return SourceDataset("SGDET-Annotate", splits, dropped, log=log)
