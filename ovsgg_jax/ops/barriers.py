"""Optimization barriers, which keep XLA from fusing an array's producer with its consumers."""

from typing import Any

import jax

from ovsgg_jax.ops.platforms import get_platform


def materialize[Tree](tree: Tree) -> Tree:
    """Returns the arrays of `tree` unchanged. An accelerator stores them in memory, in their own dtypes.

    XLA may otherwise recompute them in each consumer, or store their float32 source in place of bfloat16.
    """
    return tree if get_platform() == "cpu" else _apply_barrier(tree)


@jax.custom_jvp
def _apply_barrier(tree: Any) -> Any:
    return jax.lax.optimization_barrier(tree)


# JAX's own JVP rule for the barrier would materialize the gradients too.
_apply_barrier.defjvp(lambda primals, tangents: (_apply_barrier(*primals), *tangents))
