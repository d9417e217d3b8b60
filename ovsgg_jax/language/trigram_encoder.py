"""A text encoder without weights, for offline runs. It captures spelling, but not meaning."""

import zlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

TRIGRAM_ENCODER = "letters"
"""The value of `text_encoder` that selects this encoder, in configs and stored models."""
_EMBED_DIM = 512


def embed_trigrams(texts: Sequence[str]) -> Float[np.ndarray, "texts embed_dim"]:
    """Returns the L2-normalized counts of hashed character trigrams for each of `texts`."""
    counts = np.zeros((len(texts), _EMBED_DIM), np.float32)
    for row, text in zip(counts, texts, strict=True):
        padded_text = f"  {text} "
        for start in range(len(padded_text) - 2):
            row[zlib.crc32(padded_text[start : start + 3].encode()) % _EMBED_DIM] += 1
    return counts / np.linalg.norm(counts, axis=1, keepdims=True)
