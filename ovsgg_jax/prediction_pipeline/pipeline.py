"""Runs a predictor on the inputs that have no stored result yet, and reports progress."""

import dataclasses
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image
from tqdm import tqdm

from ovsgg_jax.datasets.images import DecodedImage
from ovsgg_jax.datasets.videos import is_video
from ovsgg_jax.errors import InputError, SkippedInputLog, escape_unprintable
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.inference.postprocessing import OutputOptions
from ovsgg_jax.prediction_pipeline.inputs import ImageTask, ModelInput, PredictionInputs
from ovsgg_jax.prediction_pipeline.output import DrawingWriter, write_gallery
from ovsgg_jax.prediction_pipeline.reconciliation import get_current_keys, reconcile_results
from ovsgg_jax.prediction_pipeline.tracking import ResumableTracker, build_thumbnail
from ovsgg_jax.prediction_pipeline.tracks_file import TRACKS_FILE, write_tracks
from ovsgg_jax.storage.result_store import ResultStore, StoredResult
from ovsgg_jax.storage.run_record import GRAPH_FILES_KEY
from ovsgg_jax.visualization.drawing import downscale_for_drawing
from ovsgg_jax.visualization.gallery import format_image_title

if TYPE_CHECKING:
    from ovsgg_jax.inference.empty_results import EmptyGraphExplanation
    from ovsgg_jax.inference.method import InputAnnotationKind
    from ovsgg_jax.inference.predictor import Predictor

_LOGGER = logging.getLogger(__name__)
_MAX_PRINTED_GRAPHS = 5  # A run with more images shows a progress bar instead.


@dataclasses.dataclass(frozen=True)
class PredictionConfig:
    """The options of `ovsgg predict` that determine its results. They apply to every image."""

    objects: Sequence[str]
    predicates: Sequence[str]
    annotation_kind: "InputAnnotationKind"
    output_options: OutputOptions
    dtype: str
    protocol: str
    fps: float

    def build_settings(self, model_fingerprint: str, graph_files: Sequence[Path]) -> dict[str, Any]:
        """Returns the "settings" of graphs.settings.json. Stored results are matched by these keys.

        Args:
            model_fingerprint: Identifies the model's weights.
            graph_files: The input graph files. Two of them may give one image different boxes.
        """
        options = self.output_options
        return {
            "objects": self.objects,
            "predicates": self.predicates,
            "given": self.annotation_kind,  # which annotations the inputs supply: nothing, boxes or objects
            "dtype": self.dtype,
            "protocol": self.protocol,
            "fps": self.fps,
            "top-k": options.top_k,
            "min-score": options.min_score,
            "predicates-per-pair": options.predicates_per_pair,
            # If true, this would add the relations needed for recall with and without the graph constraint.
            "fills-both-lists": False,  # No flag sets this option, but stored settings include it.
            # "distinct" drops duplicate detections.
            **({"distinct": True} if options.distinct else {}),  # Release 0.1.0 has no such key.
            "model": model_fingerprint,
            GRAPH_FILES_KEY: sorted(map(str, graph_files)),
        }


class _InFlightTask(NamedTuple):
    """A task that was passed to the predictor and has no result yet."""

    task: ImageTask
    image: Image.Image | None  # a decoded video frame, downscaled for drawing
    thumbnail: Image.Image | None  # the same frame, if its objects are to be tracked
    get_content_hash: Callable[[], str | None]


class PredictionPipeline:
    """One run of `ovsgg predict`.

    Args:
        predictor: The model.
        config: The options to predict with.
        inputs: The images to predict.
        store: Receives the results. Inputs that it already contains are not predicted again.
    """

    def __init__(
        self, predictor: "Predictor", config: PredictionConfig, inputs: PredictionInputs, store: ResultStore
    ) -> None:
        self._predictor = predictor
        self._config = config
        self._inputs = inputs
        self._store = store
        self._needs_images = predictor.needs_images(config.annotation_kind)
        self._skipped_inputs = SkippedInputLog()

    def run_prediction(self, write_drawings: bool) -> int:
        """Predicts, draws if `write_drawings`, and returns 1 if an input was skipped, or else 0."""
        store, image_count = self._store, self._inputs.image_count
        self._log_input_problems()
        self._reconcile_store()
        previous_count = len(store)
        prints_graphs = image_count <= _MAX_PRINTED_GRAPHS
        printed_results: list[StoredResult] = []
        empty_count, first_empty = 0, None
        # Writing the tracks reads all results again, which a run without video can skip.
        needs_tracks = (store.directory / TRACKS_FILE).exists()
        try:
            with (
                DrawingWriter(store, self._predictor.is_novel) as drawing_writer,
                tqdm(total=image_count, unit="image", disable=prints_graphs or None) as progress_bar,
            ):
                for result, image in self._iterate_results(progress_bar):
                    needs_tracks |= result.graph.frame is not None
                    if result.explanation:
                        empty_count += 1
                        first_empty = first_empty or result
                    if prints_graphs:
                        _print_result(result)
                        printed_results.append(result)
                    if write_drawings and not store.get_drawing_path(result).exists():
                        drawing_writer.submit_drawing(result, image or self._read_video_frame(result.graph))
        finally:  # The partial results of an interrupted run get a gallery and tracks too.
            write_gallery(store)
            tracks_file = write_tracks(store) if needs_tracks else None
        if first_empty and not prints_graphs:
            example = f"{format_image_title(first_empty.graph, short=True)}: {first_empty.explanation}"
            _log_status(f"No relations in {_format_count(empty_count, 'graph')}, such as {example}")
        self._log_summary(previous_count, printed_results)
        if tracks_file:
            _log_status(f"Tracks: {tracks_file}")
        return 1 if self._skipped_inputs.count else 0

    def _log_input_problems(self) -> None:
        if ignored_files := self._inputs.ignored_files:
            file_count_text = _format_count(len(ignored_files), "video or raw file")
            _log_status(f"Ignored {file_count_text} in directories, such as {ignored_files[0]}")
        for error in self._inputs.errors:
            self._skipped_inputs.record(error)
        if dropped := self._inputs.validation_log.format_dropped():
            _log_status(f"Dropped {dropped}")

    def _reconcile_store(self) -> None:
        """Updates the stored results of moved, changed and deleted inputs, and logs their counts."""
        summary = reconcile_results(self._store, self._inputs, self._needs_images)
        for graph_count, template in (
            (summary.relocated_count, "Reusing {} whose input has moved"),
            (summary.changed_count, "Replacing {} whose input has changed"),
            (summary.deleted_count, "Removed {} whose input was deleted"),
        ):
            if graph_count:
                _log_status(template.format(_format_count(graph_count, "graph")))
        if summary.unreachable_count:
            _log_status(
                f"Keeping {_format_count(summary.unreachable_count, 'graph')} whose input may be on an "
                f"unmounted drive, such as {summary.unreachable_example}. If it was deleted, remove their "
                f"lines from {self._store.graphs_file}"
            )

    def _iterate_results(self, progress_bar: tqdm) -> Iterator[tuple[StoredResult, Image.Image | None]]:
        """Yields the stored results of the inputs, then new ones, each with its frame if already decoded."""
        current_keys = get_current_keys(self._store, self._inputs)
        for result in self._store:
            if result.key in current_keys:
                yield result, None
                progress_bar.update()
        yield from self._predict_missing_results(progress_bar)

    def _predict_missing_results(
        self, progress_bar: tqdm
    ) -> Iterator[tuple[StoredResult, Image.Image | None]]:
        store, config = self._store, self._config
        in_flight: deque[_InFlightTask] = deque()  # The predictor returns results in this order.
        explanations: list[EmptyGraphExplanation] = []  # for the graph that the predictor yields next
        tracker = ResumableTracker(store, config.fps)

        def generate_model_inputs(hash_executor: ThreadPoolExecutor) -> Iterator[ModelInput]:
            for task in self._inputs.iterate_tasks(self._needs_images, self._skipped_inputs.record):
                if task.item in store:
                    continue
                try:
                    model_input = task.load_input()
                except InputError as error:
                    self._skipped_inputs.record(error, task.location)
                    continue
                image = thumbnail = None
                if isinstance(model_input, DecodedImage):
                    image = downscale_for_drawing(model_input.image)
                    thumbnail = build_thumbnail(model_input.image) if is_video(task.item.file) else None
                # Image files are hashed while the model runs. A graph alone is faster to hash inline.
                get_content_hash = task.item.hash_content
                if self._needs_images:
                    get_content_hash = hash_executor.submit(get_content_hash).result
                in_flight.append(_InFlightTask(task, image, thumbnail, get_content_hash))
                yield model_input

        def skip_task(error: InputError) -> None:
            self._skipped_inputs.record(error, in_flight.popleft().task.location)
            progress_bar.update()

        with ThreadPoolExecutor(max_workers=1) as hash_executor:
            graphs = self._predictor.predict_stream(
                generate_model_inputs(hash_executor),
                config.objects,
                config.predicates,
                config.annotation_kind,
                config.output_options,
                skip_task,
                explanations.append,
            )
            for graph in graphs:
                task, image, thumbnail, get_content_hash = in_flight.popleft()
                if thumbnail is not None:
                    graph = tracker.assign_track_ids(task.item, graph, thumbnail)
                explanation = explanations.pop().format_message("--min-score ") if explanations else None
                yield store.append_result(task.item, graph, get_content_hash(), explanation), image
                progress_bar.update()

    def _read_video_frame(self, graph: SceneGraph) -> Image.Image | None:
        try:
            frame = self._inputs.read_video_frame(graph)
        except InputError:
            return None  # The drawing states that its image could not be read.
        return None if frame is None else downscale_for_drawing(frame)

    def _log_summary(self, previous_count: int, printed_results: Sequence[StoredResult]) -> None:
        store, skipped_count = self._store, self._skipped_inputs.count
        message = f"Wrote {_format_count(len(store) - previous_count, 'graph')} to {store.graphs_file}"
        if previous_count:
            message += f", kept {previous_count} from earlier runs"
        if skipped_count:
            message += f", skipped {skipped_count}"
        _log_status(message)
        if len(printed_results) == 1 and (path := store.get_drawing_path(printed_results[0])).exists():
            _log_status(f"Drawing: {path}")
        elif len(store) > 1:
            _log_status(f"Browse: {store.gallery_file}")


def _print_result(result: StoredResult) -> None:
    print(f"{format_image_title(result.graph)}\n{result.graph}", flush=True)
    if result.explanation:
        _log_status(result.explanation)
    print(flush=True)


def _log_status(message: str) -> None:
    """Logs `message` as a single line, even if a path in it contains a line break."""
    _LOGGER.info("%s", escape_unprintable(message))


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
