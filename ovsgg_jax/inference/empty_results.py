"""Explains why a predicted graph has no relations, and suggests a remedy."""

import decimal
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ovsgg_jax.detectors.detections import Detections, ScoreThresholds
from ovsgg_jax.errors import escape_unprintable
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.inference.postprocessing import OutputOptions
from ovsgg_jax.inference.ranking import RankedPairs

_MIN_DETECTION_SCORE = 0.1  # Below this, the explanation says that nothing was detected.
_FALLBACK_MIN_SCORE = 0.1
_FLOOR_TO_TWO_DIGITS = decimal.Context(prec=2, rounding=decimal.ROUND_FLOOR)
_FLOOR_TO_THREE_DIGITS = decimal.Context(prec=3, rounding=decimal.ROUND_FLOOR)


class EmptyGraphExplanation(NamedTuple):
    """Why a graph has no relations. `str` returns the full message, with the Python parameter name."""

    cause: str
    min_score: float | None = None  # a lower threshold to try, if one can help
    is_detection_uncertain: bool = False

    def __str__(self) -> str:
        return self.format_message("min_score=")

    def format_message(self, option_prefix: str) -> str:
        """Returns the cause and the remedies. `option_prefix` precedes the suggested threshold."""
        remedies = [] if self.min_score is None else [f"{option_prefix}{self.min_score:g}"]
        if self.is_detection_uncertain:
            remedies.append("other object names, in plain English")
        return f"{self.cause}. Try {', or '.join(remedies)}." if remedies else f"{self.cause}."


def explain_empty_graph(
    input_graph: SceneGraph,
    detections: Detections,
    pairs: RankedPairs,
    vocabulary: tuple[Sequence[str], Sequence[str]],
    options: OutputOptions,
    thresholds: ScoreThresholds,
    has_input_boxes: bool,
) -> EmptyGraphExplanation:
    """Explains why `build_scene_graph` returned no relations for the same arguments.

    Args:
        input_graph: The input graph, with any input objects.
        detections: The objects of the image.
        pairs: The ranked subject-object pairs, with a score for each predicate.
        vocabulary: The object names and the predicate names.
        options: The output options.
        thresholds: The score thresholds that were applied.
        has_input_boxes: Whether the boxes come from the input rather than from a detector.
    """
    objects, predicates = vocabulary
    # Padding detections have class indices past the end of `objects`.
    class_indices = detections.class_indices.tolist()
    names = [escape_unprintable(objects[index]) if index < len(objects) else "" for index in class_indices]
    has_pairs = bool(pairs.valid_mask.any())
    if has_input_boxes and not has_pairs:
        cause = f"A relation needs two distinct objects, and the input has {len(input_graph.objects)}"
        return EmptyGraphExplanation(cause)

    # Without --min-score, detections below the default thresholds may still form a relation.
    fallback_score = _FALLBACK_MIN_SCORE if options.min_score is None else None
    best_index = int(detections.scores.argmax())
    is_low_confidence = detections.scores[best_index] < _MIN_DETECTION_SCORE
    if not has_input_boxes and (is_low_confidence or not detections.valid_mask.any()):
        score = _format_score(float(detections.scores[best_index]))
        cause = f"Nothing was detected with confidence: the best match, {names[best_index]}, scores {score}"
        return EmptyGraphExplanation(
            cause, None if is_low_confidence else fallback_score, is_detection_uncertain=True
        )
    if not has_pairs:
        cause = f"Only one object, {names[int(detections.valid_mask.argmax())]}, was detected with confidence"
        return EmptyGraphExplanation(cause, fallback_score, is_detection_uncertain=True)

    scores = np.where(pairs.valid_mask[:, None], pairs.scores[:, : len(predicates)], -1)
    pair_index, predicate_index = np.unravel_index(scores.argmax(), scores.shape)
    best_score = float(scores[pair_index, predicate_index])
    if best_score == 0:
        cause = "Every predicate scores 0: it is negated, not visual, or unlike every trained predicate"
        return EmptyGraphExplanation(f"{cause}. Use more common words, or fine-tune the model")
    subject_name = names[int(pairs.subject_indices[pair_index])]
    object_name = names[int(pairs.object_indices[pair_index])]
    triplet = escape_unprintable(f"{subject_name} - {predicates[int(predicate_index)]} - {object_name}")
    description = (
        "With the default filters, the best relation" if options.min_score is None else "The best relation"
    )
    # The top-ranked relation may have a lower threshold than the others.
    threshold = min(thresholds.relation, thresholds.top_relation)
    cause = f"{description}, {triplet}, scores {_format_score(best_score)}, below the threshold {threshold:g}"
    return EmptyGraphExplanation(cause, float(_FLOOR_TO_TWO_DIGITS.create_decimal(best_score)))


def _format_score(score: float) -> str:
    """Rounds down, so that a score below a threshold is never printed as equal to it."""
    return f"{float(_FLOOR_TO_THREE_DIGITS.create_decimal(score)):g}"
