"""The gate, which holds the kernels to the oracle, and the benchmark that stands behind it."""
