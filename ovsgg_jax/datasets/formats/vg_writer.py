"""Writes Visual Genome's image_data.json, objects.json and relationships.json."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from ovsgg_jax.datasets.formats.geometry import convert_box_to_xywh
from ovsgg_jax.datasets.formats.vg_common import IMAGE_DATA_FILE
from ovsgg_jax.datasets.formats.writing import IdAllocator, JsonArrayWriter, Outputs, WriterContext, omit_none
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.graphs.jsonl import make_path_relativizer

_UNSUPPORTED_FIELDS = (
    *("captions", "masks", "object ids", "track ids"),
    *("object scores", "relation scores", "frame numbers", "timestamps"),
)


def write_files(outputs: Outputs, context: WriterContext) -> None:
    """Writes the three files into each directory of `outputs`. `context` receives the dropped counts."""
    for directory, graphs in outputs.items():
        directory.mkdir(exist_ok=True)
        _write_directory(directory, graphs, context)


def _write_directory(directory: Path, graphs: Iterable[SceneGraph], context: WriterContext) -> None:
    get_image_path = make_path_relativizer(context.image_root or context.directory)
    image_ids, object_ids, relationship_ids = IdAllocator(), IdAllocator(), IdAllocator()
    with contextlib.ExitStack() as stack:
        images, objects, relationships = arrays = [
            JsonArrayWriter(stack.enter_context((directory / name).open("w", encoding="ascii")))
            for name in (IMAGE_DATA_FILE, "objects.json", "relationships.json")
        ]
        for graph in graphs:
            context.count_dropped(graph, *_UNSUPPORTED_FIELDS)
            image_id = image_ids.allocate_id(
                int(graph.id) if str(graph.id).isdecimal() and graph.id else graph.id
            )
            context.dropped["image ids that are not unique integers"] += graph.id is not None and str(
                graph.id
            ) != str(image_id)
            file_name = graph.image and get_image_path(graph.image)
            images.write_item(
                omit_none(image_id=image_id, width=graph.width, height=graph.height, file_name=file_name)
            )
            entries = [
                {"object_id": object_ids.allocate_id(), "names": [node.name], "synsets": []}
                | dict(zip("xywh", convert_box_to_xywh(node.box), strict=True))
                for node in graph.objects
            ]
            objects.write_item({"image_id": image_id, "objects": entries})
            edges = [
                {
                    "relationship_id": relationship_ids.allocate_id(),
                    "predicate": edge.predicate,
                    "synsets": [],
                    "subject": entries[edge.subject],
                    "object": entries[edge.object],
                }
                for edge in graph.relations
            ]
            relationships.write_item({"image_id": image_id, "relationships": edges})
        for array in arrays:
            array.close_array()
