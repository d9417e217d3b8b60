"""The interface that every open-vocabulary detector implements."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import PIL.Image
from jax.tree_util import Partial
from jaxtyping import Array, Float

from ovsgg_jax.datasets.targets import stack_trees
from ovsgg_jax.detectors.detections import Detections, Rescore, ScoreThresholds
from ovsgg_jax.detectors.export_spec import ExportSpec
from ovsgg_jax.models.inputs import Targets

# Each detector has its own pytrees for these. Callers only pass them back to it, or to its outputs.
type ClassPrompt = Any  # an encoded list of object classes
type DetectorInputs = Any  # a preprocessed image, or a stacked batch of them

MAX_INPUT_BOXES = 500


@dataclasses.dataclass(frozen=True)
class DetectorOptions:
    """Options of a detector. A detector ignores those that do not apply to it.

    Attributes:
        tile_panoramas: OWL-ViT: whether to split a very wide or tall image into overlapping tiles.
        float16_features: OWL-ViT: whether to round patch features to float16, which halves the cache.
        cache_features: OWL-ViT: whether to cache its outputs on disk. The results are identical either way.
        max_image_sides: Grounding DINO: upper limits for the model's (short side, long side) in pixels.
        expand_classes: OWL-ViT: whether `encode_classes` also queries each class by its synonyms and
            hyponyms. Detections keep the names of the classes.
        calibration: OWL-ViT: the weights of `detectors.calibration`, fitted for this detector. They apply
            to the scores of detected boxes.
    """

    tile_panoramas: bool = True
    float16_features: bool = False
    cache_features: bool = False
    max_image_sides: tuple[int, int] | None = None
    expand_classes: bool = False
    calibration: Float[np.ndarray, "calibration_dim"] | None = None


class ClassScores(NamedTuple):
    """Every query's box and its score for every class. The class axis may be padded."""

    boxes_xyxy: Float[Array, "*batch queries 4"]  # normalized by the image size, and not clipped
    scores: Float[Array, "*batch queries classes"]


class DetectorOutput(Protocol):
    """A detector's raw output, as a pytree. A query is a decoder query or, for OWL-ViT, an image patch.

    The methods are traceable and apply to one image; use `jax.vmap` for a batch.
    """

    @property
    def features(self) -> Float[Array, "queries feature_dim"]:
        """The feature vector of each query."""

    def compute_class_scores(self, prompt: ClassPrompt) -> ClassScores:
        """Scores every query for every class in `prompt`."""

    def select_detections(
        self,
        prompt: ClassPrompt,
        targets: Targets | None,
        thresholds: ScoreThresholds,
        rescore: Rescore | None = None,
    ) -> Detections:
        """Returns the top detections or, if `targets` is given, those boxes with a class for each.

        Args:
            prompt: The object classes.
            targets: Input boxes. Those without a class are classified.
            thresholds: Whether, and below which score, to mask out duplicate and low-score detections.
            rescore: Is applied to detected boxes before `thresholds`, and not to `targets`.
        """

    def get_detection_features(
        self, prompt: ClassPrompt, detections: Detections
    ) -> Float[Array, "detections feature_dim"]:
        """Returns the feature of the query that best matches each of `detections`, for `prompt`."""


class Detector(Protocol):
    """An open-vocabulary object detector.

    For classes that all images share, call `encode_classes`, `preprocess_image` and `run_batch`. For
    classes that differ between images, call `build_scoring_inputs` and `score_classes`.
    """

    @property
    def max_boxes(self) -> int:
        """The maximum number of input boxes for one image."""

    @property
    def checksum(self) -> str:
        """A checksum of the weights. `ovsgg captions` stores it in its output directory."""

    @property
    def fingerprint_parts(self) -> Any:
        """A pytree that identifies the detector. `Predictor.fingerprint` hashes its leaves."""

    def check_class_name(self, name: str) -> None:
        """Raises InputError if `name` cannot be tokenized or is too long."""

    def encode_classes(self, names: tuple[str, ...]) -> ClassPrompt:
        """Encodes the object classes `names`. Recent results are memoized."""

    def preprocess_image(self, image: PIL.Image.Image) -> DetectorInputs:
        """Returns the arrays for the RGB `image`. Images whose arrays have equal shapes can be stacked."""

    def run_batch(self, inputs: DetectorInputs, prompt: ClassPrompt) -> DetectorOutput:
        """Runs the detector on the stacked `inputs` with the shared `prompt`. The result has a batch axis."""

    def precompute_class_embeddings(self, names: Sequence[str]) -> None:
        """Embeds `names` in one batch, and caches the result for `build_scoring_inputs`."""

    def build_scoring_inputs(self, image: PIL.Image.Image, names: tuple[str, ...]) -> Any:
        """Returns the arrays for the RGB `image` and its own object classes `names`."""

    def score_classes(self, batch: Any) -> ClassScores:
        """Returns the class scores for `batch`, the stacked results of `build_scoring_inputs`."""

    def build_export_spec(self, prompt: ClassPrompt, postprocess: Partial) -> ExportSpec:
        """Returns the pipeline for one image, as functions that `jax.export` can trace.

        Args:
            prompt: The object classes.
            postprocess: Is called with the `DetectorOutput`, `prompt` and the image's aspect ratio.
        """


def run_on_image(detector: Detector, image: PIL.Image.Image, prompt: ClassPrompt) -> DetectorOutput:
    """Returns the output of `detector` for one `image` and `prompt`, without a batch axis."""
    output = detector.run_batch(stack_trees([detector.preprocess_image(image)]), prompt)
    return jax.tree.map(operator.itemgetter(0), output)
