"""What the layers of one pass share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Attention


@dataclass
class Context:
    """The state of one pass. `positions` (B,T) count each token's place in its document."""

    positions: Array
    # Blocks (B,T,H,top_k) that stand in for MoBA's own choices.
    selections: Mapping[Attention, Array] = field(default_factory=dict)
    # When generating: the keys and values (1,T,G,N) of all tokens so far, which attention extends.
    cache: dict[Attention, tuple[Array, Array]] | None = None
    # The first time-mix's value, and the gradient that the later ones have gathered for it.
    v_first: Array | None = None
    dv_first: Array | float = 0.0
