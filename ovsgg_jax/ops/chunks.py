"""Row-wise computation in chunks that fit a CPU's cache.

On a CPU, wide intermediates such as an MLP's hidden activations are limited by memory bandwidth, not by
arithmetic. Accelerators are faster on large arrays, and process all rows as a single chunk.
"""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Shaped

from ovsgg_jax.ops.padding import ceil_divide, pad_to_multiple
from ovsgg_jax.ops.platforms import get_platform

CHUNK_ROWS = 1024


def is_chunking_enabled() -> bool:
    """Returns whether rows are processed in chunks on the target platform."""
    return get_platform() == "cpu"


def map_chunks(
    function: Callable[..., Any], *arrays: Shaped[Array, "rows ..."], chunk_size: int = CHUNK_ROWS
) -> Any:
    """Applies `function` to equal chunks of rows.

    The backward pass recomputes each chunk, which is faster than storing its intermediates.

    Args:
        function: Takes one chunk of each array, and returns a pytree of arrays.
        *arrays: Arrays with the same number of rows. The last chunk is padded with zeros.
        chunk_size: The maximum number of rows in a chunk, if chunking is enabled.

    Returns:
        The results of `function`, stacked on a new leading axis.
    """
    chunk_count = ceil_divide(len(arrays[0]), chunk_size) if is_chunking_enabled() else 1
    if chunk_count == 1:
        return jax.tree.map(lambda result: result[None], function(*arrays))

    chunks = [
        pad_to_multiple(array, chunk_count).reshape(chunk_count, -1, *array.shape[1:]) for array in arrays
    ]
    remat_function = jax.checkpoint(function, prevent_cse=False)
    return jax.lax.map(lambda chunk: remat_function(*chunk), chunks)


def join_chunks(chunks: Shaped[Array, "chunks chunk_size ..."], row_count: int) -> Shaped[Array, "rows ..."]:
    """Concatenates `chunks`, and drops the padding after `row_count` rows."""
    return jax.lax.collapse(chunks, 0, 2)[:row_count]


def map_rows(
    function: Callable[..., Array], *arrays: Shaped[Array, "rows ..."], chunk_size: int = CHUNK_ROWS
) -> Shaped[Array, "rows ..."]:
    """Computes `function(*arrays)` in chunks of `chunk_size`. `function` must treat rows independently."""
    return join_chunks(map_chunks(function, *arrays, chunk_size=chunk_size), len(arrays[0]))
