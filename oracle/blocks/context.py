"""What the layers of one pass share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Attention

# What each mixer keeps of one sequence, under one of its names. No array is changed in place.
Cache = dict[str, tuple[Array, ...]]


@dataclass
class Context:
    """The state of one pass. `positions` (B,T) count each token's place in its document."""

    positions: Array
    # Blocks (B,T,H,top_k) that stand in for MoBA's own choices.
    selections: Mapping[Attention, Array] = field(default_factory=dict)
    # When generating, each row goes on from its cache and extends it. There is then no backward.
    caches: Sequence[Cache] = ()
    # The length of the sequence, if the pass is one piece of it.
    length: int = 0
    # Attention's keys and values, and the gradients that later layers have gathered for them.
    kv: dict[Attention, tuple[Array, Array]] = field(default_factory=dict)
    dkv: dict[Attention, Array] = field(default_factory=dict)
    # The `LayerInputs` (B,T,layers,P), and each layer's gradient of its share.
    layer_inputs: Array | None = None
    dlayer_inputs: dict[int, Array] = field(default_factory=dict)
    # The first time-mix's value, and the gradient that the later ones have gathered for it.
    v_first: Array | None = None
    dv_first: Array | float = 0.0

    def recall(self, name: str, *initial: Array) -> Sequence[Array]:
        """The arrays (B,...) that a mixer has kept. A new row gets the `initial` ones (1,...)."""
        rows = [cache.get(name, initial) for cache in self.caches or [{}] * len(self.positions)]
        return rows[0] if len(rows) == 1 else [np.concatenate(x) for x in zip(*rows, strict=True)]

    def keep(self, name: str, *arrays: Array) -> None:
        """Store each row of these arrays (B,...) in its cache, if the rows have any."""
        for row, cache in enumerate(self.caches):
            cache[name] = tuple(x[row : row + 1].copy() for x in arrays)
