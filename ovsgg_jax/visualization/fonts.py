"""Font selection. Pillow's default font has few non-ASCII glyphs, so system fonts take precedence."""

import contextlib
import functools
import os

from PIL import ImageFont

from ovsgg_jax.errors import InputError

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow searches the font directories of Linux, macOS and Windows for these files.
_PREFERRED_FONTS = (
    "DejaVuSans.ttf",
    "Arial.ttf",
    "arial.ttf",
    "NotoSans-Regular.ttf",
    "LiberationSans-Regular.ttf",
)
_CJK_FONTS = ("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "Arial Unicode.ttf", "msyh.ttc", "malgun.ttf")
_NONCHARACTER = "\U0010ffff"


def select_font(text: str, size: int) -> Font:
    """Returns the first font that has a glyph for every character of `text`, or else the first font.

    Args:
        text: The text to draw.
        size: The font size, in pixels.

    Raises:
        InputError: If the environment variable OVSGG_FONT, which names the first font to try, is invalid.
    """
    fonts = _load_fonts(os.environ.get("OVSGG_FONT"), size)
    return next((font for font in fonts if all(_has_glyph(font, character) for character in text)), fonts[0])


@functools.cache
def _load_fonts(user_font: str | None, size: int) -> list[Font]:
    try:
        fonts: list[Font] = [ImageFont.truetype(user_font, size)] if user_font else []
    except OSError:
        raise InputError(f"OVSGG_FONT={user_font} is not a font; set it to a .ttf or .otf file") from None
    for file_name in (*_PREFERRED_FONTS, *_CJK_FONTS):
        with contextlib.suppress(OSError):
            fonts.append(ImageFont.truetype(file_name, size))
    return [*fonts, ImageFont.load_default(size)]


@functools.lru_cache(maxsize=1 << 14)
def _has_glyph(font: Font, character: str) -> bool:
    # A font renders the same placeholder glyph for every unsupported character.
    return character.isascii() or bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER))
