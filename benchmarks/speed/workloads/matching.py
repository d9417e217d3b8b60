"""Hungarian matching of targets to 900 queries, in batches of cost matrices."""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment

from ovsgg_jax.ops.assignment import compute_assignment

_QUERY_COUNT = 900


def build_jax_workload(matrix_count: int, target_count: int, is_correlated: bool) -> Callable[[], object]:
    """Returns a workload that solves `matrix_count` assignments of `target_count` targets in one call.

    If `is_correlated`, all targets have their lowest costs at the same queries.
    """
    costs = _generate_costs(matrix_count, target_count, is_correlated)
    arguments = jax.device_put((costs, np.full(matrix_count, target_count)))
    solve_batch = jax.jit(jax.vmap(compute_assignment))
    return lambda: np.asarray(solve_batch(*arguments))


def build_scipy_workload(matrix_count: int, target_count: int, is_correlated: bool) -> Callable[[], object]:
    """Returns the SciPy baseline of `build_jax_workload`, which documents the parameters."""
    costs = _generate_costs(matrix_count, target_count, is_correlated)
    return lambda: list(map(linear_sum_assignment, costs))


def _generate_costs(
    matrix_count: int, target_count: int, is_correlated: bool
) -> Float[np.ndarray, "matrices targets queries"]:
    rng = np.random.default_rng(0)
    costs = rng.random((matrix_count, target_count, _QUERY_COUNT), np.float32)
    return costs + 100 * is_correlated * rng.random((matrix_count, 1, _QUERY_COUNT), np.float32)
