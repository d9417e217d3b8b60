"""Renders this package's Jinja templates. All values are HTML-escaped."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import jinja2
from PIL import Image

from ovsgg_jax.errors import escape_unprintable


def render_template(file_name: str, /, **context: Any) -> str:
    """Renders the template `file_name` with the variables in `context`."""
    return "".join(stream_template(file_name, **context))


def stream_template(file_name: str, /, **context: Any) -> Iterator[str]:
    """Renders the template `file_name` with the variables in `context`, and yields the text in chunks."""
    return _ENVIRONMENT.get_template(file_name).generate(context)


def _encode_data_url(image: Image.Image) -> str:
    # Chroma subsampling would blur colored text.
    image.save(buffer := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("ovsgg_jax", "visualization"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {"data_url": _encode_data_url, "escape_unprintable": escape_unprintable}
