"""Holding out a fraction of the rows, each with all of its examples."""

import numpy as np

from gradgate.data.tokens.examples import Examples
from gradgate.data.tokens.token_cache import scratch_file
from gradgate.formats.long_array import LongArray
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError


def hold_out(examples: Examples, fraction: float) -> tuple[LongArray, LongArray]:
    """Split the marked tokens -> those to train on, and those of the held-out rows.

    The choice depends only on the number of rows, so that seeds and models can be compared.
    """
    assert examples.row_starts
    rows = sum(int(starts.sum()) for starts in examples.row_starts.blocks())
    if (count := int(fraction * rows + 0.5)) == rows:
        raise GradgateError(
            f"--held-out {fraction:g} leaves no row of {examples.name} to train on, since it has "
            f"only {rows:,}; lower it."
        )
    is_held = np.arange(rows) < count
    np.random.default_rng(0).shuffle(is_held)
    tokens = examples.marked, examples.row_starts
    return _of_rows(*tokens, ~is_held), _of_rows(*tokens, is_held)


def _of_rows(marked: LongArray, row_starts: LongArray, kept: Array) -> LongArray:
    """Copy the tokens of the rows for which the mask `kept` is true."""
    last, dtype = -1, marked[:1].read().dtype
    with scratch_file() as file:
        for tokens, starts in zip(marked.blocks(), row_starts.blocks(), strict=True):
            rows = last + starts.cumsum()
            file.write(tokens[kept[rows]].tobytes())
            last = rows[-1]
        file.flush()
        return LongArray.in_file(file, dtype, "the tokens of the split")
