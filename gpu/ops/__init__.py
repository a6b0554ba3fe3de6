"""The kernels' launchers. An op's file has the same name here, in `gpu/kernels` and in `parity`.

Files without an `@op` hold what several launchers share, or a part of one.

Activations are (rows, C) with rows = B T. B and T come from the shape of `positions` (B,T).
"""
