"""What the layers of one pass share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Attention, Mixer

# What each mixer keeps of the tokens so far.
Cache = dict[Mixer, tuple[Array, ...]]


@dataclass
class Context:
    """The state of one pass. `positions` (B,T) count each token's place in its document."""

    positions: Array
    # Blocks (B,T,H,top_k) that stand in for MoBA's own choices.
    selections: Mapping[Attention, Array] = field(default_factory=dict)
    # When generating: what the mixers extend, and how long the sequence is by now.
    cache: Cache | None = None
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
