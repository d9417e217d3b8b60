"""Graph validation, shared by every reader and command. docs/reference/graph-format.md lists the rules.

A box outside the image is dropped. Any other violation makes the whole graph invalid.

- `validate_graph` applies all rules to one graph, from any source.
- `ValidationLog` collects the invalid records and dropped boxes of a run that continues without them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.scene_graph import Box, SceneGraph

MAX_OBJECTS = 2_000
MAX_RELATIONS = 500_000  # 100 boxes with all 50 VG150 predicates on every pair make 495,000.
MAX_IMAGE_SIDE = 1_000_000
MAX_COORDINATE_RATIO = 10  # The largest coordinate, in multiples of the image's longer side.
_MAX_NORMALIZED_COORDINATE = 1.5  # Normalized coordinates can slightly exceed 1.

DROPPED_BOXES = "boxes outside their image"
DROPPED_RELATIONS = "relations of boxes outside their image"


class ValidationLog:
    """The invalid records and dropped boxes of one pass over some input.

    Args:
        on_error: Called with each invalid record's error, for example `SkippedInputLog().record`.

    Attributes:
        errors: The message of each invalid record. A command exits with status 1 if there is any.
        dropped: How many boxes and relations were dropped from valid records, by description.
    """

    def __init__(self, on_error: Callable[[InputError], None] | None = None) -> None:
        self.errors: list[str] = []
        self.dropped: Counter[str] = Counter()
        self._on_error = on_error

    def add_error(self, error: InputError) -> None:
        """Records the `error` of an invalid record, and passes it to `on_error`."""
        self.errors.append(str(error))
        if self._on_error is not None:
            self._on_error(error)

    def format_dropped(self) -> str:
        """Returns text such as '2 boxes outside their image', or '' if nothing was dropped."""
        return format_counts(self.dropped)


def format_counts(counts: Counter[str]) -> str:
    """Formats the nonzero `counts`, as in '2 boxes, 1,000 relations'."""
    return ", ".join(f"{count:,} {description}" for description, count in counts.items() if count)


def skip_invalid[Raw, Parsed](
    records: Iterable[Raw], parse: Callable[[Raw], Parsed], log: ValidationLog | None
) -> Iterator[Parsed]:
    """Parses the records of one file, skipping invalid ones.

    Args:
        records: The unparsed records.
        parse: Parses one record, and raises InputError if it is invalid.
        log: Receives the error of each skipped record. If None, the first error is raised.

    Raises:
        InputError: The first record's error, if no record is valid. A file in another format then produces
            one message instead of one per line.
    """
    if log is None:
        yield from map(parse, records)
        return
    pending_errors: list[str] = []
    has_valid_record = False
    for record in records:
        try:
            parsed_records = [parse(record)]
            has_valid_record = True
        except InputError as error:
            parsed_records = []
            pending_errors.append(str(error))
        if has_valid_record:
            for message in pending_errors:
                log.add_error(InputError(message))
            pending_errors.clear()
        yield from parsed_records
    if pending_errors:
        raise InputError(pending_errors[0])


def validate_graph(graph: SceneGraph, dropped: Counter[str] | None = None) -> SceneGraph:
    """Returns the graph without the boxes that lie entirely outside the image, and without their relations.

    Args:
        graph: The graph to validate.
        dropped: Receives the counts of dropped boxes and relations. If None, a box outside the image is an
            error, for callers that rely on the indices of the boxes.

    Raises:
        InputError: If the graph is invalid. The message names the field, but not the file or the image.
    """
    outside_indices = check_graph(graph)
    if not outside_indices:
        return graph
    if dropped is None or len(outside_indices) == len(graph.objects):
        index = outside_indices[0]
        raise InputError(
            f"objects[{index}].box: the box {_format_box(graph.objects[index].box)} lies outside "
            f"the {graph.width}x{graph.height} image"
        )
    # `keep` selects objects by index.
    valid_graph = graph.keep(sorted(set(range(len(graph.objects))).difference(outside_indices)))
    dropped[DROPPED_BOXES] += len(outside_indices)
    if relation_count := len(graph.relations) - len(valid_graph.relations):
        dropped[DROPPED_RELATIONS] += relation_count
    return valid_graph


def check_graph(graph: SceneGraph) -> list[int]:
    """Raises InputError if `graph` is invalid. Returns the indices of the boxes outside the image."""
    check_counts(len(graph.objects), len(graph.relations))
    if max(graph.width, graph.height) > MAX_IMAGE_SIDE:
        raise InputError(
            f"width, height: the limit is {MAX_IMAGE_SIDE:,} pixels per side, but the image is "
            f"{graph.width}x{graph.height}"
        )
    _check_units(graph)
    outside_indices = _check_boxes(graph)
    object_count = len(graph.objects)
    for relation in graph.relations:
        if relation.subject >= object_count or relation.object >= object_count:
            field = "subject" if relation.subject >= object_count else "object"
            raise InputError(
                f"relations[{graph.relations.index(relation)}].{field}: {getattr(relation, field)} is out of "
                f"range. The image has {object_count} objects, numbered from 0 in the order listed."
            )
    return outside_indices


def check_counts(object_count: int, relation_count: int) -> None:
    """Raises InputError if `object_count` > `MAX_OBJECTS` or `relation_count` > `MAX_RELATIONS`.

    A reader can call this before it constructs any object.
    """
    for field, count, limit in (
        ("objects", object_count, MAX_OBJECTS),
        ("relations", relation_count, MAX_RELATIONS),
    ):
        if count > limit:
            raise InputError(f"{field}: the image has {count:,}, and the limit is {limit:,}")


def _check_units(graph: SceneGraph) -> None:
    """Raises InputError for normalized boxes, which would all overlap if read as pixels."""
    if min(graph.width, graph.height) <= 1:
        return
    subpixel_nodes = [
        node
        for node in graph.objects
        if node.box[2] <= _MAX_NORMALIZED_COORDINATE and max(node.box) <= _MAX_NORMALIZED_COORDINATE
    ]
    normalized_nodes = [
        node for node in subpixel_nodes if min(node.box[2:]) > 0 and any(value % 1 for value in node.box)
    ]
    # Clipping can shrink a predicted box below one pixel, so a box with a score counts as evidence of
    # normalized coordinates only if all boxes are that small.
    if normalized_nodes and (
        len(subpixel_nodes) == len(graph.objects) or any(node.score is None for node in normalized_nodes)
    ):
        raise InputError(
            "the boxes look like fractions of the image; specify them in pixels "
            f"(found {_format_box(normalized_nodes[0].box)})"
        )


def _check_boxes(graph: SceneGraph) -> list[int]:
    width, height, outside_indices = graph.width, graph.height, []
    for index, node in enumerate(graph.objects):
        x1, y1, x2, y2 = node.box
        if 0 <= x1 <= x2 <= width and 0 <= y1 <= y2 <= height:
            continue
        field = f"objects[{index}].box: {_format_box(node.box)}"
        if x2 < x1 or y2 < y1:
            raise InputError(f"{field} is inverted. Boxes are [x1, y1, x2, y2].")
        if _is_disjoint(x1, x2, width) or _is_disjoint(y1, y2, height):
            outside_indices.append(index)
        elif not all(abs(value) <= MAX_COORDINATE_RATIO * max(width, height) for value in node.box):
            raise InputError(
                f"{field} extends far beyond the {width}x{height} image. Boxes are in its pixels."
            )
    return outside_indices


def _is_disjoint(start: float, end: float, size: int) -> bool:
    """Whether [start, end] lies outside [0, size]. An interval clipped to a border point is inside."""
    return (start >= size and end > size) or (end <= 0 and start < 0)


def _format_box(box: Box) -> str:
    return str([float(value) for value in box])
