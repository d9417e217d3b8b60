"""Reads GQA's scene graphs. Those of its test split are not public."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import PositiveInt

from ovsgg_jax.datasets.formats.json_records import read_json_object
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.datasets.formats.vg_common import XywhBox
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.graphs.scene_graph import Name
from ovsgg_jax.graphs.validation import ValidationLog, skip_invalid


@dataclass
class _GqaRelation:
    name: Name
    object: int | str


@dataclass
class _GqaObject(XywhBox):
    name: Name
    relations: tuple[_GqaRelation, ...]
    attributes: tuple[str, ...] = ()


@dataclass
class _GqaScene:
    width: PositiveInt
    height: PositiveInt
    objects: dict[str, _GqaObject]


def read_dataset(files: FileIndex) -> SourceDataset:
    """Reads train_sceneGraphs.json and val_sceneGraphs.json from `files`."""
    dropped, log = Counter[str](), ValidationLog()
    split_files = files.find_files(
        train=["train_sceneGraphs.json", "sceneGraphs.json"], validation=["val_sceneGraphs.json"]
    )
    splits = {split: _read_graphs(path, files, dropped, log) for split, path in split_files.items()}
    return SourceDataset("GQA", splits, dropped, log=log)


def _read_graphs(
    path: Path, files: FileIndex, dropped: Counter[str], log: ValidationLog
) -> Iterator[SceneGraph]:
    def parse_scene(record: tuple[str, str, _GqaScene]) -> SceneGraph:
        location, image_id, scene = record
        object_indices = {object_id: index for index, object_id in enumerate(scene.objects)}
        relations = []
        for object_id, entry in scene.objects.items():
            dropped["attributes, which graphs do not store"] += len(entry.attributes)
            for index, edge in enumerate(entry.relations):
                if str(edge.object) not in object_indices:
                    field = f"objects.{object_id}.relations[{index}].object"
                    raise InputError(f"{location}: {field}: there is no {edge.object}")
                relations.append(
                    Relation(object_indices[object_id], edge.name, object_indices[str(edge.object)])
                )
        nodes = tuple(Node(entry.name, entry.xyxy) for entry in scene.objects.values())
        return SceneGraph(None, scene.width, scene.height, nodes, tuple(relations), image_id)

    for graph in skip_invalid(read_json_object(path, _GqaScene, log=log), parse_scene, log):
        yield replace(graph, image=files.find_image(f"{graph.id}.jpg"))
