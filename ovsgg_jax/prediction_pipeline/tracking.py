"""Assigns a `track_id` to each object in a video, with the `trackers` library.

It uses the SORT tracker, camera motion compensation (CMC) and the IoU of enlarged boxes (buffered IoU, BIoU).
"""

import dataclasses
import itertools
import logging
import math
from collections import defaultdict, deque
from types import ModuleType
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from ovsgg_jax.datasets.videos import VideoReader
from ovsgg_jax.errors import InputError
from ovsgg_jax.extras import build_missing_extra_error
from ovsgg_jax.graphs import Box, SceneGraph
from ovsgg_jax.storage.result_store import InputItem, ResultKey, ResultStore

_THUMBNAIL_SIDE = 320  # Optical flow has a fixed search range, so a small image tolerates faster motion.
_MAX_ZOOM = 2  # A larger change of scale between sampled frames is a failed estimate, as at a scene cut.
_BOX_BUFFER_RATIO = 0.3  # Boxes are enlarged for matching, because objects move far between sampled frames.
_MAX_MISSED_SECONDS = 3
_MAX_FPS = 30  # A higher --fps usually means every frame, so it does not extend `_MAX_MISSED_SECONDS`.
_UNASSIGNED = -1  # the library's `tracker_id` of a new track


def import_trackers() -> ModuleType:
    """Returns the `trackers` package, or raises an InputError that names the missing dependency."""
    try:
        import trackers
    except ModuleNotFoundError:
        raise build_missing_extra_error("video", "video needs the trackers package") from None
    except ImportError as error:
        raise InputError(
            f"video tracking cannot load OpenCV ({error}); on Debian or Ubuntu, run: "
            "apt-get install libgl1 libglib2.0-0"
        ) from None
    logging.getLogger("trackers").setLevel(logging.ERROR)  # It warns about every frame without texture.
    return trackers


def build_thumbnail(frame: Image.Image) -> Image.Image:
    """Returns the copy of the RGB `frame` from which `ObjectTracker` estimates the camera's motion."""
    scale = _THUMBNAIL_SIDE / max(frame.size)
    size = math.ceil(frame.width * scale), math.ceil(frame.height * scale)
    return frame.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)


class ObjectTracker:
    """Tracks the objects of one video. Each class has its own SORT tracker, so a track has one name.

    Args:
        fps: The number of sampled frames per second.
    """

    def __init__(self, fps: float) -> None:
        self._library = library = import_trackers()
        self._motion_estimator = library.CMC(library.CMCConfig(downscale=1))
        self._new_track_ids = itertools.count(1)
        self._trackers_by_name: defaultdict[str, Any] = defaultdict(
            lambda: library.SORTTracker(
                lost_track_buffer=math.ceil(_MAX_MISSED_SECONDS * min(max(fps, 1), _MAX_FPS)),  # in frames
                minimum_consecutive_frames=1,
                iou=library.BIoU(_BOX_BUFFER_RATIO),
            )
        )

    def assign_track_ids(self, graph: SceneGraph, thumbnail: Image.Image) -> SceneGraph:
        """Returns `graph`, the next sampled frame, with track ids. `thumbnail` is from `build_thumbnail`."""
        camera_motion = self._estimate_camera_motion(thumbnail, graph.width)
        nodes = list(graph.objects)
        for name in dict.fromkeys([*(node.name for node in nodes), *self._trackers_by_name]):
            indices = [index for index, node in enumerate(nodes) if node.name == name]
            track_ids = self._update_class_tracker(
                name, [nodes[index].box for index in indices], camera_motion
            )
            for index, track_id in zip(indices, track_ids, strict=True):
                nodes[index] = dataclasses.replace(nodes[index], track_id=track_id)
        return dataclasses.replace(graph, objects=tuple(nodes))

    def _estimate_camera_motion(self, thumbnail: Image.Image, width: int) -> Float[np.ndarray, "2 3"]:
        """Returns the affine map from the previous frame to this one, in pixels of a frame of `width`."""
        motion = self._motion_estimator.estimate(np.ascontiguousarray(np.asarray(thumbnail)[..., ::-1]))
        if not 1 / _MAX_ZOOM <= math.hypot(*motion[:, 0]) <= _MAX_ZOOM:
            return np.eye(2, 3)
        return motion * (1, 1, width / thumbnail.width)

    def _update_class_tracker(
        self, name: str, boxes: list[Box], camera_motion: Float[np.ndarray, "2 3"]
    ) -> list[int]:
        """Returns the track id of each of `boxes`. The model's thresholds have already selected them."""
        import supervision

        tracker = self._trackers_by_name[name]
        self._library.CMC.apply_batch(camera_motion, tracker.tracks)
        detections = supervision.Detections(np.array(boxes, float).reshape(-1, 4))
        track_ids = tracker.update(detections).tracker_id.tolist()
        # SORT starts a track for each unmatched box, in order, but assigns its id only at its next match.
        new_indices = [index for index, track_id in enumerate(track_ids) if track_id == _UNASSIGNED]
        new_tracks = [track for track in tracker.tracks if track.tracker_id == _UNASSIGNED]
        for index, track in zip(new_indices, new_tracks, strict=True):
            track_ids[index] = track.tracker_id = next(self._new_track_ids)
        if not tracker.tracks:
            del self._trackers_by_name[name]
        return track_ids


class ResumableTracker:
    """Tracks the objects of several videos, one after another.

    It replays a video's stored frames before its new ones, so a resumed run assigns the same ids as an
    uninterrupted one.

    Args:
        store: The results of earlier runs.
        fps: The number of sampled frames per second.
    """

    def __init__(self, store: ResultStore, fps: float) -> None:
        self._store, self._fps = store, fps
        self._key: ResultKey | None = None

    def assign_track_ids(self, item: InputItem, graph: SceneGraph, thumbnail: Image.Image) -> SceneGraph:
        """Like `ObjectTracker.assign_track_ids`, for the `graph` of the video frame `item`."""
        if (key := self._store.get_item_key(item)) != self._key:
            self._key, self._tracker, self._video = key, ObjectTracker(self._fps), VideoReader(item.file)
            self._stored_frames = deque(self._read_stored_frames(item))
        while self._stored_frames and self._stored_frames[0][0] < (item.frame_index or 0):
            frame_index, stored_graph = self._stored_frames.popleft()
            self._tracker.assign_track_ids(stored_graph, build_thumbnail(self._video.read_frame(frame_index)))
        return self._tracker.assign_track_ids(graph, thumbnail)

    def _read_stored_frames(self, item: InputItem) -> list[tuple[int, SceneGraph]]:
        """Returns the frame index and the objects of each stored graph of the video, in frame order."""
        if not self._store.has_item_key(item):
            return []
        graphs_by_frame = {
            result.graph.frame or 0: dataclasses.replace(result.graph, relations=())
            for result in self._store
            if result.key == self._key
        }
        return sorted(graphs_by_frame.items())
