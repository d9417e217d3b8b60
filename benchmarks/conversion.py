"""Measures the CPU time and peak memory of `ovsgg convert-graphs` on generated datasets."""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from ovsgg_jax.datasets.formats import FORMATS
from ovsgg_jax.graphs import Node, Relation, SceneGraph, write_graphs

_IMAGE_SIZE = 128
_NODES = tuple(Node(f"class {index}", (8.0 * index, 16.0, 8.0 * index + 32, 80.0)) for index in range(5))
_RELATIONS = tuple(Relation(index, f"predicate {index}", index + 1) for index in range(3))
_WRITTEN_FORMATS = ("coco", "csv", "label-studio", "vg")
_PER_IMAGE_FORMATS = ("yolo", "voc", "sgdet-annotate")


def main() -> None:
    """Prints a Markdown table with one row for each conversion and dataset size."""
    parser = argparse.ArgumentParser(description=__doc__)
    format_names = (*_WRITTEN_FORMATS, *_PER_IMAGE_FORMATS)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000], help="dataset sizes")
    parser.add_argument(
        "--formats", nargs="+", choices=format_names, default=format_names, help="default: all"
    )
    arguments = parser.parse_args()
    print("| From | To | Images | CPU seconds | Peak MiB |\n|---|---|---|---|---|")
    for image_count in arguments.images:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory).resolve()
            write_graphs(directory / "graphs.jsonl", _generate_graphs(directory, image_count))
            for format_name in arguments.formats:
                if format_name in _WRITTEN_FORMATS:
                    source = format_name + FORMATS[format_name].suffix
                    _measure_conversion(directory, "graphs.jsonl", "graphs", source, format_name, image_count)
                else:
                    source = _write_per_image_files(directory, format_name, image_count)
                _measure_conversion(
                    directory, source, format_name, f"{format_name}.jsonl", "graphs", image_count
                )


def _generate_graphs(directory: Path, image_count: int) -> Iterator[SceneGraph]:
    """Writes the images as a side effect."""
    Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE)).save(content := io.BytesIO(), "JPEG")
    (directory / "images").mkdir()
    for index in range(image_count):
        (path := directory / "images" / f"{index}.jpg").write_bytes(content.getvalue())
        yield SceneGraph(str(path), _IMAGE_SIZE, _IMAGE_SIZE, _NODES, _RELATIONS, index)


def _write_per_image_files(directory: Path, format_name: str, image_count: int) -> str:
    """Writes the same annotation for every image, and returns the SOURCE relative to `directory`."""
    names = [node.name for node in _NODES]
    boxes = [
        ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1) for x1, y1, x2, y2 in (node.box for node in _NODES)
    ]
    (label_directory := directory / ("labels" if format_name == "yolo" else format_name)).mkdir()
    if format_name == "yolo":
        (directory / "data.yaml").write_text(f"train: images\nnames: {names}\n")
        lines = (
            " ".join(map(str, [index, *(value / _IMAGE_SIZE for value in box)]))
            for index, box in enumerate(boxes)
        )
        suffix, text = ".txt", "\n".join(lines)
    elif format_name == "voc":
        template = (
            "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        )
        objects = "".join(template.format(node.name, *node.box) + "</bndbox></object>" for node in _NODES)
        size = f"<size><width>{_IMAGE_SIZE}</width><height>{_IMAGE_SIZE}</height></size>"
        suffix, text = ".xml", f"<annotation>{size}{objects}</annotation>"
    else:
        for file_name, keys in (
            ("labels", names),
            ("relationships", [edge.predicate for edge in _RELATIONS]),
        ):
            ids = {key: label for label, key in enumerate(keys, start=1)}
            (label_directory / f"{file_name}.json").write_text(json.dumps(ids))
        annotation = {
            "image-name": "../images/INDEX.jpg",
            "width": _IMAGE_SIZE,
            "height": _IMAGE_SIZE,
            "boxes_1024": [[value * 1024 / _IMAGE_SIZE for value in box] for box in boxes],
            "labels": list(range(1, len(names) + 1)),
            "relationships": [[edge.subject, edge.object] for edge in _RELATIONS],
            "predicates": list(range(1, len(_RELATIONS) + 1)),
        }
        suffix, text = ".json", json.dumps(annotation)
    for index in range(image_count):
        (label_directory / f"{index}{suffix}").write_text(text.replace("INDEX", str(index)))
    return "data.yaml" if format_name == "yolo" else format_name


def _measure_conversion(
    directory: Path, source: str, source_format: str, output: str, output_format: str, image_count: int
) -> None:
    command = [sys.executable, "-c", "import sys, ovsgg_jax.cli; sys.exit(ovsgg_jax.cli.main())"]
    command += ["convert-graphs", source, "--from", source_format, "--to", output_format, "--out", output]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        _, status, usage = os.wait4(process.pid, 0)
        summary, _ = process.communicate()
    if status or f"{len(_NODES) * image_count:,}" not in summary:
        raise SystemExit(f"the conversion from {source_format} to {output_format} failed:\n{summary}")
    seconds, mebibytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024  # Linux reports KiB.
    print(
        f"| {source_format} | {output_format} | {image_count:,} | {seconds:.1f} | {mebibytes:.0f} |",
        flush=True,
    )


if __name__ == "__main__":
    main()
