"""Fits the frozen projection that a relation scorer applies to text embeddings."""

import numpy as np
from jaxtyping import Float

from ovsgg_jax.models.layers import Params

_MIN_SINGULAR_VALUE = 1e-4


def fit_projection(
    embeddings: Float[np.ndarray, "texts text_dim"], output_dim: int, whitening_exponent: float
) -> Params:
    """Fits a PCA projection. It subtracts the mean, which dominates every text embedding.

    Args:
        embeddings: The embeddings of the class names.
        output_dim: The number of components. Those beyond the rank of `embeddings` are zero.
        whitening_exponent: Each component is divided by its singular value to this power. 0 is plain PCA,
            and 1 is full whitening.

    Returns:
        The "mean", of shape [text_dim], and the "basis", of shape [text_dim, output_dim].
    """
    mean = embeddings.mean(axis=0)
    _, singular_values, components = np.linalg.svd(
        (embeddings - mean).astype(np.float64), full_matrices=False
    )
    rank = min(output_dim, int((singular_values > _MIN_SINGULAR_VALUE).sum()))
    basis = components[:rank].T / singular_values[:rank] ** whitening_exponent
    # The sign of a component is arbitrary, and must not differ between machines that resume one run.
    basis *= np.sign(basis.sum(axis=0))
    basis = np.pad(basis, ((0, 0), (0, output_dim - rank)))
    return {"mean": mean.astype(np.float32), "basis": basis.astype(np.float32)}
