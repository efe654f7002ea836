"""Comparing, timing and making test data: shared by the tests, the benchmarks and the demo."""
