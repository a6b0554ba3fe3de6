"""The reference for MoBA's selection."""

from collections.abc import Mapping

import numpy as np

from gradgate.oracle.ops import moba
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare import bounds
from gradgate.parity.references.attention import AXES, split_qkv
from gradgate.parity.references.registry import Expected, Versus, reference


@reference(AXES | {"out": "B _ H _"})
def moba_select(
    qkv: Array, positions: Array, chunk: int, top_k: int, written: Mapping[str, Array]
) -> Expected:
    """Compares the scores of the chosen blocks, not their numbers, so a near-tie may go either way.

    A block that is repeated, or that is not an earlier one, gets NaN, as does a place left empty.
    """
    q, k, _ = split_qkv(qkv, positions)
    scores = moba.block_scores(q, k, positions, chunk)
    too_few = max(top_k - scores.shape[-1], 0)
    scores = np.pad(scores, [(0, 0)] * 3 + [(0, too_few)], constant_values=-np.inf)
    best = -np.sort(-scores, axis=-1)[..., :top_k]

    chosen = np.sort(written["out"], axis=-1)
    empty = chosen == moba.NO_BLOCK
    got = np.take_along_axis(scores, chosen.clip(0, scores.shape[-1] - 1), axis=-1)
    repeated = np.diff(chosen, axis=-1, prepend=moba.NO_BLOCK) <= 0
    invalid = repeated | (chosen >= scores.shape[-1]) | np.isinf(got)
    got = -np.sort(-np.where(empty, -np.inf, np.where(invalid, np.nan, got)), axis=-1)

    unfilled = np.isinf(best)
    got = np.where(unfilled & np.isinf(got), 0, got)
    got[unfilled & (got != 0)] = np.nan
    return {"out": Versus(np.where(unfilled, 0, best), bounds.SELECTION, got=got)}
