import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from ovsgg_jax import InputError, SceneGraph
from ovsgg_jax.datasets.images import load_graph_image, open_image
from ovsgg_jax.datasets.photos import sample_photo

pytestmark = pytest.mark.filterwarnings("error")

COLORS = np.array([[(255, 0, 0), (0, 102, 0), (0, 0, 255)], [(255,) * 3, (0,) * 3, (51, 153, 204)]], np.uint8)
RGB_IMAGE = Image.fromarray(COLORS.repeat(16, axis=0).repeat(16, axis=1))
GRAY_PIXELS = np.asarray(RGB_IMAGE.convert("L"))
# How a camera stores the pixels, for each value of the EXIF orientation.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def assert_images_close(image, expected, tolerance=0):
    assert image.mode == "RGB"
    np.testing.assert_allclose(
        np.asarray(image, int), np.asarray(expected.convert("RGB"), int), atol=tolerance
    )


def encode_image(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def make_png_with_header_size(width, height):
    data = encode_image(RGB_IMAGE, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", EXIF_TRANSPOSES)
def test_open_image_applies_exif_orientation(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"rotated.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(suffix, {})
    RGB_IMAGE.transpose(EXIF_TRANSPOSES[orientation]).save(path, exif=exif, **options)
    assert_images_close(open_image(path), RGB_IMAGE, tolerance=2 if suffix == "jpg" else 0)
    with Image.open(path) as opened:
        assert_images_close(open_image(opened), open_image(path))


@pytest.mark.parametrize(
    ("mode", "name"),
    [("CMYK", "a.tif"), ("CMYK", "a.jpg"), ("P", "a.gif"), ("P", "a.png"), ("RGBA", "Été à l'eau.PNG")],
)
def test_open_image_converts_color_modes(tmp_path, mode, name):
    RGB_IMAGE.convert(mode).save(tmp_path / name, quality=100 if name.endswith("jpg") else None)
    assert_images_close(open_image(tmp_path / name), RGB_IMAGE, tolerance=2 if name.endswith("jpg") else 0)


@pytest.mark.parametrize(
    ("pixels", "name"),
    [
        (GRAY_PIXELS, "8.png"),
        (GRAY_PIXELS.astype(np.uint16) * 257, "16.png"),
        (GRAY_PIXELS.astype(np.uint16) * 257, "16.pgm"),
        (GRAY_PIXELS.astype(np.uint16), "8-in-16.png"),
        (GRAY_PIXELS.astype(np.int32), "32.tif"),
        (GRAY_PIXELS.astype(np.float32) / 255, "float.tif"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_open_image_rescales_grayscale_of_any_bit_depth(tmp_path, pixels, name):
    Image.fromarray(pixels).save(tmp_path / name)
    assert_images_close(open_image(tmp_path / name), Image.fromarray(GRAY_PIXELS))


def test_open_image_composites_transparency_on_white():
    assert_images_close(
        open_image(Image.new("RGBA", (4, 3), (9, 9, 9, 0))), Image.new("RGB", (4, 3), "white")
    )


def test_open_image_ignores_corrupt_metadata(tmp_path):
    RGB_IMAGE.save(tmp_path / "a.png", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0abc")
    RGB_IMAGE.convert("CMYK").save(tmp_path / "b.tif", icc_profile=b"not a profile")
    assert_images_close(open_image(tmp_path / "a.png"), RGB_IMAGE)
    assert_images_close(open_image(tmp_path / "b.tif"), RGB_IMAGE)


def test_open_image_accepts_only_uint8_image_arrays():
    assert_images_close(open_image(np.asarray(RGB_IMAGE)), RGB_IMAGE)
    assert_images_close(open_image(GRAY_PIXELS[..., None]), Image.fromarray(GRAY_PIXELS))
    for invalid_array in (np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 4, 3), np.uint8)):
        with pytest.raises(InputError, match=r"must be uint8 of shape|no pixels"):
            open_image(invalid_array)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an image"),
        (b"<html>Not found</html>", "not an image"),
        (encode_image(RGB_IMAGE, "JPEG")[:-60], "corrupt"),
        (encode_image(RGB_IMAGE, "PNG")[:-60], "corrupt"),
        (make_png_with_header_size(10_000, 10_000), "corrupt"),  # Below MAX_PIXELS, but Pillow would warn.
    ],
    ids=["empty", "HTML", "truncated JPEG", "truncated PNG", "large"],
)
def test_open_image_error_names_corrupt_file(tmp_path, content, message):
    (tmp_path / "corrupt.jpg").write_bytes(content)
    with pytest.raises(InputError, match=f"corrupt.jpg: {message}"):
        open_image(tmp_path / "corrupt.jpg")


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_open_image_rejects_oversized_image_before_decoding(tmp_path, monkeypatch, side):
    (tmp_path / "oversized.png").write_bytes(make_png_with_header_size(side, side))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(InputError, match=r"oversized\.png: .*limit of 120 megapixels"):
        open_image(tmp_path / "oversized.png")


@pytest.mark.parametrize(
    ("size", "reduced_size"), [((8688, 5792), (1086, 724)), ((20_000, 1400), (10_000, 700))]
)
def test_open_image_decodes_large_jpeg_at_full_or_reduced_size(tmp_path, size, reduced_size):
    Image.new("L", size, 90).save(tmp_path / "large.jpg")
    assert open_image(tmp_path / "large.jpg").size == size
    assert open_image(tmp_path / "large.jpg", min_side=620).size == reduced_size


def test_open_image_reads_heic_with_plugin(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(RGB_IMAGE).save(
        tmp_path / "a.HEIC", quality=-1, chroma=444
    )
    assert_images_close(open_image(tmp_path / "a.HEIC"), RGB_IMAGE, tolerance=3)


def test_open_image_error_names_missing_heic_plugin(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"a\.heic: .*pip install pillow-heif"):
        open_image(tmp_path / "a.heic")


def test_load_graph_image_checks_aspect_ratio(tmp_path):
    RGB_IMAGE.save(path := str(tmp_path / "a.png"))
    assert load_graph_image(SceneGraph(path, 96, 64)).size == (48, 32)
    with pytest.raises(InputError, match="is 48x32 when upright, but its graph specifies 32x48"):
        load_graph_image(SceneGraph(path, 32, 48))


def test_sample_photo_is_installed():
    assert open_image(sample_photo()).size == (600, 400)
