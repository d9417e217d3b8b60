"""The annotations of a few thousand images as NumPy columns: one part of a `GraphTable`.

A shard is an ArrayRecord file of a prepared dataset, which contains many images.
"""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.graphs.image_identity import RECORD_PATH_PATTERN, resolve_image_path
from ovsgg_jax.storage.remote import is_remote_path

NameKind = Literal["objects", "predicates"]


@dataclasses.dataclass(frozen=True, eq=False)
class GraphChunk:
    """Consecutive graphs in columnar form, one row per graph. Filtering changes only the boolean masks.

    Attributes:
        image_files: The distinct image files or shards, as bytes relative to `directory`. Empty means none.
        file_indices: Each graph's index into `image_files`.
        identifiers: For each graph, JSON of its path within the shard, its `id` and its `frame`.
        sizes: Each image's width and height.
        object_offsets: The index of each graph's first object, followed by the total number of objects.
        relation_offsets: The same for relations.
        object_names: Each object's index into `GraphTable.names`.
        encoded_boxes: Each object's box, as `_encode_boxes` returns it.
        predicates: Each relation's index into `GraphTable.names`.
        pairs: Each relation's subject and object, as indices into this chunk's objects.
        graph_mask: False for a removed graph.
        object_mask: False for a removed object, which includes those of removed graphs.
        relation_mask: False for a removed relation, which includes those of removed objects.
        directory: The directory or URL that relative `image_files` start from. If empty, they stay relative.
        clips_boxes: Whether boxes are clipped to their image when they are read.
    """

    image_files: np.ndarray
    file_indices: Int[np.ndarray, " graphs"]
    identifiers: np.ndarray
    sizes: Int[np.ndarray, "graphs 2"]
    object_offsets: Int[np.ndarray, " graphs+1"]
    relation_offsets: Int[np.ndarray, " graphs+1"]
    object_names: Int[np.ndarray, " objects"]
    encoded_boxes: Shaped[np.ndarray, "objects 4"]
    predicates: Int[np.ndarray, " relations"]
    pairs: Int[np.ndarray, "relations 2"]
    graph_mask: Bool[np.ndarray, " graphs"]
    object_mask: Bool[np.ndarray, " objects"]
    relation_mask: Bool[np.ndarray, " relations"]
    directory: str = ""
    clips_boxes: bool = False

    @functools.cached_property
    def rows(self) -> Int[np.ndarray, " remaining_graphs"]:
        """The rows of the graphs that are not removed."""
        return np.flatnonzero(self.graph_mask)

    @property
    def object_rows(self) -> Int[np.ndarray, " objects"]:
        """The row of each object's graph."""
        return np.repeat(np.arange(len(self.sizes)), np.diff(self.object_offsets))

    @property
    def relation_rows(self) -> Int[np.ndarray, " relations"]:
        """The row of each relation's graph."""
        return np.repeat(np.arange(len(self.sizes)), np.diff(self.relation_offsets))

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Returns the columns and the masks, by field name."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}

    def get_names(self, kind: NameKind) -> tuple[Int[np.ndarray, " items"], Int[np.ndarray, " items"]]:
        """Returns the row and the name index of each remaining object or relation, depending on `kind`."""
        if kind == "objects":
            return self.object_rows[self.object_mask], self.object_names[self.object_mask]
        return self.relation_rows[self.relation_mask], self.predicates[self.relation_mask]

    def get_boxes(self) -> Float[np.ndarray, "objects 4"]:
        """Returns the (x1, y1, x2, y2) pixel coordinates of all objects, including removed ones."""
        boxes_xyxy = _decode_boxes(self.encoded_boxes)
        if not self.clips_boxes:
            return boxes_xyxy
        return _clip_boxes(boxes_xyxy, np.repeat(self.sizes, np.diff(self.object_offsets), axis=0))

    def get_image_file(self, file_index: int) -> str | None:
        """Returns the path of `image_files[file_index]`, or None if that entry is empty."""
        file = os.fsdecode(self.image_files[file_index])
        if not file or not self.directory or is_remote_path(file):
            return file or None
        if file.isascii() or is_remote_path(self.directory):
            return file if file.startswith("/") else f"{self.directory}/{file}"
        return resolve_image_path(file, Path(self.directory))  # Its Unicode form on disk may have changed.

    def apply_masks(
        self,
        *,
        graph_mask: Bool[np.ndarray, " graphs"] | bool = True,
        object_mask: Bool[np.ndarray, " objects"] | bool = True,
        relation_mask: Bool[np.ndarray, " relations"] | bool = True,
    ) -> Self:
        """Removes the items for which `graph_mask`, `object_mask` or `relation_mask` is False."""
        graphs = self.graph_mask & graph_mask
        objects = self.object_mask & object_mask & np.repeat(graphs, np.diff(self.object_offsets))
        relations = self.relation_mask & relation_mask & objects[self.pairs[:, 0]] & objects[self.pairs[:, 1]]
        return dataclasses.replace(self, graph_mask=graphs, object_mask=objects, relation_mask=relations)

    def build_graph(self, row: int, names: Sequence[str]) -> SceneGraph:
        """Returns the graph in `row`. `names` is `GraphTable.names`."""
        objects = slice(*self.object_offsets[row : row + 2].tolist())
        relations = slice(*self.relation_offsets[row : row + 2].tolist())
        boxes = _decode_boxes(self.encoded_boxes[objects])
        boxes = _clip_boxes(boxes, self.sizes[row]) if self.clips_boxes else boxes
        nodes = zip(self.object_names[objects].tolist(), boxes.tolist(), strict=True)
        edges = zip(
            (self.pairs[relations] - objects.start).tolist(),
            self.predicates[relations].tolist(),
            self.relation_mask[relations].tolist(),
            strict=True,
        )
        image_file = self.get_image_file(self.file_indices[row])
        record_path, image_id, frame = json.loads(self.identifiers[row])
        width, height = self.sizes[row].tolist()
        graph = SceneGraph(
            image_file and image_file + record_path,
            width,
            height,
            tuple(Node(names[name], tuple(box)) for name, box in nodes),
            tuple(Relation(pair[0], names[name], pair[1]) for pair, name, is_kept in edges if is_kept),
            id=image_id,
            frame=frame,
        )
        object_mask = self.object_mask[objects]
        # `keep` selects objects by index.
        return graph if object_mask.all() else graph.keep(np.flatnonzero(object_mask).tolist())


def build_chunk(graphs: Sequence[SceneGraph], name_indices: dict[str, int], directory: str) -> GraphChunk:
    """Converts graphs to columns.

    Args:
        graphs: The graphs, of which there must be at least one.
        name_indices: The index of each name in the table. New names are added to it.
        directory: Becomes `GraphChunk.directory`.
    """
    file_indices: dict[bytes, int] = {}
    graph_files, identifiers = [], []
    for graph in graphs:
        image = os.fspath(graph.image or "")
        file = match[1] if (match := RECORD_PATH_PATTERN.fullmatch(image)) else image
        stored_file = os.fsencode(file.removeprefix(f"{directory}/") if directory else file)
        graph_files.append(file_indices.setdefault(stored_file, len(file_indices)))
        identifiers.append(json.dumps([image[len(file) :], graph.id, graph.frame], default=int))

    def index_names(names: list[str]) -> Int[np.ndarray, " items"]:
        return np.array([name_indices.setdefault(name, len(name_indices)) for name in names], np.int32)

    nodes = [node for graph in graphs for node in graph.objects]
    edges = [edge for graph in graphs for edge in graph.relations]
    object_offsets = np.cumsum([0, *(len(graph.objects) for graph in graphs)], dtype=np.int32)
    relation_offsets = np.cumsum([0, *(len(graph.relations) for graph in graphs)], dtype=np.int32)
    pairs = np.array([(edge.subject, edge.object) for edge in edges], np.int32).reshape(-1, 2)
    return GraphChunk(
        image_files=np.array(list(file_indices), np.bytes_),
        file_indices=np.array(graph_files, np.int32),
        identifiers=np.array(identifiers, np.bytes_),
        sizes=np.array([(graph.width, graph.height) for graph in graphs], np.int32),
        object_offsets=object_offsets,
        relation_offsets=relation_offsets,
        object_names=index_names([node.name for node in nodes]),
        encoded_boxes=_encode_boxes(np.array([node.box for node in nodes], np.float64).reshape(-1, 4)),
        predicates=index_names([edge.predicate for edge in edges]),
        pairs=pairs + np.repeat(object_offsets[:-1], np.diff(relation_offsets))[:, None],
        graph_mask=np.ones(len(graphs), bool),
        object_mask=np.ones(len(nodes), bool),
        relation_mask=np.ones(len(edges), bool),
        directory=directory,
    )


def _encode_boxes(boxes_xyxy: Float[np.ndarray, "boxes 4"]) -> Shaped[np.ndarray, "boxes 4"]:
    """Returns int32 hundredths of a pixel if those are exact, as for most annotations, and otherwise float64.

    float32 would round the coordinates, and so change the batches of a resumed run.
    """
    with np.errstate(invalid="ignore"):  # An overflow fails the comparison.
        hundredths = np.rint(boxes_xyxy * 100).astype(np.int32)
    return hundredths if _decode_boxes(hundredths).tobytes() == boxes_xyxy.tobytes() else boxes_xyxy


def _decode_boxes(encoded_boxes: Shaped[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "boxes 4"]:
    return encoded_boxes / 100 if encoded_boxes.dtype == np.int32 else encoded_boxes


def _clip_boxes(
    boxes_xyxy: Float[np.ndarray, "boxes 4"], sizes: Int[np.ndarray, "*#boxes 2"]
) -> Float[np.ndarray, "boxes 4"]:
    # Unlike np.clip, this preserves -0.0, which the checksums of release 0.1.0 distinguish from 0.0.
    return np.minimum(np.where(boxes_xyxy < 0, 0.0, boxes_xyxy), np.concatenate([sizes, sizes], axis=-1))
