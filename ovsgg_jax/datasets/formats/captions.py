"""Reads images and their captions from every supported kind of caption file."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from ovsgg_jax.datasets.formats.caption_tables import normalize_caption, read_caption_table
from ovsgg_jax.datasets.formats.coco import CocoImage, read_coco_captions
from ovsgg_jax.datasets.formats.grounded_captions import read_grounded_captions
from ovsgg_jax.datasets.formats.json_records import is_json_array
from ovsgg_jax.datasets.formats.source import FileIndex
from ovsgg_jax.datasets.reader import is_prepared_dataset, read_split
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Relation, SceneGraph, ValidationLog
from ovsgg_jax.graphs.image_identity import PathCanonicalizer, resolve_image_path
from ovsgg_jax.graphs.validation import skip_invalid
from ovsgg_jax.storage.hashing import set_serialized_repr


@set_serialized_repr("Captioned")
class CaptionedImage(NamedTuple):
    """An image path, which may not exist, and its captions."""

    image: str
    captions: tuple[str, ...]
    id: int | str | None = None
    # Set only by files of grounded captions, which store triplets and their boxes instead of caption text.
    grounded: SceneGraph | None = None


def read_captions(
    sources: Sequence[str], log: ValidationLog | None = None
) -> tuple[list[CaptionedImage], Counter[str]]:
    """Reads caption files, and merges the captions of each image.

    Args:
        sources: Caption files or prepared datasets, and directories to search for their images.
        log: If set, invalid rows and graphs are skipped and logged. Otherwise the first raises InputError.

    Returns:
        The images in order of first appearance, and counts of dropped captions by description.

    Raises:
        InputError: If a source is missing, or a file has no captions.
    """
    paths = [Path(source).expanduser() for source in sources]
    if missing_paths := [path for path in paths if not path.exists()]:
        raise InputError(f"{missing_paths[0]}: no such file or directory")
    image_directories = [path for path in paths if path.is_dir() and not is_prepared_dataset(path)]
    if not (files := [path for path in paths if path not in image_directories]):
        raise InputError("the sources must include a caption file; directories are only searched for images")

    entries: dict[tuple[str, bool], CaptionedImage] = {}
    dropped, path_canonicalizer = Counter[str](), PathCanonicalizer()
    for file in dict.fromkeys(files):
        is_empty = True
        for entry in _read_caption_file(file, _ImageResolver(file, image_directories), log):
            captions = tuple(map(normalize_caption, entry.captions))
            dropped["empty captions"] += captions.count("")
            is_empty = is_empty and not any(captions) and not entry.grounded
            key = path_canonicalizer.get_key(entry.image), entry.grounded is None
            previous = entries.get(key, entry._replace(captions=(), grounded=None))
            entries[key] = previous._replace(
                captions=previous.captions + tuple(filter(None, captions)),
                grounded=_concatenate_graphs(previous.grounded, entry.grounded),
            )
        if is_empty:
            raise InputError(f"{file} contains no captions")
    return list(entries.values()), +dropped


class _ImageResolver:
    """Resolves the image references of one caption file to local paths.

    It tries the path relative to the file first. It then searches by file name in `directories`, or, if there
    are none, in the file's own directory.
    """

    def __init__(self, file: Path, directories: Sequence[Path]) -> None:
        self._file_directory, self._directories = file.parent.resolve(), directories
        self._url_paths_by_name: dict[str, str] = {}

    def resolve_reference(self, reference: str) -> str:
        """Returns the local path for `reference`, a path or URL. The result may not exist."""
        is_url = "://" in reference
        path = PurePosixPath(self._get_url_path(reference) if is_url else reference.replace("\\", "/"))
        parent_name = "" if is_url else path.parent.name
        direct_path = resolve_image_path(path.name if is_url else str(path), self._file_directory)
        if os.path.isfile(direct_path) or (parent_name and not self._directories):  # noqa: PTH113
            return direct_path
        match = Path(self._file_index.find_image(path.name))
        # If cats/1.jpg is missing, dogs/1.jpg must not be used instead.
        return str(match) if match.is_absolute() and parent_name in ("", match.parent.name) else direct_path

    def resolve_id(self, image_id: str) -> str:
        """Returns the local path for `image_id`, which COCO's file names pad to 12 digits."""
        path = self._file_index.find_image(f"{image_id:0>12}")
        return path if Path(path).is_absolute() else self.resolve_reference(image_id)

    def _get_url_path(self, url: str) -> str:
        path = unquote(re.sub(r"^.*?://[^/]*|[?#].*", "", url))
        name = PurePosixPath(path).name
        if (previous_path := self._url_paths_by_name.setdefault(name, path)) != path and name:
            raise InputError(
                f"the URL paths {previous_path} and {path} have the same file name, so their images cannot "
                "be distinguished. Write each image's local path"
            )
        return path

    @functools.cached_property
    def _file_index(self) -> FileIndex:
        return FileIndex(list(map(str, self._directories or [self._file_directory])))


def _read_caption_file(
    file: Path, resolver: _ImageResolver, log: ValidationLog | None
) -> Iterator[CaptionedImage]:
    suffix = file.suffix.lower()
    if file.is_dir() or suffix in (".jsonl", ".ndjson"):
        graphs = enumerate(read_split(file, "train", log), start=1)
        yield from skip_invalid(graphs, lambda entry: _convert_graph(file, *entry), log)
    elif suffix != ".json":
        for reference, caption in read_caption_table(file, log):
            yield CaptionedImage(resolver.resolve_reference(reference), (caption,))
    elif is_json_array(file):
        for graph in read_grounded_captions(file):
            yield CaptionedImage(resolver.resolve_id(str(graph.id)), (), graph.id, graph)
    else:
        for image, captions in read_coco_captions(file, CocoImage):
            yield CaptionedImage(resolver.resolve_reference(image.file_name), tuple(captions), image.id)


def _convert_graph(file: Path, graph_number: int, graph: SceneGraph) -> CaptionedImage:
    if graph.image is None or graph.frame is not None:
        raise InputError(f'{file}, graph {graph_number}: its "image" must name an image file')
    return CaptionedImage(graph.image, graph.captions, graph.id)


def _concatenate_graphs(graph_a: SceneGraph | None, graph_b: SceneGraph | None) -> SceneGraph | None:
    if graph_a is None or graph_b is None:
        return graph_a or graph_b
    offset = len(graph_a.objects)
    shifted_relations = (
        Relation(edge.subject + offset, edge.predicate, edge.object + offset) for edge in graph_b.relations
    )
    relations = (*graph_a.relations, *shifted_relations)
    return SceneGraph(None, 1, 1, graph_a.objects + graph_b.objects, relations, graph_a.id)
