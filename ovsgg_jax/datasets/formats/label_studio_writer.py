"""Writes Label Studio tasks with graphs as predictions, and the labeling config that they need."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from ovsgg_jax.datasets.formats.geometry import convert_box_to_xywh
from ovsgg_jax.datasets.formats.label_studio import LOCAL_FILES_PATH
from ovsgg_jax.datasets.formats.writing import JsonArrayWriter, Outputs, WriterContext, omit_none
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.graphs.jsonl import make_path_relativizer

_LOGGER = logging.getLogger(__name__)
_IMAGE_TAG_NAME, _LABELS_TAG_NAME = "image", "label"
_UNSUPPORTED_FIELDS = ("captions", "masks", "object ids", "track ids", "relation scores", "timestamps")


def write_files(outputs: Outputs, context: WriterContext) -> None:
    """Writes a list of tasks to each path of `outputs`, and a labeling config beside it, as NAME.xml.

    Args:
        outputs: The graphs of each file.
        context: Its `image_root`, by default the working directory, is Label Studio's document root.

    Raises:
        InputError: If an image is a video frame, or is outside the document root.
    """
    document_root = context.image_root or Path.cwd().resolve()
    get_relative_path = make_path_relativizer(document_root)
    class_names, predicates = dict.fromkeys(context.objects), dict.fromkeys(context.predicates)

    def get_image_url(graph: SceneGraph) -> str:
        if graph.image is None:
            return ""
        if graph.frame is not None:
            raise InputError(f"{graph.image}: a task cannot show a video frame. Save the frames as images")
        if Path(relative_path := get_relative_path(graph.image)).is_absolute():
            raise InputError(
                f"{graph.image} is outside {document_root}, so Label Studio cannot serve it. "
                "Set --image-root to a directory that contains all images"
            )
        return f"{LOCAL_FILES_PATH}?d={quote(relative_path)}"

    for path, graphs in outputs.items():
        with path.open("w", encoding="ascii") as file:
            tasks = JsonArrayWriter(file)
            for graph in graphs:
                context.count_dropped(graph, *_UNSUPPORTED_FIELDS)
                class_names |= dict.fromkeys(node.name for node in graph.objects)
                predicates |= dict.fromkeys(edge.predicate for edge in graph.relations)
                tasks.write_item(_build_task(graph, get_image_url(graph)))
            tasks.close_array()
    if not predicates:
        _LOGGER.warning(
            "Warning: the labeling config lists no predicates. To label relations, set --predicates"
        )
    for path in outputs:
        path.with_suffix(".xml").write_text(_format_config(class_names, predicates), encoding="utf-8")


def _build_task(graph: SceneGraph, image_url: str) -> dict[str, Any]:
    results = []
    for index, node in enumerate(graph.objects):
        sides = (graph.width, graph.height) * 2
        percentages = (
            100 * value / side for value, side in zip(convert_box_to_xywh(node.box), sides, strict=True)
        )
        geometry = dict(zip(("x", "y", "width", "height"), percentages, strict=True))
        results.append(
            omit_none(
                id=f"box{index}",
                type="rectanglelabels",
                from_name=_LABELS_TAG_NAME,
                to_name=_IMAGE_TAG_NAME,
                original_width=graph.width,
                original_height=graph.height,
                image_rotation=0,
                value=geometry | {"rotation": 0, "rectanglelabels": [node.name]},
                score=node.score,
            )
        )
    # Label Studio keeps only one relation per ordered pair, so that relation lists all the pair's predicates.
    pair_labels: dict[tuple[int, int], list[str]] = {}
    for edge in graph.relations:
        pair_labels.setdefault((edge.subject, edge.object), []).append(edge.predicate)
    results += [
        {
            "type": "relation",
            "from_id": f"box{subject}",
            "to_id": f"box{object_}",
            "direction": "right",
            "labels": labels,
        }
        for (subject, object_), labels in pair_labels.items()
    ]
    data = omit_none(
        image=image_url,
        image_path=graph.image,
        image_id=graph.id,
        image_width=graph.width,
        image_height=graph.height,
    )
    return {"data": data, "predictions": [{"model_version": "ovsgg", "result": results}]}


def _format_config(class_names: Iterable[str], predicates: Iterable[str]) -> str:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name=_IMAGE_TAG_NAME, value="$image", zoom="true")
    labels = ElementTree.SubElement(
        view, "RectangleLabels", name=_LABELS_TAG_NAME, toName=_IMAGE_TAG_NAME, canRotate="false"
    )
    for name in class_names:
        ElementTree.SubElement(labels, "Label", value=name)
    relations = ElementTree.SubElement(view, "Relations", choice="multiple")
    for predicate in predicates:
        ElementTree.SubElement(relations, "Relation", value=predicate)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode") + "\n"
