"""Writes tracks.csv: the intervals of a video during which each relation between tracked objects holds."""

import itertools
import logging
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ovsgg_jax.datasets.videos import is_video
from ovsgg_jax.errors import escape_unprintable
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.graphs.jsonl import relativize_path
from ovsgg_jax.storage.csv_cells import open_csv_writer
from ovsgg_jax.storage.files import write_file_atomically
from ovsgg_jax.storage.result_store import ResultStore

TRACKS_FILE = "tracks.csv"
_LOGGER = logging.getLogger(__name__)


class _TrackedRelation(NamedTuple):
    subject: str
    subject_track_id: int | str
    predicate: str
    object: str
    object_track_id: int | str


class _Interval(NamedTuple):
    """Consecutive sampled frames that contain a relation. The end is inclusive."""

    start_time: float | None
    end_time: float | None
    start_frame: int
    end_frame: int
    frame_count: int
    mean_score: float


_COLUMNS = ("video", *_TrackedRelation._fields, *_Interval._fields)


class _VideoRelations:
    """The relations of one video's frames, which may be added in any order."""

    def __init__(self) -> None:
        self.has_track_ids = False
        self._timestamps: dict[int, float | None] = {}
        self._scores_by_frame: defaultdict[_TrackedRelation, dict[int, float]] = defaultdict(dict)

    def add_frame(self, frame_index: int, graph: SceneGraph) -> None:
        self._timestamps[frame_index] = graph.timestamp
        self.has_track_ids |= any(node.track_id is not None for node in graph.objects)
        for edge in graph.relations:
            subject, object_ = graph.objects[edge.subject], graph.objects[edge.object]
            if subject.track_id is not None and object_.track_id is not None:
                key = _TrackedRelation(
                    subject.name, subject.track_id, edge.predicate, object_.name, object_.track_id
                )
                self._scores_by_frame[key].setdefault(frame_index, edge.score or 0.0)

    def list_intervals(self) -> list[tuple[_TrackedRelation, _Interval]]:
        """Returns every interval of every relation, by start frame and then by descending score."""
        next_frames = dict(itertools.pairwise(sorted(self._timestamps)))
        intervals = [
            (relation, self._build_interval(frames, scores))
            for relation, scores in self._scores_by_frame.items()
            for frames in _split_at_gaps(sorted(scores), next_frames)
        ]
        return sorted(intervals, key=lambda row: (row[1].start_frame, -row[1].mean_score))

    def _build_interval(self, frames: list[int], scores: dict[int, float]) -> _Interval:
        start, end = frames[0], frames[-1]
        mean_score = statistics.fmean(scores[frame] for frame in frames)
        return _Interval(self._timestamps[start], self._timestamps[end], start, end, len(frames), mean_score)


def write_tracks(store: ResultStore) -> Path | None:
    """Writes tracks.csv for the results in `store`, or removes it if no video frame has a track id.

    A file of that name with other columns is the user's own, and is left unchanged.

    Returns:
        The file's path, if it was written.
    """
    videos: defaultdict[str, _VideoRelations] = defaultdict(_VideoRelations)
    directory = store.directory.resolve()
    for graph, key, *_ in store:
        if graph.frame is not None:
            # Frames that are separate image files belong to the video that their graph file describes.
            video = graph.image if graph.image and is_video(graph.image) else str(store.get_input_path(key))
            videos[video].add_frame(graph.frame, graph)

    path, has_tracks = store.directory / TRACKS_FILE, any(video.has_track_ids for video in videos.values())
    if path.exists() and not _has_expected_header(path):
        if has_tracks:
            message = f"{path} has other columns, so it was not replaced. Move it, and repeat the command."
            _LOGGER.warning("%s", escape_unprintable(message))
        return None
    if not has_tracks:
        path.unlink(missing_ok=True)
        return None
    with (
        write_file_atomically(path) as temporary_path,
        open_csv_writer(temporary_path, _COLUMNS) as write_row,
    ):
        for video, relations in videos.items():
            stored_path = relativize_path(video, directory)
            for relation, interval in relations.list_intervals():
                write_row((stored_path, *relation, *interval))
    return path


def _split_at_gaps(frames: list[int], next_frames: dict[int, int]) -> Iterator[list[int]]:
    """Splits the sorted `frames` wherever one is not followed by its successor in `next_frames`."""
    start = 0
    for end, (previous_frame, frame) in enumerate(itertools.pairwise(frames), start=1):
        if next_frames[previous_frame] != frame:
            yield frames[start:end]
            start = end
    yield frames[start:]


def _has_expected_header(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline().strip() == ",".join(_COLUMNS)
