"""The launchers. An op's file has one name here, in `gpu/kernels` and in `parity/references`.

The reference imports the oracle's ops that the kernel computes. Files without an `@op` hold what
several launchers share, or a part of one.

Activations are (rows, C) with rows = B T. The shape of `positions` (B,T) tells the rows apart.
"""
