"""Functions that the benchmarks call by "module:function" reference, each in a new subprocess.

A `build_*_workload` function does the setup and returns the workload, which is the callable that is timed.
A `write_*` function generates input files in the directory that is its first argument.
"""
