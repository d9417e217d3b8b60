"""Atomic writes, hashes, caches and resumable result directories. No module here imports JAX."""
