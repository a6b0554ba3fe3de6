"""The keys from which the back ends derive a step's dropout masks."""

from dataclasses import replace

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch


def with_dropout_keys(batch: Batch, seed: int, step: int) -> Batch:
    """Give each token a key from the seed, the step, its document's tokens and its position.

    So a document has the same masks however the step is packed, padded or split among ranks.
    """
    ids, positions = (x.ravel().astype(np.uint64) for x in (batch.input_ids, batch.positions))
    salt = np.random.SeedSequence([seed, step]).generate_state(1, np.uint64)
    starts = np.flatnonzero(positions == 0)
    digests = np.add.reduceat(_mixed((ids << 32 | positions) ^ salt), starts) >> 32
    keys = np.repeat(digests, np.diff(starts, append=ids.size)) + positions
    return replace(batch, dropout_keys=keys.astype(np.uint32).view(np.int32).reshape(batch.shape))


def _mixed(x: Array) -> Array:
    """SplitMix64's finaliser, in which each bit of x changes about half of the result's."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
