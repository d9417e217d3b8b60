"""AdamW with gradient clipping and a cosine learning rate schedule."""

import optax
from ml_collections import ConfigDict

_WARMUP_FRACTION = 0.05


def build_gradient_clipping(max_norm: float) -> optax.GradientTransformation:
    """Returns a transformation that clips the global gradient norm to `max_norm`. 0 disables clipping."""
    return optax.clip_by_global_norm(max_norm) if max_norm else optax.identity()


def build_cosine_optimizer(
    config: ConfigDict, step_count: int, second_stage: tuple[float, int] | None = None
) -> optax.GradientTransformation:
    """Returns AdamW with a learning rate that warms up linearly, and then decays to 0.

    Args:
        config: The `optimizer` section of the config.
        step_count: The length of the schedule.
        second_stage: The peak learning rate and the step count of a second schedule that follows the first.
    """
    schedule = _build_cosine_schedule(config.learning_rate, step_count)
    if second_stage:
        schedule = optax.join_schedules([schedule, _build_cosine_schedule(*second_stage)], [step_count])
    return optax.chain(
        build_gradient_clipping(config.clip_norm), optax.adamw(schedule, weight_decay=config.weight_decay)
    )


def _build_cosine_schedule(peak_learning_rate: float, step_count: int) -> optax.Schedule:
    warmup_steps = int(_WARMUP_FRACTION * step_count)
    return optax.warmup_cosine_decay_schedule(0, peak_learning_rate, warmup_steps, max(step_count, 1))
