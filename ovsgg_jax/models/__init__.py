"""Flax modules that several methods share. Each processes one image; batch it with `jax.vmap`."""
