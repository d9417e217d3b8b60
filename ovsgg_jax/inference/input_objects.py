"""Converts the boxes, names, scores and masks that a caller passes to `predict` into nodes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import TypeAdapter, ValidationError

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Mask, Node
from ovsgg_jax.graphs.schema import format_validation_error
from ovsgg_jax.inference.inputs import UNLABELED, validate_strings
from ovsgg_jax.inference.method import InputAnnotationKind

if TYPE_CHECKING:
    import supervision

type MaskInputs = Sequence[ArrayLike | Mask | dict[str, Any] | None] | np.ndarray
_UNTRACKED = -1  # the `tracker_id` of a detection that belongs to no track yet


class InputObjects(NamedTuple):
    """The unvalidated arguments that describe a caller's objects. Each has one entry per box, or is None."""

    boxes: ArrayLike | None
    names: Sequence[str] | None
    scores: ArrayLike | None
    masks: MaskInputs | None
    track_ids: Sequence[int | None] | None = None

    @property
    def annotation_kind(self) -> InputAnnotationKind:
        """Whether the caller supplies no boxes ("nothing"), only "boxes", or labeled "objects"."""
        return "nothing" if self.boxes is None else "boxes" if self.names is None else "objects"

    def merge_detections(self, detections: "supervision.Detections") -> Self:
        """Returns the objects of `detections`. The `names`, `scores` and `masks` of `self` take precedence.

        Raises:
            InputError: If `detections` has another type, has class ids but no names, or `boxes` is set too.
        """
        if not hasattr(detections, "xyxy") or not hasattr(detections, "tracker_id"):
            raise InputError(
                f"detections must be a supervision.Detections, not {type(detections).__name__}. "
                "Convert it with one of the Detections.from_* methods, or pass `boxes` and `names`."
            )
        if self.boxes is not None:
            raise InputError("specify either `boxes` or `detections`, not both")
        names: Any = detections.data.get("class_name") if self.names is None else self.names
        if names is None and not len(detections):
            names = []
        if names is None and detections.class_id is not None:
            raise InputError(
                "detections has a class_id but no data['class_name']. Also pass "
                "names=[class_names[index] for index in detections.class_id]."
            )
        masks: Any = detections.mask if self.masks is None else self.masks
        track_ids = None
        if detections.tracker_id is not None:
            track_ids = [None if value == _UNTRACKED else value for value in detections.tracker_id.tolist()]
        return type(self)(
            detections.xyxy,
            names,
            detections.confidence if self.scores is None and names is not None else self.scores,
            masks,
            track_ids,
        )

    def build_nodes(self, width: int, height: int) -> tuple[Node, ...]:
        """Returns a node for each box in an image of `width` by `height` pixels.

        Raises:
            InputError: If an argument is malformed, or does not have one entry per box.
        """
        if self.boxes is None:
            if self.names is not None:
                raise InputError(
                    "`names` labels the given `boxes`; to choose what is detected, use `objects`"
                )
            if self.scores is not None or self.masks is not None:
                raise InputError("`scores` and `masks` describe the given `boxes`, but `boxes` is not set")
            return ()
        if self.scores is not None and self.names is None:
            raise InputError("`scores` needs `names`: without them, the model predicts classes and scores")
        boxes = _parse_boxes(self.boxes)
        box_count = len(boxes)
        unset_values = [None] * box_count
        columns = zip(
            [UNLABELED] * box_count if self.names is None else _parse_names(self.names, box_count),
            boxes,
            unset_values if self.scores is None else _parse_scores(self.scores, box_count),
            self.track_ids or unset_values,
            unset_values if self.masks is None else _parse_masks(self.masks, box_count, (height, width)),
            strict=True,
        )
        return tuple(
            Node(name, tuple(box), score, track_id=track_id, mask=mask)
            for name, box, score, track_id, mask in columns
        )


def _convert_to_finite_array(values: ArrayLike) -> np.ndarray | None:
    try:
        array = np.asarray(values).astype(float)
    except (TypeError, ValueError):
        return None
    return array if np.isfinite(array).all() else None


def _parse_boxes(boxes: ArrayLike) -> list[Any]:
    rows = _convert_to_finite_array(boxes)
    if rows is None or (rows.size and rows.shape[1:] != (4,)):
        raise InputError(f"boxes must be rows of four finite numbers (x1, y1, x2, y2), but got {boxes!r:.80}")
    return rows.reshape(-1, 4).tolist()


def _parse_names(names: Sequence[str], box_count: int) -> list[str]:
    strings = [] if isinstance(names, str) else validate_strings(names, "names")
    if len(strings) != box_count or not all(map(str.strip, strings)):
        raise InputError(
            f"names must have one non-blank name for each of the {box_count} boxes, but got {names!r:.80}"
        )
    return list(map(str, strings))


def _parse_scores(scores: ArrayLike, box_count: int) -> list[float]:
    values = _convert_to_finite_array(scores)
    if values is None or values.shape != (box_count,):
        raise InputError(
            f"scores must have one finite number for each of the {box_count} boxes, but got {scores!r:.80}"
        )
    return values.tolist()


def _parse_masks(masks: MaskInputs, box_count: int, size: tuple[int, int]) -> list[Mask | None]:
    if len(masks) != box_count:
        raise InputError(f"masks must have one mask for each of the {box_count} boxes, but has {len(masks)}")
    return [
        None if mask is None else _parse_mask(mask, f"masks[{index}]", size)
        for index, mask in enumerate(masks)
    ]


def _parse_mask(value: Any, label: str, size: tuple[int, int]) -> Mask:
    if isinstance(value, dict):
        try:
            value = TypeAdapter(Mask).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{label}: {format_validation_error(error)}") from None
    shape = value.size if isinstance(value, Mask) else np.shape(value)
    if tuple(shape) != size:
        raise InputError(
            f"{label} must have the image's (height, width), {size}, but has shape {tuple(shape)}"
        )
    if isinstance(value, Mask):
        return value
    pixels = np.asarray(value)
    if pixels.dtype != bool and not ((pixels == 0) | (pixels == (255 if pixels.max() == 255 else 1))).all():
        raise InputError(f"{label} must be binary. Apply a threshold first, as in `masks > 0.5`.")
    return Mask.from_array(pixels)
