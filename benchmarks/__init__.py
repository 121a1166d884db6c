"""Measurements, run by `make bench` and `make bench-accuracy`. docs/performance.md has them."""
