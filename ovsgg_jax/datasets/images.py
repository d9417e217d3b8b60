"""Decodes images of any supported format and color mode to upright RGB.

"Upright" means with the EXIF orientation applied.
"""

import contextlib
import io
import struct
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple, TypeGuard

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ovsgg_jax.datasets.photos import HEIF_SUFFIXES
from ovsgg_jax.datasets.reader import is_shard_record_path, read_image_bytes
from ovsgg_jax.datasets.videos import VideoReader, is_video
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.storage.remote import is_remote_path

EncodedImage = bytes | bytearray | memoryview | IO[bytes]
ImageInput = str | Path | EncodedImage | Image.Image | np.ndarray
MAX_PIXELS = 120_000_000

_ASPECT_RATIO_TOLERANCE = 0.02
_HEIC_SIGNATURES = (b"ftypheic", b"ftypheix")  # bytes 4 to 12 of a file
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_TOO_LARGE_MESSAGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels; save a smaller copy"
# What Pillow's decoders raise for a corrupt file.
_DECODE_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError),
    *(RuntimeError, TypeError, IndexError, struct.error),
)
_WARNING_FILTER_LOCK = threading.Lock()


class DecodedImage(NamedTuple):
    """A decoded image or video frame, and the graph that contains its path, size and frame number."""

    graph: SceneGraph
    image: Image.Image


class ImageHeader(NamedTuple):
    """An image's (width, height) after and before applying its EXIF orientation."""

    oriented_size: tuple[int, int]
    stored_size: tuple[int, int]
    is_rotated: bool  # or mirrored


def open_image(source: ImageInput, min_side: int | None = None) -> Image.Image:
    """Decodes an image to RGB, with its EXIF orientation applied and transparency composited on white.

    Args:
        source: A local path, a bucket URL, a path into a prepared dataset, a file's bytes, a binary file
            object, a PIL image or a uint8 array.
        min_side: If set, a JPEG file may be decoded at a reduced size, with sides of at least this many
            pixels.

    Raises:
        InputError: If the image is missing, corrupt, empty or larger than `MAX_PIXELS`.
    """
    name = source if isinstance(source, str | Path) else "the image"
    try:
        if isinstance(source, str | Path):
            return _decode_file(_open_path(source), min_side)
        if is_encoded_image(source):
            return _decode_file(_buffer_encoded_image(source), min_side)
        image = source if isinstance(source, Image.Image) else _convert_array(np.asarray(source))
        _check_pixel_count(image)
        return _convert_to_rgb(ImageOps.exif_transpose(image))
    except Image.UnidentifiedImageError:
        raise InputError(f"{name}: not an image in a known format") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name}: {_TOO_LARGE_MESSAGE}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except FileNotFoundError:  # The error from a bucket has no `strerror`.
        raise InputError(f"{name}: No such file or directory") from None
    except _DECODE_ERRORS as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or f'corrupt: {error}'}") from error


def is_encoded_image(source: object) -> TypeGuard[EncodedImage]:
    """Returns whether `source` is bytes or a file object."""
    return isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")


def load_graph_image(graph: SceneGraph, min_side: int | None = None) -> Image.Image:
    """Decodes the image or video frame of a graph. It may be a scaled copy of the annotated image.

    Args:
        graph: Its `image` and `frame` locate the image.
        min_side: As in `open_image`.

    Raises:
        InputError: If `graph` has no image, or the image is unreadable or has another aspect ratio.
    """
    if graph.image is None:
        raise InputError(
            'a graph has no "image"; it is optional only with --given-objects and the visual or layout scorer'
        )
    if graph.frame is not None and is_video(graph.image):
        return check_aspect_ratio(graph, VideoReader(graph.image).read_frame(graph.frame))
    image = open_image(graph.image, min_side)
    if min_side is not None and not has_aspect_ratio(graph, *image.size):
        image = open_image(graph.image)  # The error must state the file's size, not the reduced one.
    return check_aspect_ratio(graph, image)


def has_aspect_ratio(graph: SceneGraph, width: int, height: int) -> bool:
    """Returns whether `graph` has the aspect ratio `width` / `height`, within 2%."""
    return abs(width * graph.height / (height * graph.width) - 1) <= _ASPECT_RATIO_TOLERANCE


def check_aspect_ratio(graph: SceneGraph, image: Image.Image) -> Image.Image:
    """Returns `image`, or raises InputError if its aspect ratio differs from that of `graph`."""
    check_image_size(graph, *image.size)
    return image


def check_image_size(graph: SceneGraph, width: int, height: int) -> None:
    """Raises InputError if an upright image of `width` x `height` has another aspect ratio than `graph`."""
    if not has_aspect_ratio(graph, width, height):
        raise InputError(
            f"{graph.image or 'the image'} is {width}x{height} when upright, "
            f"but its graph specifies {graph.width}x{graph.height}, so the boxes would be misaligned"
        )


def read_image_header(path: str) -> ImageHeader | None:
    """Reads the header of the local image at `path`. Returns None if the file is unreadable."""
    with (
        contextlib.suppress(*_DECODE_ERRORS, Image.DecompressionBombError),
        _suppress_pillow_warnings(),
        Image.open(path) as image,
    ):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        oriented_size = image.size[::-1] if orientation in _TRANSPOSED_ORIENTATIONS else image.size
        return ImageHeader(oriented_size, image.size, is_rotated=orientation in range(2, 9))
    return None


def _open_path(path: str | Path) -> str | Path | io.BytesIO:
    if Path(path).suffix.lower() in HEIF_SUFFIXES:
        _register_heif_plugin()
    return io.BytesIO(read_image_bytes(path)) if is_shard_record_path(path) or is_remote_path(path) else path


def _buffer_encoded_image(source: EncodedImage) -> io.BytesIO:
    """Copies `source` into memory. Like Pillow, it reads a seekable file object from its start."""
    if not isinstance(source, bytes | bytearray | memoryview):
        if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
            raise InputError("a file object must be open, in binary mode ('rb')")
        with contextlib.suppress(AttributeError, io.UnsupportedOperation):
            source.seek(0)
        source = source.read()
    if bytes(source[4:12]) in _HEIC_SIGNATURES:
        _register_heif_plugin()
    return io.BytesIO(source)


def _decode_file(file: str | Path | io.BytesIO, min_side: int | None) -> Image.Image:
    with _suppress_pillow_warnings():
        image = Image.open(file)
    with image:
        _check_pixel_count(image)
        if min_side is not None:
            image.draft(None, (min_side, min_side))
        # Decoding is slow, so it runs outside the lock, except for TIFF, which reads its tags as it decodes.
        with _suppress_pillow_warnings() if image.format == "TIFF" else contextlib.nullcontext():
            image.load()
        with _suppress_pillow_warnings():
            image.getexif()
        ImageOps.exif_transpose(image, in_place=True)
        return _convert_to_rgb(image)


@contextlib.contextmanager
def _suppress_pillow_warnings() -> Iterator[None]:
    """Hides warnings about invalid metadata and large images. Warning filters are global, hence the lock."""
    with _WARNING_FILTER_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _register_heif_plugin() -> None:
    try:
        import pillow_heif
    except ImportError:
        raise InputError("reading HEIC needs a plug-in; run: pip install pillow-heif") from None
    pillow_heif.register_heif_opener()


def _check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{image.width}x{image.height} is {_TOO_LARGE_MESSAGE}")
    if not image.width * image.height:
        raise InputError("it has no pixels")


def _convert_array(pixels: np.ndarray) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"an array must be uint8 of shape (height, width, 3), not {pixels.dtype} of {pixels.shape}"
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _convert_to_8_bit(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        # CMYK values depend on their ICC profile. If it is invalid, Pillow's naive conversion below applies.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Rescales a 16-bit, 32-bit or float grayscale image, which Pillow would clip.

    Files do not store their white level, so it is the smallest of 1, 255 and 65535 that no pixel exceeds.
    """
    pixels = np.nan_to_num(np.asarray(image, np.float32))
    max_value = pixels.max()
    white_level = 1 if image.mode == "F" and max_value <= 1 else 255 if max_value <= 255 else 65535
    return Image.fromarray((pixels.clip(0, white_level) * (255 / white_level)).round().astype(np.uint8))
