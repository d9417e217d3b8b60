"""The file suffixes of supported images, and a sample image. `images` decodes them."""

import importlib.util
from pathlib import Path

from ovsgg_jax.errors import InputError

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".avif", ".gif"),
    *(".tif", ".tiff", ".bmp", ".tga", ".ppm", ".pgm", ".pbm", ".pnm", *HEIF_SUFFIXES),
)


def sample_photo() -> Path:
    """Returns the path of scikit-image's image of a cup of coffee (CC0, by Rachel Michetti).

    Raises:
        InputError: If scikit-image is not installed.
    """
    package = importlib.util.find_spec("skimage")  # Importing it would be slow.
    if package is None or package.origin is None:
        raise InputError("the sample image comes with scikit-image; run: pip install scikit-image")
    return Path(package.origin).parent / "data" / "coffee.png"
