"""Decodes video frames to RGB and applies their rotation. Frames are numbered from 0, in display order."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ovsgg_jax.errors import InputError
from ovsgg_jax.extras import build_missing_extra_error

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg"),
    *(".mts", ".m2ts", ".wmv", ".flv", ".ogv", ".3gp"),
)


def is_video(path: str | Path) -> bool:
    """Returns whether `path` has the suffix of a video file."""
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


class SampledFrame(NamedTuple):
    """A video frame that has not been converted to an image yet."""

    frame_index: int
    timestamp: float  # its presentation time in seconds, minus that of the first frame
    get_image: Callable[[], Image.Image]


class VideoReader:
    """Reads the video file at `path`, which is not opened until a frame is requested."""

    def __init__(self, path: str | Path) -> None:
        try:
            import av
        except ImportError:
            raise build_missing_extra_error("video", f"{path}: video needs PyAV") from None
        self.path, self._av = path, av
        self._remaining_frames: Iterator[tuple[int, Fraction, Any]] = iter(())
        self._last_frame: tuple[int, Any] | None = None

    def sample_frames(self, fps: float) -> Iterator[SampledFrame]:
        """Yields the first frame in each interval of 1/`fps` seconds."""
        next_interval, rate = 0, Fraction(str(fps))
        for frame_index, seconds, frame in self._decode_frames():
            if seconds * rate >= next_interval:
                next_interval = math.floor(seconds * rate) + 1
                yield SampledFrame(frame_index, float(seconds), partial(_convert_frame, frame))

    def estimate_sample_count(self, fps: float) -> int:
        """Estimates from the file's header how many frames `sample_frames` yields at `fps`."""
        try:
            with self._open_container() as file:
                rate = min(fps, file.streams.video[0].guessed_rate or fps)
                return max(math.ceil((file.duration or 0) / self._av.time_base * rate), 1)
        except (self._av.FFmpegError, IndexError):
            return 1  # `sample_frames` reports the error.

    def read_frame(self, frame_index: int) -> Image.Image:
        """Returns the frame at `frame_index`.

        Seeking is not frame-accurate, so this decodes sequentially. Request frames in increasing order.

        Raises:
            InputError: If the video is unreadable, or has fewer frames.
        """
        if self._last_frame is None or frame_index < self._last_frame[0]:
            self._remaining_frames = self._decode_frames()
        elif frame_index == self._last_frame[0]:
            return _convert_frame(self._last_frame[1])
        self._last_frame = None
        for decoded_index, _, frame in self._remaining_frames:
            if decoded_index == frame_index:
                self._last_frame = frame_index, frame
                return _convert_frame(frame)
        raise InputError(f"{self.path}: the video ends before frame {frame_index}")

    def _open_container(self) -> Any:
        # FFmpeg would parse the prefix of a relative name such as "10:30.mp4" as a protocol.
        return self._av.open(str(Path(self.path).absolute()))

    def _decode_frames(self) -> Iterator[tuple[int, Fraction, Any]]:
        """Yields (frame index, seconds since the first frame, frame)."""
        frame_index, start_seconds = 0, None
        try:
            with self._open_container() as file:
                for stream in file.streams.video[:1]:
                    for frame in file.decode(stream):
                        if frame.pts is None:
                            seconds = frame_index / Fraction(stream.guessed_rate or 25)
                        else:
                            seconds = frame.pts * stream.time_base
                        start_seconds = seconds if start_seconds is None else start_seconds
                        yield frame_index, seconds - start_seconds, frame
                        frame_index += 1
        except self._av.FFmpegError as error:
            cause = f"corrupt from frame {frame_index} on" if frame_index else "not a readable video"
            raise InputError(f"{self.path}: {cause} ({error.strerror})") from error
        if not frame_index:
            raise InputError(f"{self.path}: it has no video frames")


def _convert_frame(frame: Any) -> Image.Image:
    """Applies the rotation metadata, which phones write for portrait videos."""
    return frame.to_image().rotate(frame.rotation, expand=True)
