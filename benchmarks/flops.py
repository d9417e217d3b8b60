"""Counts the matmul and convolution FLOPs in a jaxpr. XLA's cost analysis counts a loop body only once."""

import math
from collections import Counter
from typing import Any

from jax.extend.core import jaxprs_in_params


def count_matmul_flops(jaxpr: Any) -> Counter[str]:
    """Returns the FLOPs of `jaxpr`, keyed by the dtypes and shapes of the operands."""
    flop_counts: Counter[str] = Counter()
    for equation in jaxpr.eqns:
        if contraction_size := _get_contraction_size(equation):
            signature = " x ".join(operand.aval.str_short() for operand in equation.invars)
            flop_counts[signature] += 2 * contraction_size * equation.outvars[0].aval.size
        iteration_count = equation.params["length"] if equation.primitive.name == "scan" else 1
        # Only one branch of a conditional runs, so the most expensive one counts.
        branch_counts = map(count_matmul_flops, jaxprs_in_params(equation.params))
        inner_counts = max(branch_counts, key=Counter.total, default=Counter())
        flop_counts.update({signature: iteration_count * count for signature, count in inner_counts.items()})
    return flop_counts


def _get_contraction_size(equation: Any) -> int:
    """Returns the multiply-adds per output element, or 0 unless `equation` is a matmul or a convolution."""
    if equation.primitive.name == "dot_general":
        (contracting_axes, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in contracting_axes)
    if equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        return kernel.size // kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
    return 0
