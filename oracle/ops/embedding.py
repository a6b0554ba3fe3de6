"""Token embedding: a look-up of rows."""

import numpy as np

from gradgate.oracle.spec.arrays import Array


def embedding_forward(ids: Array, table: Array) -> Array:
    """ids (B,T), table (V,C) -> y (B,T,C)."""
    return table[ids]


def embedding_backward(dy: Array, ids: Array, vocab_size: int) -> Array:
    """-> dtable (V,C). A token that occurs twice collects both gradients."""
    dtable = np.zeros((vocab_size, dy.shape[-1]), dy.dtype)
    np.add.at(dtable, ids, dy)
    return dtable
