"""A static HTML page for browsing many graphs. It needs no server or network access."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from ovsgg_jax.datasets.reader import is_shard_record_path
from ovsgg_jax.errors import escape_unprintable
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.graphs.jsonl import make_path_relativizer
from ovsgg_jax.visualization.templates import stream_template


class GalleryEntry(NamedTuple):
    """One graph in the gallery.

    Attributes:
        graph: The graph.
        drawing_path: The file of its drawing, if there is one.
        explanation: Why the graph has no relations, if it has none.
    """

    graph: SceneGraph
    drawing_path: Path | None
    explanation: str | None = None


def stream_gallery_html(entries: Iterable[GalleryEntry], output_directory: Path) -> Iterator[str]:
    """Yields the HTML of the gallery in chunks.

    Args:
        entries: The graphs to list. They are consumed lazily.
        output_directory: The resolved directory of the HTML file. Links to files inside it are relative.
    """
    relativize_path = make_path_relativizer(output_directory)

    def build_row(entry: GalleryEntry) -> tuple[GalleryEntry, str, str | None, str | None]:
        image = entry.graph.image
        # An image inside a prepared dataset is a record of an ArrayRecord shard, and has no URL.
        image_url = (
            None if image is None or is_shard_record_path(image) else _format_url(relativize_path(image))
        )
        drawing_url = None if entry.drawing_path is None else _format_url(relativize_path(entry.drawing_path))
        return entry, format_image_title(entry.graph, short=True), image_url, drawing_url

    return stream_template("gallery.html", rows=map(build_row, entries))


def format_image_title(graph: SceneGraph, short: bool = False) -> str:
    """Returns a display name for the image of `graph`. If `short`, the path has only its last directory."""
    if graph.image is None:
        name = "(no image)" if graph.id is None else f"id {graph.id}"
    else:
        name = str(Path(*Path(graph.image).parts[-2:])) if short else graph.image
    return escape_unprintable(name if graph.frame is None else f"{name}, frame {graph.frame}")


def _format_url(path_text: str) -> str:
    path = Path(path_text)
    return path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
