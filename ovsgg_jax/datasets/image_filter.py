"""Selects the images that `ovsgg prepare` stores: readable, with a valid graph, and not leaked.

A training image is leaked if it is also in the validation or test split. A fingerprint is a content hash with
perceptual features, which also finds resized copies.
"""

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ovsgg_jax.datasets.fingerprints import MIN_DECODED_SIDE, Fingerprint, FingerprintSet, compute_fingerprint
from ovsgg_jax.datasets.formats.source import SourceDataset
from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.datasets.leaks import SAME_CONTENT, IdentifierSet, describe_leak
from ovsgg_jax.datasets.reader import read_image_bytes
from ovsgg_jax.datasets.summary import count_graph
from ovsgg_jax.datasets.videos import is_video
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, validate_graph


@dataclass
class SplitStatistics:
    """What `ImageFilter` retained and dropped in one split."""

    counts: Counter[str] = field(default_factory=Counter)  # retained images, boxes, relations and captions
    image_errors: list[str] = field(default_factory=list)  # one message per unusable image
    leak_counts: Counter[str] = field(default_factory=Counter)  # dropped training images, by reason


class ImageFilter:
    """Filters the splits of `source`.

    It records the validation and test images, so those splits must be filtered before the training split.
    """

    def __init__(self, source: SourceDataset) -> None:
        self._source = source
        self._held_out_identifiers, self._held_out_fingerprints = IdentifierSet(), FingerprintSet()

    def filter_split(
        self, graphs: Iterable[SceneGraph], statistics: SplitStatistics, *, is_training: bool
    ) -> Iterator[tuple[SceneGraph, bytes]]:
        """Yields each graph to store, with its encoded image. A video frame is encoded as PNG.

        Args:
            graphs: The graphs of one split.
            statistics: Receives the counts and errors.
            is_training: Whether to drop images that an earlier split contains.
        """
        held_out_graphs = []
        for source_graph in graphs:
            try:
                image = load_graph_image(source_graph, MIN_DECODED_SIDE)
            except InputError as error:
                statistics.image_errors.append(str(error))
                continue
            try:
                graph = validate_graph(source_graph, self._source.log.dropped)
            except InputError as error:
                self._source.log.add_error(InputError(f"{source_graph.image}: {error}"))
                continue
            assert graph.image is not None
            if is_video(graph.image):
                image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
                stored_graph, content = replace(graph, image=f"{graph.image}.png"), buffer.getvalue()
            else:
                stored_graph, content = graph, read_image_bytes(graph.image)
            fingerprint = compute_fingerprint(graph, content, image)
            if not is_training:
                held_out_graphs.append(replace(graph, relations=(), captions=()))
                self._held_out_fingerprints.add(fingerprint)
            elif reason := self._find_leak(graph, fingerprint):
                statistics.leak_counts[describe_leak(reason)] += 1
                continue
            count_graph(graph, statistics.counts)
            yield stored_graph, content
        self._held_out_identifiers.add_graphs(held_out_graphs)

    def _find_leak(self, graph: SceneGraph, fingerprint: Fingerprint) -> str | None:
        if reason := self._held_out_identifiers.match_graph(graph, self._source.ids_are_row_numbers):
            return reason
        return SAME_CONTENT if fingerprint in self._held_out_fingerprints else None
