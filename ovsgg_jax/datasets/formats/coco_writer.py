"""Writes COCO instances, with the `rel_annotations` and `rel_categories` of the SGG-Benchmark toolkit."""

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ovsgg_jax.datasets.formats.geometry import COORDINATE_DECIMALS, convert_box_to_xywh
from ovsgg_jax.datasets.formats.writing import IdAllocator, JsonArrayWriter, Outputs, WriterContext, omit_none
from ovsgg_jax.graphs import Node, SceneGraph
from ovsgg_jax.graphs.jsonl import make_path_relativizer


class _CategoryIds(dict[str, int]):
    """Assigns category ids from 1, in order of lookup. SGG-Benchmark reserves 0 for the background."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__((name, category_id) for category_id, name in enumerate(names, start=1))

    def __missing__(self, name: str) -> int:
        return self.setdefault(name, len(self) + 1)


def write_files(outputs: Outputs, context: WriterContext) -> None:
    """Writes a COCO file to each path of `outputs`.

    All files have the same categories, which start with `context.objects` and `context.predicates`.
    """
    class_ids, predicate_ids = _CategoryIds(context.objects), _CategoryIds(context.predicates)
    for path, graphs in outputs.items():
        _write_annotations(path, graphs, class_ids, predicate_ids, context)
    for path in outputs:
        with path.open("a", encoding="ascii") as file:
            for key, ids in (("categories", class_ids), ("rel_categories", predicate_ids)):
                categories = [{"id": category_id, "name": name} for name, category_id in ids.items()]
                file.write(f',\n"{key}": {json.dumps(categories)}')
            file.write("}\n")


def _write_annotations(
    path: Path,
    graphs: Iterable[SceneGraph],
    class_ids: _CategoryIds,
    predicate_ids: _CategoryIds,
    context: WriterContext,
) -> None:
    """Writes the images, annotations and relations. `write_files` appends the categories."""
    get_image_path = make_path_relativizer(context.image_root or context.directory)
    image_ids, annotation_ids, relation_ids = IdAllocator(), IdAllocator(), IdAllocator()
    with (
        path.open("w", encoding="ascii") as file,
        tempfile.TemporaryFile("w+", dir=path.parent) as annotation_file,
        tempfile.TemporaryFile("w+", dir=path.parent) as relation_file,
    ):
        file.write('{"info": {}, "licenses": [],\n"images": ')
        images, annotations, relations = map(JsonArrayWriter, (file, annotation_file, relation_file))
        for graph in graphs:
            context.count_dropped(graph, "captions")
            image = _allocate_id_fields(image_ids, graph.id)
            image["file_name"] = graph.image and get_image_path(graph.image)
            images.write_item(
                image
                | omit_none(
                    width=graph.width, height=graph.height, frame=graph.frame, timestamp=graph.timestamp
                )
            )
            node_ids = []
            for node in graph.objects:
                fields = _allocate_id_fields(annotation_ids, node.id)
                node_ids.append(fields["id"])
                annotations.write_item(
                    fields
                    | {"image_id": image["id"], "category_id": class_ids[node.name]}
                    | _convert_node(node)
                )
            for edge in graph.relations:
                relations.write_item(
                    omit_none(
                        id=relation_ids.allocate_id(),
                        image_id=image["id"],
                        subject_id=node_ids[edge.subject],
                        predicate_id=predicate_ids[edge.predicate],
                        object_id=node_ids[edge.object],
                        score=edge.score,
                    )
                )
        for array in (images, annotations, relations):
            array.close_array()
        for key, array_file in (("annotations", annotation_file), ("rel_annotations", relation_file)):
            file.write(f',\n"{key}": ')
            array_file.seek(0)
            shutil.copyfileobj(array_file, file)


def _allocate_id_fields(allocator: IdAllocator, source_id: int | str | None) -> dict[str, Any]:
    coco_id = allocator.allocate_id(source_id)
    return {"id": coco_id} if coco_id == source_id else {"id": coco_id, "source_id": source_id}


def _convert_node(node: Node) -> dict[str, Any]:
    _, _, width, height = bbox = convert_box_to_xywh(node.box)
    return omit_none(
        bbox=bbox,
        area=round(width * height, COORDINATE_DECIMALS),
        iscrowd=0,
        score=node.score,
        track_id=node.track_id,
        segmentation=node.mask and dataclasses.asdict(node.mask),
    )
