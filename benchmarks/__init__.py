"""Speed and accuracy benchmarks. Run them from a checkout on an idle machine: `python -m benchmarks`."""
