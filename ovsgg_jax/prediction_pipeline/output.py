"""The output directory of `ovsgg predict`, and its drawings and gallery page.

The layout scorer predicts relations from class names and boxes, without pixels. A `RunRecord` has the
settings and inputs of one run, and a model's fingerprint is a hash that identifies it.
"""

import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from ovsgg_jax.storage.files import write_file_atomically
from ovsgg_jax.storage.result_store import OutputConflictError, ResultStore, StoredResult, has_stored_graphs
from ovsgg_jax.storage.run_record import RunRecord
from ovsgg_jax.visualization.gallery import GalleryEntry, stream_gallery_html

_LOGGER = logging.getLogger(__name__)
_DEFAULT_PARENT_DIRECTORY = Path("graphs")
_MAX_QUEUED_DRAWINGS = 8  # Prediction blocks beyond this, which bounds memory use.


def open_store(directory: Path | None, record: RunRecord) -> ResultStore:
    """Opens `directory` for the run of `record`, or a numbered default directory if `directory` is None.

    Raises:
        OutputConflictError: If `record` cannot resume the results in `directory`.
    """
    if directory is None:
        store = _open_default_store(record)
        if not len(store) and (layout_directory := _find_layout_results(record)):
            _LOGGER.info(
                "%s. To resume them instead, pass --model layout.", _describe_layout_results(layout_directory)
            )
        return store
    if _has_layout_results(directory, record):
        raise OutputConflictError(
            _describe_layout_results(directory),
            "To resume them, pass --model layout. For another model, choose another directory with --out.",
        )
    return ResultStore(directory, record)


def _find_layout_results(record: RunRecord) -> Path | None:
    """Returns a default directory with the layout scorer's results for the inputs of `record`, if any."""
    for directory in _list_default_directories():
        previous = RunRecord.load(directory)
        if (
            previous
            and record.includes_inputs(previous, directory)
            and _has_layout_results(directory, record)
        ):
            return directory
    return None


def _has_layout_results(directory: Path, record: RunRecord) -> bool:
    """Returns whether `directory` has layout scorer results, while `record` is for another model."""
    previous = RunRecord.load(directory)
    if previous is None or not has_stored_graphs(directory):
        return False
    fingerprint = previous.settings.get("model")
    return fingerprint != record.settings["model"] and fingerprint == _compute_layout_fingerprint()


def _compute_layout_fingerprint() -> str:
    # These import JAX, which must not delay the command's checks of its arguments.
    from ovsgg_jax.inference.predictor import Predictor
    from ovsgg_jax.weights.hub import load_packaged_model

    return Predictor(load_packaged_model("layout")).fingerprint


def _describe_layout_results(directory: Path) -> str:
    return f"{directory} contains results of --model layout, which was the default in release 0.1.0"


def _list_default_directories() -> list[Path]:
    return sorted(_DEFAULT_PARENT_DIRECTORY.glob("[0-9]*"))


def _open_default_store(record: RunRecord) -> ResultStore:
    """Opens the one of graphs/1, graphs/2, ... that `record` can resume, or else the first unused one."""

    def is_resumable(directory: Path) -> bool:
        if (previous := RunRecord.load(directory)) is None:
            return False
        return not record.describe_changes(previous) and record.includes_inputs(previous, directory)

    def is_unused(directory: Path) -> bool:
        if not directory.exists():
            return True
        return RunRecord.load(directory) is not None and not has_stored_graphs(directory)

    numbered_directories = (_DEFAULT_PARENT_DIRECTORY / str(number) for number in itertools.count(1))
    candidates = itertools.chain(
        filter(is_resumable, _list_default_directories()),
        filter(is_unused, numbered_directories),
    )
    while True:
        with contextlib.suppress(OutputConflictError):
            return ResultStore(next(candidates), record)


class DrawingWriter(contextlib.AbstractContextManager["DrawingWriter"]):
    """Draws results on a background thread, so that drawing overlaps with prediction.

    Args:
        store: Determines the path of each drawing.
        is_novel: Returns whether a class name is novel. Novel classes are drawn with dashed lines.
    """

    def __init__(self, store: ResultStore, is_novel: Callable[[str], bool]) -> None:
        self._store = store
        self._is_novel = is_novel
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._queue: deque[Future[None]] = deque()

    def __exit__(self, exception_type: object, *exception_info: object) -> None:
        with self._executor:
            if exception_type is None:
                self._wait_for_queue(max_length=0)

    def submit_drawing(self, result: StoredResult, image: Image.Image | None) -> None:
        """Queues the drawing of `result` on `image`, or on the graph's image file if `image` is None."""
        self._queue.append(self._executor.submit(self._write_drawing, result, image))
        self._wait_for_queue(max_length=_MAX_QUEUED_DRAWINGS)

    def _write_drawing(self, result: StoredResult, image: Image.Image | None) -> None:
        drawing = result.graph.draw(image, novel=self._is_novel)
        with write_file_atomically(self._store.get_drawing_path(result)) as temporary_path:
            drawing.save(temporary_path, "JPEG", quality=88, subsampling=0)  # Subsampling blurs colored text.

    def _wait_for_queue(self, max_length: int) -> None:
        while len(self._queue) > max_length:
            self._queue.popleft().result()


def write_gallery(store: ResultStore) -> None:
    """Writes the gallery page of `store`, or removes it if there are fewer than two results."""
    if len(store) <= 1:
        store.gallery_file.unlink(missing_ok=True)
        return

    def build_entry(result: StoredResult) -> GalleryEntry:
        drawing_path = store.get_drawing_path(result)
        return GalleryEntry(result.graph, drawing_path if drawing_path.exists() else None, result.explanation)

    with (
        write_file_atomically(store.gallery_file) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.writelines(stream_gallery_html(map(build_entry, store), store.directory.resolve()))
