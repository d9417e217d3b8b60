"""The predictor that `ovsgg_jax.load` returns."""

import dataclasses
import functools
import logging
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from numpy.typing import ArrayLike

from ovsgg_jax.choices import is_published_protocol
from ovsgg_jax.datasets.images import DecodedImage, ImageInput
from ovsgg_jax.detectors.detections import ScoreThresholds
from ovsgg_jax.detectors.export_spec import ExportSpec
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Names, SceneGraph, normalize_name
from ovsgg_jax.inference.batching import map_batched
from ovsgg_jax.inference.input_objects import InputObjects, MaskInputs
from ovsgg_jax.inference.inputs import (
    ImageSource,
    check_image_collection,
    check_latin_script,
    decode_image,
    is_latin,
    validate_names,
)
from ovsgg_jax.inference.method import InputAnnotationKind, PredictorSettings
from ovsgg_jax.inference.postprocessing import DEFAULT_TOP_K, OutputOptions
from ovsgg_jax.inference.task import EmptyGraphCallback, PredictionTask
from ovsgg_jax.ops.devices import copy_rows_to_host, get_default_batch_size
from ovsgg_jax.ops.precision import resolve_precision
from ovsgg_jax.registry import METHODS_BY_MODEL_KIND
from ovsgg_jax.storage.hashing import compute_checksum
from ovsgg_jax.weights.stored_model import StoredModel

if typing.TYPE_CHECKING:
    import supervision

GraphOrError = SceneGraph | InputError
ErrorCallback = Callable[[InputError], None]
_LOGGER = logging.getLogger(__name__)


class Predictor:
    """Predicts scene graphs from images.

    Args:
        model: A model of any method in `registry.METHODS`.
        dtype: The precision of matrix multiplications: "float32", "tensorfloat32", "bfloat16" or "auto".
            The attribute `precision` holds the resolved value.
        protocol: "published" ranks as the original OvSGTR code does: one box that is detected as two classes
            can form a pair, and overlapping input boxes are suppressed.
        batch_size: By default, 1 on a CPU, where batching is not faster, and 8 for each accelerator.
        detector: For the visual scorer (the default model) and DPA-SGG: the name or path of a detector. By
            default, OWL-ViT.
    """

    def __init__(
        self,
        model: StoredModel,
        dtype: str = "auto",
        protocol: str = "standard",
        batch_size: int | None = None,
        detector: str | None = None,
    ) -> None:
        self.precision = resolve_precision(dtype, supports_bfloat16=model.supports_bfloat16)
        settings = PredictorSettings(self.precision.dtype, is_published_protocol(protocol), detector)
        predictor_class = METHODS_BY_MODEL_KIND[model.kind].import_predictor_class()
        if detector is not None and not predictor_class.accepts_detector:
            raise InputError(
                f"detector={detector!r}: only the visual scorer and DPA-SGG take another detector; "
                "this model has its own"
            )
        self._method = method = predictor_class(model, settings)
        self._batch_size = batch_size or get_default_batch_size()
        self._encode_vocabulary = functools.lru_cache(16)(self.precision.apply_to(method.encode_vocabulary))
        self._seen_class_names = set(map(normalize_name, method.seen_class_names))
        self._requires_latin_script = all(map(is_latin, method.objects + method.predicates))

    def predict(
        self,
        image: ImageInput,
        objects: Iterable[str] | None = None,
        predicates: Iterable[str] | None = None,
        *,
        boxes: ArrayLike | None = None,
        names: Sequence[str] | None = None,
        scores: ArrayLike | None = None,
        masks: MaskInputs | None = None,
        detections: "supervision.Detections | None" = None,
        top_k: int = DEFAULT_TOP_K,
        min_score: float | None = None,
        predicates_per_pair: int = 1,
        distinct: bool = False,
    ) -> SceneGraph:
        """Returns the scene graph of one image. If it has no relations, a logged warning says why.

        Args:
            image: A file path, a file's bytes, a binary file object, a PIL image or a uint8 RGB array.
            objects: The object classes to detect. By default, the model's own list.
            predicates: The predicates to score. By default, the model's own list.
            boxes: Rows of (x1, y1, x2, y2) in pixels, to use instead of the detector's boxes.
            names: The class of each of `boxes`. By default, the model classifies them.
            scores: The confidence of each of `boxes`. It is returned, and does not affect relation scores.
            masks: The mask of each of `boxes`, which is returned as a `Mask`: a binary array of the image's
                (height, width), a COCO run-length encoding, or None.
            detections: Supplies `boxes`, their track ids, and any of `names`, `scores` and `masks` not set.
            top_k: The maximum number of relations.
            min_score: The minimum score of relations and objects. It replaces the model's default
                thresholds and filters.
            predicates_per_pair: The maximum number of relations for one ordered pair of objects.
            distinct: Whether to drop OWL-ViT's duplicate detections, even if `min_score` is set.

        Raises:
            InputError: If the image cannot be read, or an argument is invalid.
        """
        input_objects = InputObjects(boxes, names, scores, masks)
        if detections is not None:
            input_objects = input_objects.merge_detections(detections)
        options = OutputOptions(top_k, min_score, predicates_per_pair, distinct=distinct)
        graph, pixels = decode_image(image)
        annotation_kind, nodes = (
            input_objects.annotation_kind,
            input_objects.build_nodes(graph.width, graph.height),
        )
        log_warning = functools.partial(_LOGGER.warning, "%s")
        task = self._build_task(
            self.resolve_vocabulary(objects, predicates), annotation_kind, options, log_warning
        )
        example = task.preprocess_image(DecodedImage(dataclasses.replace(graph, objects=nodes), pixels))
        get_row = copy_rows_to_host(task.rank_batch([example]))
        return task.build_graph(example, get_row(0))

    def predict_many(
        self,
        images: Iterable[ImageSource],
        objects: Iterable[str] | None = None,
        predicates: Iterable[str] | None = None,
        *,
        given: InputAnnotationKind = "nothing",
        top_k: int = DEFAULT_TOP_K,
        min_score: float | None = None,
        predicates_per_pair: int = 1,
        distinct: bool = False,
        on_error: ErrorCallback | None = None,
        on_empty: EmptyGraphCallback | None = None,
    ) -> Iterator[SceneGraph]:
        """Yields the scene graphs of many images in order. The other arguments are those of `predict`.

        Args:
            images: Images, or graphs that reference them. They are consumed lazily, in batches.
            given: What to take from each graph: its "boxes", or its "objects" with classes and scores.
            on_error: Is called for each unusable image, which is then skipped. By default, the error is
                raised.
            on_empty: Is called with the explanation just before a graph without relations is yielded.
        """
        check_image_collection(images)
        options = OutputOptions(top_k, min_score, predicates_per_pair, distinct=distinct)
        return self.predict_stream(images, objects, predicates, given, options, on_error, on_empty)

    def predict_stream(
        self,
        images: Iterable[ImageSource],
        objects: Iterable[str] | None,
        predicates: Iterable[str] | None,
        annotation_kind: InputAnnotationKind,
        options: OutputOptions,
        on_error: ErrorCallback | None = None,
        on_empty: EmptyGraphCallback | None = None,
    ) -> Iterator[SceneGraph]:
        """Is `predict_many` with `annotation_kind` as its `given`, and its output settings in `options`."""
        task = self._build_task(
            self.resolve_vocabulary(objects, predicates), annotation_kind, options, on_empty
        )
        return _handle_errors(self._run_task(task, images), on_error)

    def try_predict_stream(
        self,
        images: Iterable[ImageSource],
        objects: Iterable[str] | None,
        predicates: Iterable[str] | None,
        annotation_kind: InputAnnotationKind,
        options: OutputOptions,
    ) -> Iterator[GraphOrError]:
        """Yields each image's graph or InputError, for evaluation. The arguments are `predict_stream`'s.

        It also accepts names in non-Latin scripts, since all of a test set's classes must be scored.
        """
        vocabulary = self.resolve_vocabulary(objects, predicates, allow_any_script=True)
        return self._run_task(self._build_task(vocabulary, annotation_kind, options, None), images)

    def resolve_vocabulary(
        self,
        objects: Iterable[str] | None,
        predicates: Iterable[str] | None,
        *,
        allow_any_script: bool = False,
    ) -> tuple[Names, Names]:
        """Returns the deduplicated object classes and predicates.

        Args:
            objects: The object classes, or None for the model's own.
            predicates: The predicates, or None for the model's own.
            allow_any_script: Whether an English model accepts names that are not in Latin script.

        Raises:
            InputError: If the model cannot encode the names, so that this fails before any image is read.
        """
        method = self._method
        objects = method.objects if objects is None else validate_names(objects, "objects")
        predicates = method.predicates if predicates is None else validate_names(predicates, "predicates")
        if self._requires_latin_script and not allow_any_script:
            check_latin_script(objects + predicates)
        self._encode_vocabulary(objects, predicates)
        return objects, predicates

    def build_export_spec(
        self, objects: Names, predicates: Names, options: OutputOptions
    ) -> tuple[ExportSpec, ScoreThresholds]:
        """Returns the traceable pipeline for `objects`, `predicates` and `options`, and its thresholds."""
        thresholds = self._get_thresholds(options, "nothing")
        build_spec = self.precision.apply_to(self._method.build_export_spec)
        return build_spec(
            self._encode_vocabulary(objects, predicates), options.pair_count, thresholds
        ), thresholds

    def needs_images(self, annotation_kind: InputAnnotationKind) -> bool:
        """Returns whether prediction reads pixels when the caller supplies `annotation_kind`."""
        return self._method.needs_images(annotation_kind)

    def is_novel(self, name: str) -> bool:
        """Returns whether the model's relation training had no annotation with this `name`."""
        return normalize_name(name) not in self._seen_class_names

    @functools.cached_property
    def fingerprint(self) -> str:
        """A checksum of the weights and the config."""
        return compute_checksum(jax.tree.leaves(self._method.fingerprint_parts))

    def _get_thresholds(
        self, options: OutputOptions, annotation_kind: InputAnnotationKind
    ) -> ScoreThresholds:
        thresholds = self._method.get_thresholds(options.min_score, annotation_kind)
        return thresholds._replace(distinct=True) if options.distinct else thresholds

    def _build_task(
        self,
        vocabulary: tuple[Names, Names],
        annotation_kind: InputAnnotationKind,
        options: OutputOptions,
        on_empty: EmptyGraphCallback | None,
    ) -> PredictionTask:
        if annotation_kind not in typing.get_args(InputAnnotationKind):
            raise InputError(f"given must be 'nothing', 'boxes' or 'objects', not {annotation_kind!r}")
        return PredictionTask(
            method=self._method,
            precision=self.precision,
            encode_vocabulary=self._encode_vocabulary,
            requires_latin_script=self._requires_latin_script,
            objects=vocabulary[0],
            predicates=vocabulary[1],
            annotation_kind=annotation_kind,
            options=options,
            thresholds=self._get_thresholds(options, annotation_kind),
            on_empty=on_empty,
        )

    def _run_task(self, task: PredictionTask, images: Iterable[ImageSource]) -> Iterator[GraphOrError]:
        return map_batched(
            images,
            task.preprocess_image,
            task.rank_batch,
            task.build_graph,
            self._batch_size,
            task.get_batch_key,
            self._method.requires_ordered_batches,
        )


def _handle_errors(results: Iterator[GraphOrError], on_error: ErrorCallback | None) -> Iterator[SceneGraph]:
    for result in results:
        if isinstance(result, SceneGraph):
            yield result
        elif on_error is None:
            raise result
        else:
            on_error(result)
