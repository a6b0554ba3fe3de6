"""The launchers. An op has one name here, in `gpu/kernels` and in `parity/references`.

Activations are (rows, C) with rows = B T. The shape of `positions` (B,T) tells the rows apart.
"""
