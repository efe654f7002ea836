"""The benchmarks of QuantizedLinear."""
