"""Exports a model with a fixed vocabulary to one archive that runs with only jax installed."""
