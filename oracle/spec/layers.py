"""Layer specs: what each layer of a model computes, and the names and shapes of its weights.

A family describes its layers with these, and each back end has one block for each kind of mixer.
Names are whole, as in the published checkpoint. Each spec's `shapes` are in the order of use.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gradgate.oracle.spec.rope import Rope

Shape = tuple[int, ...]
Shapes = dict[str, Shape]

HEAD_SIZE = 64  # of the time-mix
SHIFTS = "rkvwag"  # what its six token shifts feed, with the three square matrices first
STATE = "time_state"  # its trained initial state: (H, value channel, key channel)


@dataclass(frozen=True)
class Linear:
    """A large matrix, which can be quantised and adapted. `target` is its name among LoRA's."""

    module: str
    target: str
    outputs: int
    inputs: int
    bias: bool = False

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"

    @property
    def shapes(self) -> Shapes:
        bias: Shapes = {f"{self.module}.bias": (self.outputs,)} if self.bias else {}
        return {self.weight: (self.outputs, self.inputs), **bias}


@dataclass(frozen=True)
class RmsNorm:
    module: str
    width: int
    eps: float

    @property
    def shapes(self) -> Shapes:
        return {f"{self.module}.weight": (self.width,)}


@dataclass(frozen=True)
class LayerNorm:
    module: str
    width: int

    @property
    def shapes(self) -> Shapes:
        return {f"{self.module}.{name}": (self.width,) for name in ("weight", "bias")}


Norm = RmsNorm | LayerNorm


@dataclass(frozen=True)
class Attention:
    """Causal self-attention, in which neighbouring query heads may share a key/value head.

    `qk_norms` normalise each head of q and of k. With a `top_k` it is MoBA: a query sees its own
    block of `chunk` tokens and so many earlier ones.
    """

    q: Linear
    k: Linear
    v: Linear
    o: Linear
    head_size: int
    rope: Rope | None = None
    qk_norms: tuple[RmsNorm, ...] = ()
    chunk: int = 0
    top_k: int = 0

    @property
    def heads(self) -> int:
        return self.q.outputs // self.head_size

    @property
    def group(self) -> int:
        """How many query heads share a key/value head."""
        return self.q.outputs // self.k.outputs

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.q, self.k, self.v, self.o

    @property
    def shapes(self) -> Shapes:
        return shapes_of(self.q, self.k, self.v, *self.qk_norms, self.o)


class LowRank(NamedTuple):
    """The inner widths of the time-mix's four low-rank projections."""

    w: int
    a: int
    v: int
    g: int

    @classmethod
    def for_width(cls, width: int) -> "LowRank":
        """RWKV-LM's choice for a model of this width."""
        return cls(*(max(32, 32 * round(f * width**0.5 / 32)) for f in (2.5, 2.5, 1.7, 5)))


@dataclass(frozen=True)
class TimeMix:
    """RWKV-7's token mixer. The `first` one's value is blended into those of the later ones."""

    prefix: str
    r: Linear
    k: Linear
    v: Linear
    o: Linear
    low_rank: LowRank
    first: bool
    has_state: bool

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.r, self.k, self.v, self.o

    @property
    def state_shape(self) -> Shape:
        return self.r.outputs // HEAD_SIZE, HEAD_SIZE, HEAD_SIZE

    @property
    def own_shapes(self) -> Shapes:
        """The shapes of all its parameters but the linears, by name without the `prefix`."""
        C, ranks = self.r.outputs, self.low_rank._asdict()
        vectors = [f"x_{c}" for c in SHIFTS] + ["w0", "a0", "k_k", "k_a"]
        if self.first:
            del ranks["v"]
        else:
            vectors.append("v0")
        shapes: Shapes = dict.fromkeys(vectors, (1, 1, C))
        for c, rank in ranks.items():
            shapes |= {f"{c}1": (C, rank), f"{c}2": (rank, C)}
        if self.has_state:
            shapes[STATE] = self.state_shape
        return shapes | LayerNorm("ln_x", C).shapes | {"r_k": self.state_shape[:2]}

    @property
    def shapes(self) -> Shapes:
        own = {self.prefix + name: shape for name, shape in self.own_shapes.items()}
        return own | shapes_of(*self.linears)


@dataclass(frozen=True)
class GatedMlp:
    """A feed-forward network with SwiGLU: down(silu(gate(x)) · up(x))."""

    gate: Linear
    up: Linear
    down: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate, self.up, self.down

    @property
    def shapes(self) -> Shapes:
        return shapes_of(*self.linears)


@dataclass(frozen=True)
class ChannelMix:
    """RWKV-7's feed-forward network: down(relu(up(x))²) after a token shift by the vector `mix`."""

    mix: str
    up: Linear
    down: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.up, self.down

    @property
    def shapes(self) -> Shapes:
        return {self.mix: (1, 1, self.up.inputs), **shapes_of(*self.linears)}


Mixer = Attention | TimeMix | GatedMlp | ChannelMix


@dataclass(frozen=True)
class Layer:
    """Two sublayers, each x + residual_scale · mixer(norm(x)). All its names have the `prefix`."""

    prefix: str
    token_norm: Norm
    token_mixer: Attention | TimeMix
    channel_norm: Norm
    channel_mixer: GatedMlp | ChannelMix
    residual_scale: float = 1.0

    @property
    def sublayers(self) -> tuple[tuple[Norm, Mixer], ...]:
        return (self.token_norm, self.token_mixer), (self.channel_norm, self.channel_mixer)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.token_mixer.linears + self.channel_mixer.linears

    @property
    def shapes(self) -> Shapes:
        return shapes_of(*(part for sublayer in self.sublayers for part in sublayer))


def shapes_of(*parts: Linear | Norm | Mixer | Layer | None) -> Shapes:
    return {name: shape for part in parts if part for name, shape in part.shapes.items()}
