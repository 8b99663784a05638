"""Benchmarks: run one with `python -m benchmarks.NAME`. docs/results.md lists them."""
