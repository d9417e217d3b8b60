"""OvSGTR's optimizer: AdamW, with a higher learning rate for the relation parameters."""

from typing import Any

import optax
from flax.traverse_util import path_aware_map
from ml_collections import ConfigDict

from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.optimizer import build_gradient_clipping

_DECAY_FACTOR = 0.1
# These partition labels are keys of the optimizer state in stored checkpoints.
_RELATION_LABEL, _DETECTOR_LABEL = "relations", "rest"


def build_ovsgtr_optimizer(config: ConfigDict, step_count: int) -> optax.GradientTransformation:
    """Returns AdamW with linear warm-up, and one tenfold decay of the learning rates.

    Args:
        config: The `optimizer` section of the config.
        step_count: The length of the run, of which `config.decay_after` is a fraction.
    """
    decay = optax.piecewise_constant_schedule(1.0, {round(config.decay_after * step_count): _DECAY_FACTOR})
    warmup = optax.linear_schedule(1 / (config.warmup_steps + 1), 1.0, max(config.warmup_steps, 1))

    def build_adamw(learning_rate: float) -> optax.GradientTransformation:
        return optax.adamw(
            lambda step: learning_rate * (warmup(step) * decay(step)), weight_decay=config.weight_decay
        )

    optimizers = {
        _RELATION_LABEL: build_adamw(config.relation_learning_rate),
        _DETECTOR_LABEL: build_adamw(config.learning_rate),
    }
    return optax.chain(build_gradient_clipping(config.clip_norm), optax.partition(optimizers, _label_params))


def is_relation_param(path: tuple[str, ...]) -> bool:
    """Returns whether the parameter at `path` is one that OvSGTR adds to Grounding DINO."""
    return path[0] in ("edge_head", "predicate_projection") or any("relation" in key for key in path)


def _label_params(params: Params) -> Params:
    def get_label(path: tuple[Any, ...], _: Any) -> str:
        return _RELATION_LABEL if is_relation_param(path) else _DETECTOR_LABEL

    return dict(path_aware_map(get_label, params))
