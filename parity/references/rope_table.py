"""The reference for RoPE's cosines and sines."""

import numpy as np

from gradgate.oracle.ops.rope import rope_tables
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.transformer import Rope
from gradgate.parity.references.registry import Expected, reference


@reference({})
def rope_table(positions: Array, rope: Rope, N: int) -> Expected:
    return {"out": np.stack(rope_tables(positions.ravel(), rope, N), axis=1)}
