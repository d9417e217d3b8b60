"""Expands the command-line inputs of `ovsgg predict` into one task for each image.

A fingerprint is a hash that changes when an input changes, such as a hash of a file's size and modification
time. A graph file has scene graphs as JSON Lines, and a prepared dataset is an output directory of `ovsgg
prepare`.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ovsgg_jax.datasets.directory_walk import walk_directory
from ovsgg_jax.datasets.images import DecodedImage, check_aspect_ratio
from ovsgg_jax.datasets.photos import SUFFIXES
from ovsgg_jax.datasets.reader import get_graph_file, is_prepared_dataset
from ovsgg_jax.datasets.videos import VIDEO_SUFFIXES, SampledFrame, VideoReader, is_video
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, ValidationLog
from ovsgg_jax.graphs.format_detection import reject_other_format
from ovsgg_jax.graphs.jsonl import read_records
from ovsgg_jax.graphs.validation import skip_invalid
from ovsgg_jax.storage.directory_state import DirectoryState
from ovsgg_jax.storage.hashing import get_file_fingerprint, get_size_and_mtime, hash_file, hash_values
from ovsgg_jax.storage.result_store import DRAWINGS_DIRECTORY, InputItem
from ovsgg_jax.storage.run_record import SETTINGS_FILE

_GRAPH_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CAMERA_RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".jxl", ".nef", ".orf", ".psd", ".raf", ".rw2")

type ModelInput = Path | SceneGraph | DecodedImage


class ImageTask(NamedTuple):
    """One image to predict."""

    item: InputItem
    load_input: Callable[[], ModelInput]
    location: str | None = None  # its line in a graph file, for error messages


class PredictionInputs:
    """The input files of a run. Construction searches directories and validates graph files only.

    Args:
        paths: Images, videos, graph files, prepared datasets, or directories to search recursively.
        fps: The number of frames to sample per second of video.

    Attributes:
        fingerprints: The fingerprints of the images in each file. The frames of a video share one.
        image_count: The number of images. For videos it is an estimate.
        ignored_files: The videos and camera raw files found in directories, which are not predicted.
        errors: The inputs that were found to be invalid, such as lines of graph files.
        validation_log: Counts the boxes that were dropped from graph files.
        directories: The inodes and mount points of the input directories, for detecting moves and deletions.

    Raises:
        InputError: If `fps` is invalid, or a path does not exist or contains no image.
    """

    def __init__(self, paths: Iterable[Path], fps: float) -> None:
        if not 0 < fps < math.inf:
            raise InputError(f"fps must be a number above 0, not {fps}")
        self.fingerprints: dict[Path, list[str]] = {}
        self.image_count = 0
        self.ignored_files: list[Path] = []
        self.errors: list[InputError] = []
        self.validation_log = ValidationLog(self.errors.append)
        self.directories = DirectoryState()
        self._fps = fps
        self._open_video: VideoReader | None = None
        self._hash_file = lru_cache(maxsize=1)(hash_file)  # A video is hashed once for all its frames.
        for path in paths:
            self._add_path(path)

    @property
    def graph_files(self) -> list[Path]:
        return list(filter(is_graph_file, self.fingerprints))

    def iterate_tasks(
        self, needs_images: bool, on_error: Callable[[InputError], None]
    ) -> Iterator[ImageTask]:
        """Yields a task for every image and every sampled video frame. This decodes the videos.

        Args:
            needs_images: Whether the model reads the pixels of a graph file's images.
            on_error: Receives the error of each file that cannot be read.
        """
        for file in self.fingerprints:
            try:
                for task in self._iterate_file_tasks(file, needs_images):
                    if not is_video(file):
                        yield task
                        continue
                    for frame in VideoReader(file).sample_frames(self._fps):
                        item = task.item._replace(frame_index=frame.frame_index)
                        yield ImageTask(item, partial(_load_video_frame, file, frame))
            except InputError as error:
                on_error(error)

    def iterate_items(self, needs_images: bool) -> Iterator[InputItem]:
        """Yields the items of `iterate_tasks`, but only one for each video, which is not decoded.

        `needs_images` is as in `iterate_tasks`.
        """
        for file in self.fingerprints:
            yield from (task.item for task in self._iterate_file_tasks(file, needs_images))

    def read_video_frame(self, graph: SceneGraph) -> Image.Image | None:
        """Returns the video frame of `graph`, or None if its image is not a video. The video stays open."""
        if graph.image is None or graph.frame is None or not is_video(graph.image):
            return None
        if self._open_video is None or self._open_video.path != graph.image:
            self._open_video = VideoReader(graph.image)
        return check_aspect_ratio(graph, self._open_video.read_frame(graph.frame))

    def _iterate_file_tasks(self, file: Path, needs_images: bool) -> Iterator[ImageTask]:
        if not is_graph_file(file):
            item = InputItem(
                file, self.fingerprints[file][0], None, str(file), partial(self._hash_file, file)
            )
            yield ImageTask(item, lambda: file)
            return
        for graph, fingerprint, location in _read_fingerprinted_graphs(file, ValidationLog()):
            hash_content = partial(self._hash_graph, graph, needs_images)
            item = InputItem(file, fingerprint, graph.frame, graph.image, hash_content)
            yield ImageTask(item, partial(self._load_graph_input, graph, needs_images), location)

    def _hash_graph(self, graph: SceneGraph, needs_images: bool) -> str:
        """Returns a hash of `graph` and its image that does not depend on the image's directory."""
        if needs_images and graph.image:
            image_version: object = self._hash_file(graph.image)
        else:
            image_version = get_size_and_mtime(graph.image)
        image_name = graph.image and Path(graph.image).name
        return hash_values(dataclasses.replace(graph, image=image_name), image_version)

    def _load_graph_input(self, graph: SceneGraph, needs_images: bool) -> SceneGraph | DecodedImage:
        video_frame = self.read_video_frame(graph) if needs_images else None
        return graph if video_frame is None else DecodedImage(graph, video_frame)

    def _add_path(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory")
        if is_prepared_dataset(path):
            path = Path(get_graph_file(path, "test"))
        elif path.suffix.lower() not in (*SUFFIXES, *VIDEO_SUFFIXES) and not path.is_dir():
            reject_other_format(path)
        files = list(self._find_images(path)) if path.is_dir() else [path]
        if not files:
            reject_other_format(path)
            raise InputError(f"{path} contains no images. Pass each video or graph file by its own path.")
        for parent, siblings in itertools.groupby(files, lambda file: file.parent):
            directory = parent.resolve()
            self.directories.add_directory(directory)
            for file in siblings:
                self._add_file(directory / file.name)

    def _add_file(self, file: Path) -> None:
        if file in self.fingerprints:
            return
        if any("\ud800" <= character <= "\udfff" for character in str(file)):
            self.errors.append(InputError(f"{file}: a graph file cannot store a path that is not UTF-8"))
        elif is_graph_file(file):
            graphs = _read_fingerprinted_graphs(file, self.validation_log)
            self.fingerprints[file] = [fingerprint for _, fingerprint, _ in graphs]
            if not self.fingerprints[file]:
                raise InputError(f"{file} contains no graphs")
            self.image_count += len(self.fingerprints[file])
        elif file.exists() and not file.is_file():
            self.errors.append(InputError(f"{file}: not a regular file"))
        else:
            self.fingerprints[file] = [get_file_fingerprint(file)]
            self.image_count += VideoReader(file).estimate_sample_count(self._fps) if is_video(file) else 1

    def _find_images(self, root: Path) -> Iterator[Path]:
        """Yields the images under `root` in sorted order, except hidden files and earlier drawings."""

        def record_error(error: OSError) -> None:
            self.errors.append(InputError(f"{error.filename}: {error.strerror}"))

        for listing in walk_directory(root, record_error):
            if not listing.is_empty:  # An empty directory may be the mount point of an unmounted drive.
                self.directories.add_directory(listing.resolved_path)
            if SETTINGS_FILE in listing.file_names and DRAWINGS_DIRECTORY in listing.subdirectory_names:
                listing.subdirectory_names.remove(DRAWINGS_DIRECTORY)
            for file in (listing.path / name for name in listing.file_names):
                if file.suffix.lower() in SUFFIXES:
                    yield file
                elif file.suffix.lower() in (*VIDEO_SUFFIXES, *_CAMERA_RAW_SUFFIXES):
                    self.ignored_files.append(file)


def is_graph_file(file: Path) -> bool:
    """Returns whether `file` has the suffix of a graph file."""
    return file.suffix.lower() in _GRAPH_FILE_SUFFIXES


def _read_fingerprinted_graphs(file: Path, log: ValidationLog) -> Iterator[tuple[SceneGraph, str, str]]:
    """Yields each valid graph of `file` with its fingerprint and its location.

    The fingerprint does not depend on the line number, so editing one line invalidates no other result.
    """
    occurrence_counts = Counter[str]()
    graphs = skip_invalid(read_records(file), lambda record: (record.to_graph(log), record.location), log)
    for graph, location in graphs:
        graph_hash = hash_values(graph, get_size_and_mtime(graph.image))
        occurrence_counts[graph_hash] += 1
        yield graph, hash_values(graph_hash, occurrence_counts[graph_hash]), location


def _load_video_frame(file: Path, frame: SampledFrame) -> DecodedImage:
    image = frame.get_image()
    graph = SceneGraph(str(file), *image.size, frame=frame.frame_index, timestamp=frame.timestamp)
    return DecodedImage(graph, image)
