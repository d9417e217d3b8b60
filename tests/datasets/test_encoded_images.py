"""`open_image` on bytes and file objects."""

import io
import os

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from ovsgg_jax import InputError
from ovsgg_jax.datasets.images import open_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def test_open_image_rotates_bytes_and_file_objects(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PIXELS).save(path := tmp_path / "image.png", exif=exif)
    content = path.read_bytes()
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, content)
    os.close(write_descriptor)
    with path.open("rb") as file, os.fdopen(read_descriptor, "rb") as pipe:
        for source in (content, bytearray(content), memoryview(content), file, file, pipe):
            np.testing.assert_array_equal(open_image(source), np.rot90(PIXELS, -1))
        assert not file.closed


def test_open_image_recognizes_heic_bytes():
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.new("RGB", (64, 32))).save(file)
    assert open_image(file.getvalue()).size == (64, 32)


@pytest.mark.parametrize(
    ("source", "message"), [(b"", "not an image"), (b"a.jpg", "not an image"), (io.StringIO(), "binary mode")]
)
def test_open_image_rejects_other_content(source, message):
    with pytest.raises(InputError, match=message):
        open_image(source)
