"""The benchmarks of `python -m benchmarks`.

These modules avoid heavy imports, because a subprocess inherits its parent's peak memory counter.
"""
