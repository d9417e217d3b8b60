"""The checksum of a run's training annotations, by which a resumed run detects changed data."""

import zlib

import numpy as np

from ovsgg_jax.datasets.graph_chunk import GraphChunk
from ovsgg_jax.datasets.graph_table import GraphTable
from ovsgg_jax.storage.hashing import hash_values
from ovsgg_jax.training.config_resolution import DERIVED_VALUES_KEY, RunRecord, hash_annotations

CHECKSUM_KEY = "training_annotations"
"""The stored key of the checksum among the derived values in config.json."""
_TEXT_CHECKSUM_LENGTH = 8  # `hash_annotations` returns 8 hexadecimal digits, and `hash_values` 16.


def compute_annotation_checksum(graphs: GraphTable, run_record: RunRecord | None) -> str:
    """Returns a checksum that depends only on the classes, boxes and relations of `graphs`, in order.

    Args:
        graphs: The training annotations.
        run_record: The record of the resumed run, or None. Release 0.1.0 recorded the result of
            `hash_annotations`, which formats every graph as text. Its runs keep that slower checksum.
    """
    if run_record and len(run_record[DERIVED_VALUES_KEY][CHECKSUM_KEY]) == _TEXT_CHECKSUM_LENGTH:
        return hash_annotations(graphs)
    name_hashes = np.array([zlib.crc32(ascii(name).encode()) for name in graphs.names], np.uint32)
    # Each column has its own running CRC, so that the chunk boundaries have no effect.
    column_checksums: dict[int, int] = {}
    for chunk in graphs.chunks:
        for index, column in enumerate(_select_columns(chunk, name_hashes)):
            column_checksums[index] = zlib.crc32(column.tobytes(), column_checksums.get(index, 0))
    item_counts = np.stack([graphs.count_items("objects"), graphs.count_items("predicates")])
    return hash_values(zlib.crc32(item_counts.tobytes()), *column_checksums.values())


def _select_columns(chunk: GraphChunk, name_hashes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the unmasked classes, boxes, predicates and pairs of `chunk`, a columnar block of graphs.

    Each pair has object indices within its own graph, counted after masked objects are removed.
    """
    objects, relations = chunk.object_mask, chunk.relation_mask
    preceding_counts = np.concatenate([[0], np.cumsum(objects, dtype=np.int64)])
    indices_in_graph = preceding_counts[:-1] - preceding_counts[chunk.object_offsets[chunk.object_rows]]
    return (
        name_hashes[chunk.object_names[objects]],
        chunk.get_boxes().compress(objects, axis=0),
        name_hashes[chunk.predicates[relations]],
        indices_in_graph[chunk.pairs.compress(relations, axis=0)],
    )
