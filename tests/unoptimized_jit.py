"""`jax.jit` for small test programs, whose compilation takes longer than their execution."""

import functools

import jax

# Disabling LLVM's optimizations halves the compilation time. XLA's own passes still run.
unoptimized_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
