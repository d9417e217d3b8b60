"""Writes small source files, and converts them."""

import json
from pathlib import Path

from PIL import ExifTags, Image

from ovsgg_jax.graphs import read_graphs


def write_image(path, size=(200, 100), orientation=1, color="black"):
    """Writes an image of the stored `size`, with an EXIF `orientation`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", size, color).save(path, exif=exif)


def write_text(path, content):
    """Writes `content`, as JSON unless it is a string, with a byte order mark and CRLF line endings."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    Path(path).write_text(text, encoding="utf-8-sig", newline="\r\n")


def convert_sources(run_cli, format_name, *sources):
    """Converts `sources` to a graph file, and returns the command's result and the graphs."""
    output = Path("converted.jsonl")
    output.unlink(missing_ok=True)
    result = run_cli("convert-graphs", *sources, "--from", format_name, "--out", output)
    return result, list(read_graphs(output)) if output.exists() else None


def list_boxes(graph):
    return [(node.name, *node.box) for node in graph.objects]
