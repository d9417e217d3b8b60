"""The interface between `Predictor` and the inference code of each method, such as OvSGTR or DPA-SGG."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import PIL.Image
from jax.typing import DTypeLike

from ovsgg_jax.detectors.detections import Detections, ScoreThresholds
from ovsgg_jax.detectors.export_spec import ExportSpec
from ovsgg_jax.graphs import Names
from ovsgg_jax.inference.ranking import RankedPairs
from ovsgg_jax.models.inputs import Targets

InputAnnotationKind = Literal["nothing", "boxes", "objects"]
"""What the caller supplies with each image: nothing (SGDet), boxes (SGCls) or labeled boxes (PredCls)."""


class PredictorSettings(NamedTuple):
    """The options of `ovsgg_jax.load` that a method applies.

    Attributes:
        dtype: The dtype of the large matrix multiplications.
        use_published_protocol: Whether to rank as OvSGTR's authors do.
        detector: The name or path of a detector. It is None unless the method `accepts_detector`.
    """

    dtype: DTypeLike
    use_published_protocol: bool = False
    detector: str | None = None


class MethodPredictor(Protocol):
    """One method's detector and relation scorer.

    Attributes:
        accepts_detector: Whether the user may choose the detector.
        image_is_optional: Whether it can score the labeled boxes of a graph that has no image path, even
            if `needs_images` is true.
        requires_ordered_batches: Whether the order of `rank_batch` calls affects the rounding of results.
        objects: The default object classes.
        predicates: The default predicates.
        seen_class_names: The objects and predicates that had training annotations.
        max_boxes: The maximum number of input boxes for one image.
        fingerprint_parts: A pytree of the arrays and settings that determine the predictions.
    """

    accepts_detector: ClassVar[bool]
    image_is_optional: ClassVar[bool]
    requires_ordered_batches: ClassVar[bool]
    objects: Names
    predicates: Names
    seen_class_names: Names
    max_boxes: int
    fingerprint_parts: Any

    def __init__(self, model: Any, settings: PredictorSettings) -> None:
        """Takes an instance of the method's `StoredModel` subclass."""

    def needs_images(self, annotation_kind: InputAnnotationKind) -> bool:
        """Returns whether prediction reads pixels when the caller supplies `annotation_kind`."""

    def get_thresholds(
        self, min_score: float | None, annotation_kind: InputAnnotationKind
    ) -> ScoreThresholds:
        """Returns the thresholds for `min_score`, or if None the defaults for `annotation_kind`."""

    def encode_vocabulary(self, objects: Names, predicates: Names) -> Any:
        """Encodes `objects` and `predicates` for `rank_batch`, or raises InputError."""

    def preprocess_image(
        self, image: PIL.Image.Image | None, aspect_ratio: float, annotation_kind: InputAnnotationKind
    ) -> Any:
        """Returns one image's inputs as a pytree. Inputs whose arrays have equal shapes are batched.

        Args:
            image: The RGB image, or None if it is not needed or is optional.
            aspect_ratio: Its width divided by its height.
            annotation_kind: What the caller supplies with it.
        """

    def rank_batch(
        self,
        inputs: Sequence[Any],
        vocabulary: Any,
        targets: Targets | None,
        pair_count: int,
        thresholds: ScoreThresholds,
    ) -> tuple[Detections, RankedPairs]:
        """Runs a batch, and returns each image's detections and top pairs with a batch axis.

        Batches of different shapes may be dispatched from several threads at once, to compile in parallel.

        Args:
            inputs: The result of `preprocess_image` for each image.
            vocabulary: The result of `encode_vocabulary`.
            targets: The batch's input boxes, or None to detect objects.
            pair_count: The number of pairs to rank for each image.
            thresholds: The result of `get_thresholds`.
        """

    def build_export_spec(self, vocabulary: Any, pair_count: int, thresholds: ScoreThresholds) -> ExportSpec:
        """Returns `preprocess_image` and `rank_batch`, without input boxes, in a form that can be exported.

        The arguments are those of `rank_batch`. Raises InputError if the model cannot be exported.
        """
