import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from ovsgg_jax.ops.assignment import compute_assignment, solve
from tests.unoptimized_jit import unoptimized_jit

BATCH_SIZE = 4
SEEDS = st.integers(0, 2**32 - 1)
assign_batch = jax.jit(jax.vmap(compute_assignment))

# Each maps a random generator and the shape (batch, targets, queries) to costs.
COST_SAMPLERS = {
    "uniform": lambda rng, shape: rng.uniform(-5, 5, shape),
    "tied": lambda rng, shape: rng.integers(3, size=shape),
    "constant": lambda rng, shape: np.ones(shape),
    # All targets rank the queries alike, which gives the longest augmenting paths.
    "correlated": lambda rng, shape: rng.normal(size=shape[2]) + 0.01 * rng.normal(size=shape),
    "duplicate rows": lambda rng, shape: rng.uniform(size=(shape[0], 3, shape[2])).repeat(
        shape[1] // 3, axis=1
    ),
    "rank one": lambda rng, shape: rng.uniform(size=(*shape[:2], 1)) * rng.uniform(size=shape[2]),
}


@pytest.mark.parametrize("shape", [(12, 12), (30, 200)])
@pytest.mark.parametrize("kind", COST_SAMPLERS)
@given(seed=SEEDS)
def test_compute_assignment_matches_scipy_total_cost(kind, shape, seed):
    rng = np.random.default_rng(seed)
    costs = COST_SAMPLERS[kind](rng, (BATCH_SIZE, *shape)).astype(np.float32)
    counts = np.array([0, shape[0], *rng.integers(1, shape[0], size=BATCH_SIZE - 2)])
    for cost, count in zip(costs, counts, strict=True):
        cost[count:] = rng.choice([np.nan, -1e9])

    assignments = np.asarray(assign_batch(costs, counts))

    for cost, count, query_indices in zip(costs.astype(np.float64), counts, assignments, strict=True):
        assert len(set(query_indices[:count])) == count
        assert not query_indices[count:].any()
        expected = cost[linear_sum_assignment(cost[:count])].sum()
        assert cost[np.arange(count), query_indices[:count]].sum() == pytest.approx(expected, rel=0, abs=1e-5)


@given(seed=SEEDS, fraction=st.sampled_from([0.05, 0.5, 1.0]))
def test_compute_assignment_terminates_on_non_finite_costs(seed, fraction):
    rng = np.random.default_rng(seed)
    costs = rng.uniform(size=(BATCH_SIZE, 12, 12)).astype(np.float32)
    is_extreme = rng.uniform(size=costs.shape) < fraction
    costs[is_extreme] = rng.choice([np.nan, np.inf, -np.inf, 3e38, -3e38], is_extreme.sum())
    query_indices = assign_batch(costs, np.full(BATCH_SIZE, 12))
    np.testing.assert_array_equal(np.sort(query_indices), np.tile(np.arange(12), (BATCH_SIZE, 1)))


def test_compute_assignment_keeps_precision_with_huge_costs():
    costs = np.full((BATCH_SIZE, 30, 200), 1e9, np.float32)
    costs[..., :30] = np.random.default_rng(0).uniform(size=(BATCH_SIZE, 30, 30))
    for cost, query_indices in zip(costs, assign_batch(costs, np.full(BATCH_SIZE, 30)), strict=True):
        np.testing.assert_array_equal(query_indices, linear_sum_assignment(cost)[1])


def test_solve_assigns_all_targets_at_once_if_cheapest_queries_are_distinct():
    """A GPU synchronizes with the host at each iteration."""
    costs = np.random.default_rng(0).uniform(size=(100, 900)).astype(np.float32) - np.eye(100, 900)
    state = unoptimized_jit(solve)(costs, 100)
    np.testing.assert_array_equal(state.query_indices, np.arange(100))
    assert state.iteration_count == 2


def test_compute_assignment_rejects_more_targets_than_queries():
    with pytest.raises(ValueError, match="3 targets to 2 queries"):
        compute_assignment(np.zeros((3, 2)), 3)
