"""Minimum-cost assignment under jit, by shortest augmenting paths (Jonker and Volgenant, 1987).

A GPU synchronizes with the host at every iteration of a loop whose condition depends on data, so the solver
uses few, vectorized iterations. Each round finds the augmenting paths of all targets in parallel, and
applies those that are disjoint. The first round assigns every target that does not share its cheapest query
with another target.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ovsgg_jax.ops.padding import pad_to_multiple

UNASSIGNED = -1
_MAX_COST = 1e30  # Sums of such costs stay finite in float32.
_COLUMN_BLOCK_COUNT = 16


class AssignmentState(NamedTuple):
    """A partial assignment and its dual variables.

    A query's price is its dual variable, as in the auction algorithm. Invariant: each assigned target has
    the query that minimizes cost plus price. Unassigned queries have price 0.
    """

    query_indices: Int[Array, "targets"]  # or UNASSIGNED
    prices: Float[Array, "targets"]  # the dual variable of each target's query
    iteration_count: Int[Array, ""]  # summed over the outer and inner loops


def compute_assignment(
    cost: Float[Array, "targets queries"], target_count: Int[Array, ""]
) -> Int[Array, "targets"]:
    """Assigns a distinct query to each target, at the minimum total cost.

    Args:
        cost: The cost of each pair. Non-finite entries count as 0.
        target_count: The number of valid rows. The remaining rows are padding, and add no iterations.

    Returns:
        Each target's query index, and 0 for padding.
    """
    return solve(cost, target_count).query_indices.clip(0)


def solve(cost: Float[Array, "targets queries"], target_count: Int[Array, ""]) -> AssignmentState:
    """Returns the solver's final state. `cost` and `target_count` are as in `compute_assignment`.

    Raises:
        ValueError: If `cost` has more rows than columns.
    """
    num_targets, num_queries = cost.shape
    if num_targets > num_queries:
        raise ValueError(f"cannot assign {num_targets} targets to {num_queries} queries")
    valid_mask = jnp.arange(num_targets) < target_count
    # A diverged model must produce a non-finite loss, not an infinite loop.
    cost = cost.astype(jnp.float32)
    cost = jnp.where(jnp.isfinite(cost), cost.clip(-_MAX_COST, _MAX_COST), 0)
    cost = pad_to_multiple(cost, _COLUMN_BLOCK_COUNT, axis=1, value=jnp.inf)
    return jax.lax.while_loop(
        lambda state: (valid_mask & (state.query_indices == UNASSIGNED)).any(),
        functools.partial(_augment_assignment, cost, valid_mask),
        AssignmentState(jnp.full(num_targets, UNASSIGNED), jnp.zeros(num_targets), jnp.int32(0)),
    )


def _augment_assignment(
    cost: Float[Array, "targets queries"], valid_mask: Bool[Array, "targets"], state: AssignmentState
) -> AssignmentState:
    """Assigns at least one more target.

    Along an augmenting path each target takes its successor's query, and the last takes an unassigned one.
    """
    query_indices, prices, iteration_count = state
    is_assigned, target_indices = query_indices != UNASSIGNED, jnp.arange(len(query_indices))
    free_costs, free_queries = _find_cheapest_free_queries(cost, query_indices)
    reassignment_costs = cost[:, query_indices] + jnp.where(is_assigned, prices, jnp.inf)
    potentials = jnp.where(
        is_assigned,
        cost[target_indices, query_indices] + prices,
        jnp.minimum(free_costs, reassignment_costs.min(axis=1)),
    )
    # Rounding error must not make a reduced cost negative, which could create a negative cycle.
    edge_costs = (reassignment_costs - potentials[:, None]).clip(0)
    terminal_costs = jnp.where(valid_mask, free_costs - potentials, 0).clip(0)
    distances, successors, inner_iteration_count = _find_shortest_paths(edge_costs, terminal_costs)

    is_on_path = _select_disjoint_paths(successors, free_queries, valid_mask & ~is_assigned)
    is_terminal = successors == target_indices
    # Clipped to the longest selected path: adding one huge distance would round away the smaller costs.
    prices += distances.clip(max=distances.max(where=is_on_path, initial=0))
    return AssignmentState(
        jnp.where(is_on_path, jnp.where(is_terminal, free_queries, query_indices[successors]), query_indices),
        jnp.where(is_on_path, jnp.where(is_terminal, 0, prices[successors]), prices),
        iteration_count + inner_iteration_count + 1,
    )


def _find_cheapest_free_queries(
    cost: Float[Array, "targets queries"], assigned_queries: Int[Array, "targets"]
) -> tuple[Float[Array, "targets"], Int[Array, "targets"]]:
    """Returns the cost and the index of each target's cheapest unassigned query.

    An elementwise minimum over blocks of columns reads `cost` once. With a direct masked argmin, XLA's CPU
    backend would materialize two copies of it.
    """
    penalties = (
        jnp.zeros(cost.shape[1]).at[assigned_queries].set(jnp.inf, mode="drop", wrap_negative_indices=False)
    )
    blocks = map(
        jnp.add, jnp.split(cost, _COLUMN_BLOCK_COUNT, axis=1), jnp.split(penalties, _COLUMN_BLOCK_COUNT)
    )
    _, offsets = _find_row_minima(functools.reduce(jnp.minimum, blocks))
    block_size = len(penalties) // _COLUMN_BLOCK_COUNT
    candidates = offsets[:, None] + block_size * jnp.arange(_COLUMN_BLOCK_COUNT)
    min_costs, block_indices = _find_row_minima(
        jnp.take_along_axis(cost, candidates, axis=1) + penalties[candidates]
    )
    return min_costs, offsets + block_size * block_indices


def _find_shortest_paths(
    edge_costs: Float[Array, "targets targets"], terminal_costs: Float[Array, "targets"]
) -> tuple[Float[Array, "targets"], Int[Array, "targets"], Int[Array, ""]]:
    """Runs Bellman-Ford from every target to an unassigned query.

    Returns:
        Each target's distance, its successor, and the iteration count. The last target of a path is its own
        successor.
    """

    def relax_edges(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        distances, successors, iteration_count, _ = state
        new_distances, new_successors = _find_row_minima(edge_costs + distances)
        is_shorter = new_distances < distances
        return (
            jnp.where(is_shorter, new_distances, distances),
            jnp.where(is_shorter, new_successors, successors),
            iteration_count + 1,
            is_shorter.any(),
        )

    initial_state = terminal_costs, jnp.arange(len(edge_costs)), jnp.int32(0), jnp.bool(True)
    return jax.lax.while_loop(lambda state: state[-1], relax_edges, initial_state)[:3]


def _select_disjoint_paths(
    successors: Int[Array, "targets"],
    free_queries: Int[Array, "targets"],
    is_unassigned: Bool[Array, "targets"],
) -> Bool[Array, "targets"]:
    """Returns a mask of the targets on the selected paths.

    Paths that intersect end at the same query, so it suffices to select, for each unassigned query, the
    first unassigned target whose path ends there.
    """
    jump_tables = [successors]  # Pointer jumping: the successor after 1, 2, 4, ... steps.
    for _ in range((len(successors) - 1).bit_length()):
        jump_tables.append(jump_tables[-1][jump_tables[-1]])
    final_queries = free_queries[jump_tables.pop()]
    has_same_query = is_unassigned & (final_queries[:, None] == final_queries)
    is_on_path = is_unassigned & ~jnp.tril(has_same_query, -1).any(axis=1)
    for jump_table in jump_tables:
        is_on_path = is_on_path.at[jump_table].max(is_on_path)
    return is_on_path


def _find_row_minima(values: Float[Array, "rows columns"]) -> tuple[Float[Array, "rows"], Int[Array, "rows"]]:
    """Returns each row's minimum and its first index. On a CPU, `argmin` is 10x slower than two `min`."""
    minima, indices = values.min(axis=1), jnp.arange(values.shape[1], dtype=jnp.float32)
    return minima, jnp.where(values == minima[:, None], indices, indices[-1]).min(axis=1).astype(jnp.int32)
