"""Layers, activations and Flax helpers that the models share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ovsgg_jax.ops import cudnn
from ovsgg_jax.ops.chunks import map_rows
from ovsgg_jax.ops.platforms import get_platform

Params = dict[str, Any]

# Finite, so that the softmax of a fully masked row is uniform and not NaN.
MASK_VALUE = -1e30
_MAX_SCORES_PER_CHUNK = 1 << 19
_PROJECTION_NAMES = "query", "key", "value"

LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-5, use_fast_variance=False)
Dense = functools.partial(nn.Dense, kernel_init=nn.initializers.xavier_uniform())


def _cast_matmul_operands(x: Array, kernel: Array, bias: Array, *, dtype: DTypeLike) -> list[Array]:
    return [x.astype(dtype), kernel.astype(dtype), bias]


OutputDense = functools.partial(Dense, promote_dtype=_cast_matmul_operands)
"""A dense layer whose matmul is in `dtype`, and whose bias and result are float32.

It saves a GPU kernel where an elementwise operation follows, such as a residual sum: XLA adds the bias there,
without casting it first.
"""


def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns the GELU of `x`.

    In bfloat16 it is the tanh approximation, which cuBLAS fuses into the preceding matmul. Its error, below
    5e-4, is less than that of rounding erf to bfloat16.
    """
    if x.dtype == jnp.bfloat16:
        return jax.nn.gelu(x, approximate=True)
    return x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))  # `jax.nn.gelu` uses erfc, which is slower.


@jax.custom_jvp
def relu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns the ReLU of `x`. Unlike `jax.nn.relu`, its gradient needs only the output, not `x` too."""
    return jnp.maximum(x, 0)


# XLA would rewrite `output > 0` in terms of the input.
relu.defjvps(lambda tangent, output, _: jnp.where(output != 0, tangent, 0))


def softmax(scores: Float[Array, "... keys"], dtype: DTypeLike) -> Float[Array, "... keys"]:
    """Returns the softmax of float32 `scores`, cast to `dtype`.

    On an accelerator, the backward pass stores only that output.
    """
    return (
        jax.nn.softmax(scores).astype(dtype) if get_platform() == "cpu" else _compute_softmax(scores, dtype)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_softmax(scores: Array, dtype: DTypeLike) -> Array:
    return jax.nn.softmax(scores).astype(dtype)


@_compute_softmax.defjvp
def _differentiate_softmax(
    dtype: DTypeLike, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    # Without the barrier, XLA elides the cast and stores the float32 probabilities.
    probabilities, (tangent,) = jax.lax.optimization_barrier(_compute_softmax(*primals, dtype)), tangents
    mean = (probabilities * tangent).sum(axis=-1, keepdims=True)
    return probabilities, (probabilities * (tangent - mean)).astype(dtype)


class Mlp(nn.Module):
    """Dense layers with an activation between them.

    Attributes:
        layer_dims: Each layer's output dimension.
        activation: Applied after every layer but the last.
        dtype: The dtype of the matmuls. The output is float32.
        output_kernel_init: The initializer of the last layer's kernel.
    """

    layer_dims: Sequence[int]
    activation: Callable[[Array], Array] = relu
    dtype: DTypeLike = jnp.float32
    output_kernel_init: nn.initializers.Initializer = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, x: Float[Array, "... input_dim"]) -> Float[Array, "... output_dim"]:
        *hidden_dims, output_dim = self.layer_dims
        for index, hidden_dim in enumerate(hidden_dims):
            x = self.activation(Dense(hidden_dim, dtype=self.dtype, name=f"layer_{index}")(x))
        return OutputDense(
            output_dim,
            dtype=self.dtype,
            kernel_init=self.output_kernel_init,
            name=f"layer_{len(hidden_dims)}",
        )(x)


class DenseWeights(nn.Module):
    """Returns the kernel and the bias of a dense layer, for callers that merge them into another einsum."""

    input_dim: int
    output_dim: int
    kernel_init: nn.initializers.Initializer = nn.initializers.xavier_uniform()
    bias_init: nn.initializers.Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self) -> tuple[Float[Array, "input_dim output_dim"], Float[Array, "output_dim"]]:
        kernel = self.param("kernel", self.kernel_init, (self.input_dim, self.output_dim))
        return kernel, self.param("bias", self.bias_init, (self.output_dim,))


def compute_einsum(equation: str, lhs: Array, rhs: Array, dtype: DTypeLike) -> Array:
    """Computes the einsum `equation` of `lhs` and `rhs`, with operands in `dtype` and a float32 result."""
    einsum = _compute_float32_einsum if dtype == jnp.float32 else _compute_mixed_precision_einsum
    return einsum(equation, lhs.astype(dtype), rhs.astype(dtype))


_compute_float32_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_mixed_precision_einsum(equation: str, lhs: Array, rhs: Array) -> Array:
    return _compute_float32_einsum(equation, lhs, rhs)


@_compute_mixed_precision_einsum.defjvp
def _differentiate_mixed_precision_einsum(
    equation: str, operands: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Keeps both backward matmuls in the operands' dtype. The float32 cotangent would promote them."""
    _, tangent = jax.jvp(functools.partial(jnp.einsum, equation), operands, tangents)
    return _compute_mixed_precision_einsum(equation, *operands), tangent.astype(jnp.float32)


# The backward pass recomputes the score matrix, which would be most of the decoder's stored activations.
@functools.partial(jax.checkpoint, static_argnums=4, prevent_cse=False)
def compute_attention(
    queries: Float[Array, "*batch queries dim"],
    keys: Float[Array, "*batch keys dim"],
    values: Float[Array, "*batch keys dim"],
    bias: Float[Array, "*#batch #heads #queries #keys"],
    num_heads: int,
) -> Float[Array, "*batch queries dim"]:
    """Computes scaled dot-product attention in the dtype of `values`, with the softmax in float32.

    Args:
        queries: Projected queries, with the heads concatenated on the last axis.
        keys: Projected keys, likewise.
        values: Projected values, likewise.
        bias: Added to the scores before the softmax.
        num_heads: The number of heads. Pass it positionally, since it is a static argument.
    """
    if cudnn.is_supported(values, num_heads):
        return cudnn.compute_attention(queries, keys, values, bias, num_heads)
    dtype = values.dtype
    queries, keys, values = (
        x.reshape(*x.shape[:-1], num_heads, -1).swapaxes(-2, -3) for x in (queries, keys, values)
    )
    attend = _attend_with_fused_softmax if get_platform() == "gpu" else _attend_with_deferred_normalization

    def attend_heads(queries: Array, keys: Array, values: Array) -> Array:
        return attend(queries, keys, values, bias)

    if queries.ndim == 3 and bias.ndim < 3:  # One sequence with a shared bias, so heads can be chunked.
        heads_per_chunk = max(1, _MAX_SCORES_PER_CHUNK // (queries.shape[1] * keys.shape[1]))
        outputs = map_rows(attend_heads, queries, keys, values, chunk_size=heads_per_chunk)
    else:
        outputs = attend_heads(queries, keys, values)
    return jax.lax.collapse(outputs.swapaxes(-2, -3), -2).astype(dtype)


def _attend_with_fused_softmax(queries: Array, keys: Array, values: Array, bias: Array) -> Array:
    """For GPUs: the scores are stored in the operands' dtype, and the softmax compiles to one kernel."""
    scores = jnp.einsum("...qc,...kc->...qk", queries, keys).astype(jnp.float32)
    weights = softmax(scores * queries.shape[-1] ** -0.5 + bias, values.dtype)
    return jnp.einsum("...qk,...kc->...qc", weights, values)


def _attend_with_deferred_normalization(queries: Array, keys: Array, values: Array, bias: Array) -> Array:
    """For CPUs and TPUs: normalizes the output instead of the scores, which saves a pass over the scores."""
    dtype = values.dtype
    scores = compute_einsum("...qc,...kc->...qk", queries * queries.shape[-1] ** -0.5, keys, dtype) + bias
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    return compute_einsum("...qk,...kc->...qc", weights, values, dtype) / weights.sum(axis=-1, keepdims=True)


class Attention(nn.Module):
    """Multi-head attention. A query attends to the keys for which `attention_mask` is True."""

    num_heads: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self,
        queries: Float[Array, "queries dim"],
        keys: Float[Array, "keys dim"],
        values: Float[Array, "keys dim"],
        attention_mask: Bool[Array, "*#queries #keys"],
    ) -> Float[Array, "queries dim"]:
        bias = jnp.where(attention_mask, 0.0, MASK_VALUE)
        outputs = compute_attention(*self._project_inputs(queries, keys, values), bias, self.num_heads)
        return OutputDense(queries.shape[-1], dtype=self.dtype, name="out")(outputs)

    def _project_inputs(self, *inputs: Array) -> list[Array]:
        dense = functools.partial(Dense, inputs[0].shape[-1], dtype=self.dtype)
        return [dense(name=name)(x) for name, x in zip(_PROJECTION_NAMES, inputs, strict=True)]


class StackedAttention(Attention):
    """`Attention` for queries, keys and values of one shape, which it projects in one batched matmul.

    That needs fewer GPU kernels but copies the inputs and the weights, so it suits small layers.
    """

    def _project_inputs(self, *inputs: Array) -> list[Array]:
        embed_dim = inputs[0].shape[-1]
        weights = [DenseWeights(embed_dim, embed_dim, name=name)() for name in _PROJECTION_NAMES]
        kernels, biases = map(jnp.stack, zip(*weights, strict=True))
        projections = jnp.stack(inputs).astype(self.dtype) @ kernels.astype(self.dtype) + biases[:, None]
        return list(projections.astype(self.dtype))


def stack_layers(
    layer: type[nn.Module], num_layers: int, in_axes: Any = nn.broadcast, recompute: bool = False
) -> Any:
    """Returns a module class that scans over copies of `layer`, so that the layer is compiled once.

    Args:
        layer: A module that maps (carry, *inputs) to (carry, output).
        num_layers: The number of copies. Their parameters are stacked on a leading axis.
        in_axes: The scanned axes of the inputs, as in `nn.scan`.
        recompute: Whether the backward pass stores only each layer's input, and recomputes the rest.
    """
    return nn.scan(
        nn.remat(layer, prevent_cse=False) if recompute else layer,
        variable_axes={"params": 0, "intermediates": 0},
        split_rngs={"params": True, "dropout": True},
        in_axes=in_axes,
        length=num_layers,
        check_constancy_invariants=False,
    )


def make_pure_function(module: nn.Module, *example_inputs: Any) -> Callable[..., Any]:
    """Returns a bound submodule as a pure function, which can be called inside JAX control flow.

    Args:
        module: A submodule of the calling module.
        *example_inputs: Inputs that determine the shapes of its parameters during initialization.
    """
    if module.is_initializing():
        module(*example_inputs)
    unbound_module, variables = module.unbind()
    return functools.partial(unbound_module.apply, variables)
