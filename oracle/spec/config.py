"""The sizes of a model and the settings of a training step."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from gradgate.oracle.spec.errors import GradgateError, check_choice, check_size
from gradgate.oracle.spec.lora import RWKV_PROJECTIONS, Lora, Quantization, check_tuning
from gradgate.oracle.spec.transformer import TransformerConfig

Precision = Literal["strict", "fast"]
Part = Literal["state", "attention"]

HEAD_SIZE = 64  # RWKV's
L2WRAP_STRENGTH = 1e-4


class LowRank(NamedTuple):
    """Inner widths of the time-mix's four low-rank products."""

    w: int
    a: int
    v: int
    g: int

    @classmethod
    def for_width(cls, width: int) -> "LowRank":
        """RWKV-LM's choice for a model of this width."""
        return cls(*(max(32, 32 * round(f * math.sqrt(width) / 32)) for f in (2.5, 2.5, 1.7, 5)))


class Block(NamedTuple):
    """One block of a model: its kind, its number among that kind, and its names' prefix."""

    kind: Literal["rwkv", "attention"]
    number: int
    prefix: str


@dataclass(frozen=True)
class RwkvConfig:
    """RWKV-7 or, with attention blocks, RWKV-X.

    `top_k` counts the earlier blocks of `chunk` tokens that a query sees besides its own;
    0 is dense attention.

    `lora`, `quantize` and `frozen` are as in a transformer. `train_only` freezes all but the
    attention blocks, or all but a state with which each row starts. With a `segment` the kernels
    take a row so many tokens at a time, which changes only the rounding.
    """

    vocab_size: int
    width: int
    ffn_width: int
    low_rank: LowRank
    rwkv_blocks: int
    attention_blocks: int = 0
    chunk: int = 2048
    top_k: int = 0
    lora: Lora | None = None
    quantize: Quantization | None = None
    frozen: bool = False
    train_only: Part | None = None
    segment: int = 0

    def __post_init__(self) -> None:
        for name in ("vocab_size", "width", "ffn_width", "rwkv_blocks", "chunk"):
            check_size(name, getattr(self, name), least=1)
        for name in ("attention_blocks", "top_k", "segment"):
            check_size(name, getattr(self, name), least=0)
        for name, rank in self.low_rank._asdict().items():
            check_size(f"low_rank.{name}", rank, least=1)
        if self.width % HEAD_SIZE:
            raise GradgateError(
                f"Width {self.width} is not a multiple of {HEAD_SIZE}, the supported head size."
            )
        if self.attention_blocks > self.rwkv_blocks:
            raise GradgateError(
                f"{self.attention_blocks} attention blocks need at least as many RWKV blocks, "
                f"not {self.rwkv_blocks}."
            )
        if self.segment and self.attention_blocks:
            raise GradgateError("Attention needs a whole row, so RWKV-X takes no segments.")
        check_tuning(self.lora, self.quantize, RWKV_PROJECTIONS, self.vocab_size)
        if self.train_only is not None:
            self._check_part()

    def _check_part(self) -> None:
        check_choice("train_only", self.train_only, get_args(Part))
        if self.lora:
            raise GradgateError(f"Train either an adapter or only the {self.train_only}, not both.")
        if self.train_only == "attention" and not self.attention_blocks:
            raise GradgateError("RWKV-7 has no attention blocks to train; add some first.")
        if self.train_only == "attention" and self.quantize:
            raise GradgateError("Attention blocks cannot be trained in a quantised model.")

    @classmethod
    def rwkv7(cls, blocks: int, width: int) -> "RwkvConfig":
        """RWKV-LM's proportions, with the World vocabulary."""
        return cls(65_536, width, 4 * width, LowRank.for_width(width), blocks)

    @property
    def heads(self) -> int:
        return self.width // HEAD_SIZE

    @property
    def trains_base(self) -> bool:
        """Some or all of the model's own weights."""
        return not (self.lora or self.quantize or self.frozen or self.has_state)

    @property
    def has_state(self) -> bool:
        return self.train_only == "state"

    @property
    def projections(self) -> dict[str, str]:
        return RWKV_PROJECTIONS

    @property
    def layer_prefixes(self) -> list[str]:
        return [block.prefix for block in self.blocks]

    def projection_shape(self, projection: str) -> tuple[int, int]:
        """(outputs, inputs)."""
        C, F = self.width, self.ffn_width
        return {"up": (F, C), "down": (C, F)}.get(projection, (C, C))

    @property
    def prefix(self) -> str:
        """What stands before RWKV-7's names in a checkpoint."""
        return "rwkv." if self.attention_blocks else ""

    @property
    def embedding(self) -> str:
        return f"{self.prefix}emb.weight"

    @property
    def head(self) -> str:
        """The name of the matrix that makes the logits."""
        return f"{self.prefix}head.weight"

    @property
    def blocks(self) -> list[Block]:
        """The blocks in the order they run.

        RWKV-X ends with its last attention block. So where the attention blocks do not divide
        the RWKV blocks evenly, the remainder never runs, as in the original.
        """
        rwkv = [Block("rwkv", i, f"{self.prefix}blocks.{i}.") for i in range(self.rwkv_blocks)]
        if not self.attention_blocks:
            return rwkv
        run = self.rwkv_blocks // self.attention_blocks
        return [
            block
            for j in range(self.attention_blocks)
            for block in (*rwkv[j * run : (j + 1) * run], Block("attention", j, f"moba.{j}."))
        ]


ModelConfig = RwkvConfig | TransformerConfig


@dataclass(frozen=True)
class AdamW:
    """One update's settings. The defaults are RWKV-LM's."""

    lr: float
    beta1: float = 0.9
    beta2: float = 0.99
    eps: float = 1e-18
    weight_decay: float = 0.001
    max_grad_norm: float = 1.0

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise GradgateError(f"{name} must be finite and at least 0, not {value}.")
        for name in ("beta1", "beta2"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise GradgateError(f"{name} must be at least 0 and below 1, not {value}.")
        for name in ("eps", "max_grad_norm"):
            if not (value := getattr(self, name)) > 0:
                raise GradgateError(f"{name} must be above 0, not {value}.")
