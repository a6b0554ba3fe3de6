"""The reference for RoPE's cosines and sines."""

import numpy as np

from oracle.ops.rope import rope_tables
from oracle.spec.arrays import Array
from oracle.spec.transformer import Rope
from parity.references.registry import Expected, reference


@reference({})
def rope_table(positions: Array, rope: Rope, N: int) -> Expected:
    return {"out": np.stack(rope_tables(positions.ravel(), rope, N), axis=1)}
