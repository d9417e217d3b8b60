"""The three steps of one prediction call: preprocess each image, rank a batch, build each graph."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import PIL.Image

from ovsgg_jax.datasets.images import DecodedImage
from ovsgg_jax.datasets.targets import build_targets
from ovsgg_jax.detectors.detections import MAX_DETECTIONS, Detections, ScoreThresholds
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Names, SceneGraph, deduplicate_names, validate_graph
from ovsgg_jax.inference.batching import get_array_shapes, stack_and_shard
from ovsgg_jax.inference.empty_results import EmptyGraphExplanation, explain_empty_graph
from ovsgg_jax.inference.inputs import UNLABELED, ImageSource, check_latin_script, decode_image
from ovsgg_jax.inference.method import InputAnnotationKind, MethodPredictor
from ovsgg_jax.inference.postprocessing import OutputOptions, build_scene_graph
from ovsgg_jax.inference.ranking import RankedPairs
from ovsgg_jax.models.inputs import Targets
from ovsgg_jax.ops.padding import round_up
from ovsgg_jax.ops.precision import Precision

EmptyGraphCallback = Callable[[EmptyGraphExplanation], None]


class PreprocessedImage(NamedTuple):
    """One image, ready to be batched."""

    input_graph: SceneGraph  # the image's metadata and any input objects
    objects: Names  # the requested classes, followed by any others that its input objects have
    vocabulary: Any  # from `MethodPredictor.encode_vocabulary`
    inputs: Any  # from `MethodPredictor.preprocess_image`
    targets: Targets | None


@dataclasses.dataclass(frozen=True)
class PredictionTask:
    """The settings of one prediction call. Its methods are the arguments of `map_batched`.

    Attributes:
        method: The inference code of the model's method, such as OvSGTR or DPA-SGG.
        precision: The precision of matrix multiplications.
        encode_vocabulary: A memoized `method.encode_vocabulary`.
        requires_latin_script: Whether to reject input objects whose names are not in Latin script.
        objects: The object classes to detect.
        predicates: The predicates to score.
        annotation_kind: What the caller supplies with each image: "nothing", "boxes", or labeled "objects".
        options: Which relations to output.
        thresholds: The minimum scores.
        on_empty: Is called with an explanation for each graph without relations.
    """

    method: MethodPredictor
    precision: Precision
    encode_vocabulary: Callable[[Names, Names], Any]
    requires_latin_script: bool
    objects: Names
    predicates: Names
    annotation_kind: InputAnnotationKind
    options: OutputOptions
    thresholds: ScoreThresholds
    on_empty: EmptyGraphCallback | None

    def preprocess_image(self, source: ImageSource) -> PreprocessedImage:
        """Decodes `source` if the method reads pixels, and validates its input objects."""
        if self.annotation_kind != "nothing" and not isinstance(source, SceneGraph | DecodedImage):
            raise TypeError(
                f"given={self.annotation_kind!r} requires each of `images` to be a SceneGraph "
                f"with the input boxes, but got {type(source).__name__}"
            )
        graph, image = self._decode_if_needed(source)
        inputs = self.method.preprocess_image(image, graph.width / graph.height, self.annotation_kind)
        if self.annotation_kind == "nothing":
            input_graph = dataclasses.replace(graph, objects=(), relations=())
            vocabulary = self.encode_vocabulary(self.objects, self.predicates)
            return PreprocessedImage(input_graph, self.objects, vocabulary, inputs, None)
        try:
            return self._add_input_objects(graph, inputs)
        except InputError as error:
            raise InputError(f"{graph.image}: {error}" if graph.image else error) from None

    @staticmethod
    def get_batch_key(image: PreprocessedImage) -> Hashable:
        """Returns the object classes and array shapes of `image`, which must be equal within a batch."""
        return image.objects, get_array_shapes((image.inputs, image.targets))

    def rank_batch(self, batch: list[PreprocessedImage]) -> tuple[Detections, RankedPairs]:
        """Dispatches `batch` to the devices."""
        inputs, targets = [image.inputs for image in batch], [image.targets for image in batch]
        return self.precision.apply_to(self.method.rank_batch)(
            inputs, batch[0].vocabulary, stack_and_shard(targets), self.options.pair_count, self.thresholds
        )

    def build_graph(self, image: PreprocessedImage, ranking: tuple[Detections, RankedPairs]) -> SceneGraph:
        """Returns the graph of `image` from `ranking`, its row of the result of `rank_batch`."""
        names = image.objects, self.predicates
        graph = build_scene_graph(image.input_graph, *ranking, *names, self.options, self.thresholds)
        if self.on_empty is not None and not graph.relations:
            has_input_boxes = self.annotation_kind != "nothing"
            self.on_empty(
                explain_empty_graph(
                    image.input_graph, *ranking, names, self.options, self.thresholds, has_input_boxes
                )
            )
        return graph

    def _decode_if_needed(self, source: ImageSource) -> tuple[SceneGraph, PIL.Image.Image | None]:
        needs_image = self.method.needs_images(self.annotation_kind)
        is_optional = self.method.image_is_optional and self.annotation_kind == "objects"
        if isinstance(source, SceneGraph) and (not needs_image or (is_optional and source.image is None)):
            return source, None
        try:
            graph, image = decode_image(source)
        except InputError as error:
            if is_optional:
                raise InputError(
                    f"{error}. To score names and boxes without images, use --model layout"
                ) from None
            raise
        return graph, image if needs_image else None

    def _add_input_objects(self, graph: SceneGraph, inputs: Any) -> PreprocessedImage:
        nodes, max_boxes = graph.objects, self.method.max_boxes
        if self.annotation_kind == "boxes":  # A score is specific to a class, so the model replaces both.
            nodes = tuple(dataclasses.replace(node, name=UNLABELED, score=None) for node in nodes)
        objects = deduplicate_names([*self.objects, *(node.name for node in nodes)])
        validate_graph(graph)
        if self.requires_latin_script:
            check_latin_script(objects[len(self.objects) :])
        if len(nodes) > max_boxes:
            raise InputError(
                f"boxes: the image has {len(nodes)} input boxes, and this model's limit is {max_boxes}"
            )
        vocabulary = self.encode_vocabulary(objects, self.predicates)

        input_graph = dataclasses.replace(graph, objects=nodes, relations=())
        capacity = min(round_up(max(len(nodes), 1), MAX_DETECTIONS), max_boxes)
        targets = build_targets(input_graph, objects, capacity)
        return PreprocessedImage(input_graph, objects, vocabulary, inputs, targets)
