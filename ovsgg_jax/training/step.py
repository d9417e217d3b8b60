"""The train state and the train step, for any loss on any mesh."""

import functools
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from ovsgg_jax.export.runtime.compiler_options import get_compiler_options
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.sharding import infer_shardings, make_mesh, shard_tree

Metrics = dict[str, Float[Array, "..."]]
LossAndMetrics = tuple[Float[Array, ""], Metrics]
"""The total loss, and its terms by name."""
LossFunction = Callable[[Params, Any, Any, PRNGKeyArray], LossAndMetrics]
"""Takes the trainable parameters, the constants, a batch and a random key."""
GradientFunction = Callable[[Params, Any, Any, PRNGKeyArray], tuple[LossAndMetrics, Params]]
"""Takes the arguments of a `LossFunction`, and returns its result and the gradients of the parameters."""
GradientTransform = Callable[[Any], GradientFunction]

_value_and_grad = functools.partial(jax.value_and_grad, has_aux=True)


@flax.struct.dataclass
class TrainState:
    """The values that training changes. The field names are keys of stored checkpoints.

    Attributes:
        step: The number of completed steps.
        params: The trainable parameters. Frozen ones are among the step's constants.
        optimizer: The optimizer state.
    """

    step: Int[Array, ""]
    params: Params
    optimizer: optax.OptState


def init_train_state(params: Params, optimizer: optax.GradientTransformation, mesh: Mesh) -> TrainState:
    """Returns the state at step 0 for `params` and `optimizer`, created directly in its shards on `mesh`."""
    shardings = infer_shardings(build_abstract_train_state(params, optimizer, mesh), mesh)
    create_state = jax.jit(functools.partial(_create_state, optimizer), out_shardings=shardings)
    return create_state(shard_tree(params, mesh))


def build_abstract_train_state(
    params: Params, optimizer: optax.GradientTransformation, mesh: Mesh
) -> TrainState:
    """Returns the shapes and shardings of `init_train_state`. `params` may be abstract too.

    `optimizer` and `mesh` are as in `init_train_state`.
    """
    return build_abstract_tree(jax.eval_shape(functools.partial(_create_state, optimizer), params), mesh)


def build_abstract_tree(tree: Any, mesh: Mesh) -> Any:
    """Returns a `jax.ShapeDtypeStruct` for each leaf of `tree`, with its sharding on `mesh`."""
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        tree,
        infer_shardings(tree, mesh),
    )


def _create_state(optimizer: optax.GradientTransformation, params: Params) -> TrainState:
    return TrainState(jnp.zeros((), jnp.int32), params, optimizer.init(params))


def make_train_step(
    loss_fn: LossFunction,
    optimizer: optax.GradientTransformation,
    seed: int,
    mesh: Mesh | None = None,
    differentiate: GradientTransform = _value_and_grad,
) -> functools.partial[tuple[TrainState, Metrics]]:
    """Returns the jitted function `(state, constants, batch) -> (state, metrics)`, which donates `state`.

    Args:
        loss_fn: The loss to minimize. The mean of each of its terms becomes a metric.
        optimizer: Updates the parameters.
        seed: Together with the step number, determines the random key of a step.
        mesh: The devices. The default is data parallelism over all of them.
        differentiate: Maps `loss_fn` to a function that also returns its gradients.
    """
    mesh = make_mesh() if mesh is None else mesh
    # The seed is an argument and not a constant, so that runs with different seeds share a compiled program.
    key_data = jax.device_get(jax.random.key_data(jax.random.key(seed)))
    train_step = jit_train_step(loss_fn, optimizer, mesh, differentiate)
    return functools.partial(train_step, seed=shard_tree(key_data, mesh))


def jit_train_step(
    loss_fn: LossFunction,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    differentiate: GradientTransform,
) -> jax.stages.Wrapped:
    """Returns the step of `make_train_step` with the seed's key data as a fourth argument.

    It allocates nothing on a device, so it can be lowered for devices that are not present. The parameters
    are those of `make_train_step`.
    """

    def constrain_shardings(tree: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, infer_shardings(tree, mesh))

    def train_step(
        state: TrainState, constants: Any, batch: Any, seed: UInt32[Array, "2"]
    ) -> tuple[TrainState, Metrics]:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed), state.step)
        # OvSGTR's authors train at this precision. TPUs would otherwise round float32 operands to bfloat16.
        with jax.default_matmul_precision("tensorfloat32"):
            (loss, terms), gradients = differentiate(loss_fn)(state.params, constants, batch, key)
        gradients = constrain_shardings(gradients)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        metrics = {name: term.mean() for name, term in terms.items()}
        metrics |= {"loss": loss, "gradient_norm": optax.tree.norm(gradients)}
        state = TrainState(state.step + 1, optax.apply_updates(state.params, updates), optimizer_state)
        return constrain_shardings((state, metrics))

    return jax.jit(train_step, donate_argnums=0, compiler_options=get_compiler_options())
