"""Layer specs: what each layer of a model computes, and the names and shapes of its weights.

A family describes its layers with these, and each back end has one block for each kind of mixer.
Names are whole, as in the published checkpoint. Each spec's `shapes` are in the order of use.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradgate.oracle.spec.rope import Rope

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Activation = Literal["silu", "gelu_tanh", "sigmoid"]  # of a gate

HEAD_SIZE = 64  # of the time-mix
SHIFTS = "rkvwag"  # what its six token shifts feed, with the three square matrices first
STATE = "time_state"  # its trained initial state: (H, value channel, key channel)


@dataclass(frozen=True)
class Linear:
    """A large matrix, which can be quantised and adapted. `target` is its name among LoRA's.

    If it holds several projections one above the other, `parts` are their numbers of rows.
    """

    module: str
    target: str
    outputs: int
    inputs: int
    bias: bool = False
    parts: tuple[int, ...] = ()

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"

    @property
    def shapes(self) -> Shapes:
        bias: Shapes = {f"{self.module}.bias": (self.outputs,)} if self.bias else {}
        return {self.weight: (self.outputs, self.inputs), **bias}


@dataclass(frozen=True)
class RmsNorm:
    """RMSNorm, times `offset` + its weight."""

    module: str
    width: int
    eps: float
    offset: float = 0.0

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


class HeadPlaces(NamedTuple):
    """Which of the heads in a row of attention's projections are what."""

    q: range
    gate: range
    k: range
    v: range


@dataclass(frozen=True)
class Attention:
    """Causal self-attention, in which neighbouring query heads may share a key/value head.

    The results of the `inputs`, side by side, are q, k and v. If it is `gated`, each head of q is
    followed by one whose sigmoid multiplies that head's output. With `keys_are_values` there is
    no v, and with `kv_from` neither k nor v: it attends to those of that earlier layer.

    `qk_norms` normalise q and k: each head, or all together if they are that wide. With `v_norm`,
    each head of v is normalised like them, but without a weight.

    A query sees the last `window` tokens, itself among them, or with 0 all. With a `top_k` it is
    MoBA: a query sees its own block of `chunk` tokens and so many earlier ones.
    """

    inputs: tuple[Linear, ...]
    o: Linear
    head_size: int
    kv_heads: int
    rope: Rope | None = None
    qk_norms: tuple[RmsNorm, ...] = ()
    v_norm: bool = False
    gated: bool = False
    keys_are_values: bool = False
    kv_from: "Attention | None" = None
    window: int = 0
    chunk: int = 0
    top_k: int = 0

    @property
    def heads(self) -> int:
        return self.o.inputs // self.head_size

    @property
    def group(self) -> int:
        """How many query heads share a key/value head."""
        return self.heads // self.kv_heads

    @property
    def places(self) -> HeadPlaces:
        step, G = 1 + self.gated, 0 if self.kv_from else self.kv_heads
        end = step * self.heads
        k, gate = range(end, end + G), range(1, end if self.gated else 1, 2)
        v = k if self.keys_are_values else range(end + G, end + 2 * G)
        return HeadPlaces(range(0, end, step), gate, k, v)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return *self.inputs, self.o

    @property
    def shapes(self) -> Shapes:
        return shapes_of(*self.inputs, *self.qk_norms, self.o)


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet: a convolution over `taps` tokens, the gated delta rule, and a gated norm.

    `qkv` gives `key_heads` heads of q and of k, each of which serves several neighbouring heads of
    v. For each of those, `b` gives the rule's β and `a` its decay. `z` gates the `norm`.
    """

    prefix: str
    qkv: Linear
    z: Linear
    b: Linear
    a: Linear
    norm: RmsNorm
    o: Linear
    key_heads: int
    taps: int

    @property
    def heads(self) -> int:
        return self.b.outputs

    @property
    def key_size(self) -> int:
        return (self.qkv.outputs - self.z.outputs) // (2 * self.key_heads)

    @property
    def value_size(self) -> int:
        return self.norm.width

    @property
    def conv(self) -> str:
        return f"{self.prefix}conv1d.weight"

    @property
    def decay(self) -> tuple[str, str]:
        """The names of each head's log rate of decay, and of the bias of its time step."""
        return f"{self.prefix}A_log", f"{self.prefix}dt_bias"

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.z, self.b, self.a, self.o

    @property
    def shapes(self) -> Shapes:
        own = {
            self.conv: (self.qkv.outputs, 1, self.taps),
            **dict.fromkeys(self.decay, (self.heads,)),
        }
        return shapes_of(*self.linears[:-1]) | own | shapes_of(self.norm, self.o)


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
    """A feed-forward network: down(activation(gate) · up). With silu, that is SwiGLU.

    The results of the `inputs`, side by side, are gate and up. In the layer that has the number
    `layer_input`, they are only gate, and up is that layer's share of the `LayerInputs`.
    """

    inputs: tuple[Linear, ...]
    down: Linear
    activation: Activation = "silu"
    layer_input: int | None = None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return *self.inputs, self.down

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


@dataclass(frozen=True)
class LayerInputs:
    """Gemma 4's per-layer embeddings: for each layer, a vector of the `norm`'s width P.

    With the first layer's input x, they are (√P embedding[ids] + norm(projection(x) / √C)) / √2.
    """

    embedding: str
    vocab_size: int
    projection: Linear
    norm: RmsNorm

    @property
    def shapes(self) -> Shapes:
        table: Shapes = {self.embedding: (self.vocab_size, self.projection.outputs)}
        return table | shapes_of(self.projection, self.norm)


Mixer = Attention | DeltaNet | TimeMix | GatedMlp | ChannelMix


class Sublayer(NamedTuple):
    """What is added to the residual stream: post_norm(mixer(norm(x))). It has at least one norm."""

    norm: Norm | None
    mixer: Mixer
    post_norm: RmsNorm | None = None


@dataclass(frozen=True)
class Layer:
    """A token mixer's sublayer and those that follow it. All its names have the `prefix`.

    Each adds `residual_scale` times its result to x. `gain` names a number that is never trained,
    which then multiplies x itself.
    """

    prefix: str
    sublayers: tuple[Sublayer, ...]
    residual_scale: float = 1.0
    gain: str = ""

    @property
    def token_mixer(self) -> Mixer:
        return self.sublayers[0].mixer

    @property
    def norms(self) -> list[Norm]:
        return [x for norm, _, post_norm in self.sublayers for x in (norm, post_norm) if x]

    @property
    def linears(self) -> tuple[Linear, ...]:
        return tuple(linear for sublayer in self.sublayers for linear in sublayer.mixer.linears)

    @property
    def shapes(self) -> Shapes:
        gain: Shapes = {self.gain: (1,)} if self.gain else {}
        return shapes_of(*(part for sublayer in self.sublayers for part in sublayer)) | gain


def shapes_of(*parts: Linear | Norm | Mixer | Layer | LayerInputs | None) -> Shapes:
    return {name: shape for part in parts if part for name, shape in part.shapes.items()}
