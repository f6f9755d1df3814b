"""Measures ranktrace against the targets in docs/performance.md: `python -m benchmarks`."""
