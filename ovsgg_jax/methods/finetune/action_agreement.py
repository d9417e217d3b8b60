"""Measures how well the frozen action classifiers already predict the training annotations.

Those classifiers were trained on thousands of images, so a new head trained on a few hundred similar images
is less accurate. The fine-tuned model therefore takes a weighted mean of the two logits. The frozen logit's
weight is the agreement: the Dice coefficient between its probabilities and the labels.

Actions are the predicates that have a binary classifier, such as "holding".
"""

import functools
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Array, Float

from ovsgg_jax.methods.finetune.batches import FineTuneBatch
from ovsgg_jax.methods.visual.loss import build_pair_inputs
from ovsgg_jax.methods.visual.network import ImageBranch, VisualConfig, standardize_tokens
from ovsgg_jax.methods.visual.regions import PairRegions
from ovsgg_jax.models.layers import Params

# Caps the frozen classifier's weight, because a few images can give an agreement of 1 by chance.
_MAX_AGREEMENT = 0.75


def measure_action_agreement(
    config: VisualConfig, params: Params, batches: Iterable[FineTuneBatch]
) -> Float[np.ndarray, "predicates"]:
    """Returns each predicate's Dice coefficient between its labels and its action's probabilities.

    Args:
        config: The dimensions of the frozen scorer.
        params: Its parameters, and "finetuned_action_weights", which maps each predicate to its actions.
        batches: A sample of the training pairs.
    """
    overlaps = totals = np.zeros(len(params["finetuned_action_weights"]))
    for batch in batches:
        probabilities = np.asarray(_compute_action_probabilities(config, params, batch))
        overlaps = overlaps + batch.weights @ (probabilities * batch.labels)
        totals = totals + batch.weights @ (probabilities + batch.labels)
    return np.minimum(2 * overlaps / np.maximum(totals, 1e-9), _MAX_AGREEMENT).astype(np.float32)


@functools.partial(jax.jit, static_argnums=0)
def _compute_action_probabilities(
    config: VisualConfig, params: Params, batch: FineTuneBatch
) -> Float[Array, "pairs predicates"]:
    branch = ImageBranch(config).bind({"params": params["branch"]})
    features = standardize_tokens(params["token_statistics"], jax.numpy.asarray(batch.features))
    pairs = build_pair_inputs(batch.name_embeddings, batch.boxes_xyxy, batch.aspect_ratios)
    output = branch(pairs, branch.project_regions(PairRegions(*features.swapaxes(0, 1))))
    return jax.nn.sigmoid(output.action_logits @ params["finetuned_action_weights"].T)
