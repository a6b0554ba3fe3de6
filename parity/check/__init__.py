"""Holds other people's kernels to the oracle: the engine of `gradgate.check`."""
