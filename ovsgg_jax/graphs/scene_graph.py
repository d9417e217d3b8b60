"""`SceneGraph`, the type of ground truth, predictions and input boxes.

The type annotations are also the schema of a graph file. They are validated when a file is read, but not
when a graph is constructed in Python.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, FiniteFloat, NonNegativeInt, PositiveInt

from ovsgg_jax.errors import escape_unprintable
from ovsgg_jax.graphs.masks import Mask
from ovsgg_jax.graphs.names import normalize_name
from ovsgg_jax.graphs.relation_table import build_dataframe

if TYPE_CHECKING:
    import networkx
    import pandas
    import PIL.Image

    from ovsgg_jax.datasets.images import ImageInput

Name = Annotated[str, Field(pattern=r"\S")]
Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
"""x1, y1, x2, y2 in pixels of the image, after its EXIF orientation is applied."""
Triplet = tuple[str, str, str]
"""The names of a subject, a predicate and an object."""


def _parse_optional_mask(value: Any) -> Any:
    """Returns `value` if it is a run-length encoding, or None for any other value, such as a file name."""
    is_run_length = isinstance(value, dict) and value.keys() >= {"size", "counts"}
    return value if is_run_length or isinstance(value, Mask) else None


def _parse_optional_timestamp(value: Any) -> Any:
    """Returns `value` if it is a finite number, or None for any other value, such as a date string."""
    return value if type(value) is int or (isinstance(value, float) and math.isfinite(value)) else None


@dataclass(frozen=True, slots=True)
class Node:
    """An object in an image. Ground-truth objects have no score.

    `id`, `track_id` and `mask` are stored and returned, but no model reads them, and relations refer to
    objects by index. Derive a node with `dataclasses.replace`, which preserves them.
    """

    name: Name
    box: Box
    score: FiniteFloat | None = None
    id: int | str | None = None
    track_id: int | str | None = None
    mask: Annotated[Mask | None, BeforeValidator(_parse_optional_mask)] = None

    def __repr__(self) -> str:
        """Omits unset optional fields. Stored results contain a hash of this text: do not change it."""
        suffix = _format_optional_fields(id=self.id, track_id=self.track_id, mask=self.mask)
        return f"Node(name={self.name!r}, box={self.box!r}, score={self.score!r}{suffix})"


@dataclass(frozen=True, slots=True)
class Relation:
    """A directed edge between two indices into `SceneGraph.objects`, with its final ranking score."""

    subject: NonNegativeInt
    predicate: Name
    object: NonNegativeInt
    score: FiniteFloat | None = None


@dataclass(frozen=True, slots=True)
class SceneGraph:
    """The objects of one image, or of one `frame` of a video, and the relations between them.

    `timestamp` is the frame's time in seconds since the first frame of the video.
    """

    image: Annotated[str | None, Field(default=None)]
    width: PositiveInt
    height: PositiveInt
    objects: tuple[Node, ...] = ()
    relations: tuple[Relation, ...] = ()
    id: int | str | None = None
    captions: tuple[str, ...] = ()
    frame: NonNegativeInt | None = None
    timestamp: Annotated[float | None, BeforeValidator(_parse_optional_timestamp)] = None

    def __repr__(self) -> str:
        """Omits an unset `timestamp`. Stored results contain a hash of this text: do not change it."""
        return (
            f"SceneGraph(image={self.image!r}, width={self.width!r}, height={self.height!r}, "
            f"objects={self.objects!r}, relations={self.relations!r}, id={self.id!r}, "
            f"captions={self.captions!r}, frame={self.frame!r}"
            f"{_format_optional_fields(timestamp=self.timestamp)})"
        )

    def __str__(self) -> str:
        labels, lines = self.format_labels(), []
        for relation in self.relations:
            score = "" if relation.score is None else f" ({relation.score:.3f})"
            triplet = (
                labels[relation.subject],
                escape_unprintable(relation.predicate),
                labels[relation.object],
            )
            lines.append(" - ".join(triplet) + score)
        lines = lines or ["(no relations)"]
        if unrelated_indices := self.get_unrelated_indices():
            lines.append("Unrelated: " + ", ".join(labels[index] for index in unrelated_indices))
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_jpeg_(self) -> bytes | None:
        return self.draw()._repr_jpeg_()

    def draw(
        self,
        photo: "ImageInput | None" = None,
        *,
        novel: Iterable[str] | Callable[[str], bool] = (),
        top_k: int = 20,
    ) -> "PIL.Image.Image":
        """Draws the boxes on the image, beside a diagram of the relations.

        Args:
            photo: The background image: a path, PIL image or array. The default is the file at `self.image`,
                or a blank background if that is unreadable.
            novel: The class names to draw with dashed lines, to mark them as held out of training, or a
                function such as `model.is_novel`.
            top_k: The maximum number of relations to draw.
        """
        from ovsgg_jax.visualization.drawing import draw_graph

        return draw_graph(self, photo, novel, top_k)

    def to_networkx(self) -> "networkx.MultiDiGraph":
        """Returns a NetworkX graph whose nodes are indices into `objects`.

        Fields that are not None become graph, node and edge attributes, except `mask` and `captions`.
        A node's `box` becomes the attributes `x1`, `y1`, `x2` and `y2`.
        """
        import networkx

        def get_attributes(item: object, *names: str) -> dict[str, Any]:
            return {name: value for name in names if (value := getattr(item, name)) is not None}

        graph_attributes = get_attributes(self, "image", "width", "height", "id", "frame", "timestamp")
        graph = networkx.MultiDiGraph(**graph_attributes)
        for index, node in enumerate(self.objects):
            # Four numbers, because GraphML and GEXF cannot store a tuple.
            coordinates = dict(zip(("x1", "y1", "x2", "y2"), map(float, node.box), strict=True))
            graph.add_node(index, **get_attributes(node, "name", "score", "id", "track_id"), **coordinates)
        for edge in self.relations:
            graph.add_edge(edge.subject, edge.object, **get_attributes(edge, "predicate", "score"))
        return graph

    def to_dataframe(self) -> "pandas.DataFrame":
        """Returns one row per relation, with the names, boxes, scores and ids of its subject and object.

        Raises:
            InputError: If pandas is not installed.
        """
        return build_dataframe(self)

    def format_labels(self) -> list[str]:
        """Returns each object's display label: its name, with a number if other objects have that name.

        If the objects have distinct integer track ids, every label has that number, so it is the same in
        all frames of a video.
        """
        if len({node.track_id for node in self.objects if isinstance(node.track_id, int)}) == len(
            self.objects
        ):
            return [f"{escape_unprintable(node.name)} #{node.track_id}" for node in self.objects]
        keys = [normalize_name(node.name) for node in self.objects]
        total_counts, running_counts, labels = Counter(keys), Counter[str](), []
        for node, key in zip(self.objects, keys, strict=True):
            running_counts[key] += 1
            labels.append(
                escape_unprintable(node.name) + (f" #{running_counts[key]}" if total_counts[key] > 1 else "")
            )
        return labels

    def get_unrelated_indices(self) -> list[int]:
        """Returns the indices of the objects that are in no relation."""
        related_indices = {index for edge in self.relations for index in (edge.subject, edge.object)}
        return [index for index in range(len(self.objects)) if index not in related_indices]

    def triplet(self, relation: Relation) -> Triplet:
        """Returns the names of the subject, predicate and object of `relation`."""
        return self.objects[relation.subject].name, relation.predicate, self.objects[relation.object].name

    def keep(self, objects: Iterable[int]) -> Self:
        """Returns the subgraph of the indices `objects`, in that order, with the relations among them."""
        new_indices = {old: new for new, old in enumerate(dict.fromkeys(objects))}
        relations = tuple(
            Relation(new_indices[edge.subject], edge.predicate, new_indices[edge.object], edge.score)
            for edge in self.relations
            if edge.subject in new_indices and edge.object in new_indices
        )
        return replace(self, objects=tuple(self.objects[old] for old in new_indices), relations=relations)

    def without(self, objects: Iterable[str] = (), predicates: Iterable[str] = ()) -> Self:
        """Returns the graph without the classes `objects` and their relations, and without `predicates`."""
        object_keys, predicate_keys = set(map(normalize_name, objects)), set(map(normalize_name, predicates))
        relations = tuple(
            edge for edge in self.relations if normalize_name(edge.predicate) not in predicate_keys
        )
        indices = (
            index for index, node in enumerate(self.objects) if normalize_name(node.name) not in object_keys
        )
        return replace(self, relations=relations).keep(indices)


def _format_optional_fields(**fields: object) -> str:
    return "".join(f", {name}={value!r}" for name, value in fields.items() if value is not None)
