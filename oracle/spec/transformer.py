"""The sizes of a Llama, Qwen2 or Qwen3 model."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from gradgate.oracle.spec.errors import GradgateError, check_choice, check_positive, check_size
from gradgate.oracle.spec.lora import PROJECTIONS, Lora, Quantization, check_tuning

Family = Literal["llama", "qwen2", "qwen3"]
RopeKind = Literal["default", "linear", "llama3", "yarn"]

EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Scaling slows all frequencies, or only the low ones, by `factor`.

    llama3 and yarn count the turns that a frequency makes within `original_length` tokens. Up to
    `few_turns` it is slowed fully, and from `many_turns` on not at all: llama3's `low_freq_factor`
    and `high_freq_factor`, yarn's `beta_slow` and `beta_fast`. `attention_factor` multiplies both
    q and k. `truncate` is yarn's, and makes its ramp start and end at whole channels.
    """

    theta: float = 10_000.0
    kind: RopeKind = "default"
    factor: float = 1.0
    original_length: int = 2048
    few_turns: float = 1.0
    many_turns: float = 32.0
    attention_factor: float = 1.0
    truncate: bool = True

    def __post_init__(self) -> None:
        check_choice("The RoPE type", self.kind, get_args(RopeKind))
        check_size("RoPE's original length", self.original_length, least=1)
        for name in ("theta", "factor", "few_turns", "many_turns", "attention_factor"):
            check_positive(f"RoPE's {name}", getattr(self, name))
        if self.theta <= 1:
            raise GradgateError(f"RoPE's theta must be above 1, not {self.theta}.")
        if self.many_turns < self.few_turns:
            raise GradgateError(
                f"RoPE's scaling ends at {self.many_turns} turns, before it starts at "
                f"{self.few_turns}."
            )


@dataclass(frozen=True)
class TransformerConfig:
    """With `lora`, only the adapter is trainable.

    `quantize` holds the projections in 4 bits, except for the modules named in `unquantized`.
    A model that is quantised or `frozen` and has no adapter can only be run.
    """

    family: Family
    vocab_size: int
    width: int
    ffn_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float = 1e-6
    rope: Rope = field(default_factory=Rope)
    tied: bool = False
    lora: Lora | None = None
    quantize: Quantization | None = None
    unquantized: tuple[str, ...] = ()
    frozen: bool = False

    def __post_init__(self) -> None:
        check_choice("The model's family", self.family, get_args(Family))
        for name in ("vocab_size", "width", "ffn_width", "layers", "heads", "kv_heads"):
            check_size(name, getattr(self, name), least=1)
        check_size("head_size", self.head_size, least=2)
        check_positive("norm_eps", self.norm_eps)
        check_tuning(self.lora, self.quantize, PROJECTIONS, self.vocab_size)
        if self.head_size % 2:
            raise GradgateError(f"RoPE needs an even head size, not {self.head_size}.")
        if self.heads % self.kv_heads:
            raise GradgateError(
                f"{self.heads} query heads cannot share {self.kv_heads} key/value heads evenly."
            )

    @property
    def qkv_bias(self) -> bool:
        return self.family == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.family == "qwen3"

    @property
    def group(self) -> int:
        """How many neighbouring query heads share a key/value head."""
        return self.heads // self.kv_heads

    @property
    def trains_base(self) -> bool:
        return not (self.lora or self.quantize or self.frozen)

    @property
    def projections(self) -> dict[str, str]:
        return PROJECTIONS

    @property
    def embedding(self) -> str:
        return EMBEDDING

    @property
    def head(self) -> str:
        """The name of the matrix that makes the logits."""
        return EMBEDDING if self.tied else "lm_head.weight"

    @property
    def layer_prefixes(self) -> list[str]:
        return [f"model.layers.{i}." for i in range(self.layers)]

    def projection_shape(self, projection: str) -> tuple[int, int]:
        """(outputs, inputs)."""
        C, F = self.width, self.ffn_width
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        attention = {"q": (queries, C), "k": (keys, C), "v": (keys, C), "o": (C, queries)}
        return (attention | {"gate": (F, C), "up": (F, C), "down": (C, F)})[projection]


QWEN3_4B = TransformerConfig(
    family="qwen3",
    vocab_size=151_936,
    width=2560,
    ffn_width=9728,
    layers=36,
    heads=32,
    kv_heads=8,
    head_size=128,
    rope=Rope(theta=1e6),
    tied=True,
)
