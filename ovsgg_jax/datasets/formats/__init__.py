"""The table of annotation formats. docs/reference/annotation-formats.md describes each.

A reader module defines `read_dataset(files: FileIndex) -> SourceDataset`. A writer module defines
`write_files(outputs: Outputs, context: WriterContext) -> None`. Both are imported on first use.
"""

from typing import NamedTuple


class Format(NamedTuple):
    """One annotation format.

    Attributes:
        reader: The name of its reader module in this package.
        writer: The name of its writer module, if `ovsgg convert-graphs` can write it.
        suffix: The suffix of the file that the writer creates, or "" if it creates a directory.
    """

    reader: str
    writer: str | None = None
    suffix: str = ""


FORMATS = {
    "graphs": Format("graphs", "graphs_writer", ".jsonl"),
    "coco": Format("coco", "coco_writer", ".json"),
    "yolo": Format("yolo"),
    "voc": Format("voc"),
    "csv": Format("csv_graphs", "csv_graphs_writer", ".csv"),
    "label-studio": Format("label_studio", "label_studio_writer", ".json"),
    "sgdet-annotate": Format("sgdet_annotate"),
    "psg": Format("psg"),
    "openimages": Format("openimages"),
    "hicodet": Format("hicodet"),
    "vg": Format("vg", "vg_writer"),
    "vg150": Format("vg150"),
    "gqa": Format("gqa"),
    "gqa200": Format("gqa200"),
    "vrd": Format("vrd"),
}
