"""Gradients of a loss that is a sum over examples, accumulated over devices and microbatches.

Each device computes its examples independently, under `shard_map`. With automatic partitioning, the
compiler would synchronize the devices at every iteration of the Hungarian matcher's loops.
"""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import PRNGKeyArray

from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.sharding import BATCH_SPEC, MESH_AXES
from ovsgg_jax.training.step import GradientFunction, LossAndMetrics


class AdditiveObjective(Protocol):
    """A loss whose value on a batch is the sum of its values on any partition of that batch."""

    def prepare_examples(self, batch: Any, key: PRNGKeyArray) -> Any:
        """Attaches to each example what it needs from the global `batch` and `key`, such as normalizers."""

    def compute_partial_loss(self, params: Params, constants: Any, examples: Any) -> LossAndMetrics:
        """Returns the contribution of some prepared `examples` to the loss of the global batch.

        It is differentiated with respect to `params`, but not `constants`.
        """


def make_accumulating_grad_fn(
    objective: AdditiveObjective, mesh: Mesh, microbatch_count: int
) -> GradientFunction:
    """Returns the equivalent of `jax.value_and_grad(objective, has_aux=True)`.

    Args:
        objective: The loss to differentiate with respect to its parameters.
        mesh: The devices over which the batch is sharded.
        microbatch_count: The number of sequential passes in which each device computes its shard.
    """

    def accumulate_on_device(params: Params, constants: Any, examples: Any) -> tuple[LossAndMetrics, Params]:
        # With `jit`, the loss is traced once for both `eval_shape` and `scan`.
        grad_fn = jax.jit(jax.value_and_grad(objective.compute_partial_loss, has_aux=True))
        compute_microbatch = functools.partial(grad_fn, params, constants)
        if microbatch_count == 1:
            return jax.lax.psum(compute_microbatch(examples), MESH_AXES)

        def add_microbatch(total: Any, microbatch: Any) -> tuple[Any, None]:
            return optax.tree.add(total, compute_microbatch(microbatch)), None

        microbatches = jax.tree.map(
            lambda array: array.reshape(microbatch_count, -1, *array.shape[1:]), examples
        )
        output_shapes = jax.eval_shape(compute_microbatch, jax.tree.map(lambda array: array[0], microbatches))
        total, _ = jax.lax.scan(add_microbatch, jax.tree.map(jnp.zeros_like, output_shapes), microbatches)
        return jax.lax.psum(total, MESH_AXES)

    replicated_spec = PartitionSpec()
    accumulate_on_mesh = jax.shard_map(
        accumulate_on_device,
        mesh=mesh,
        in_specs=(replicated_spec, replicated_spec, BATCH_SPEC),
        out_specs=replicated_spec,
        check_vma=False,
    )

    def compute_gradients(
        params: Params, constants: Any, batch: Any, key: PRNGKeyArray
    ) -> tuple[LossAndMetrics, Params]:
        return accumulate_on_mesh(params, constants, objective.prepare_examples(batch, key))

    return compute_gradients
